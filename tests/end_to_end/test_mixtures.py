"""Pre-training on several corpora, in given shares of the tokens."""

import itertools
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from mtf_bert import UserError, pretrain
from mtf_bert.commands.preparation import build_dataset
from mtf_bert.compat import tf
from mtf_bert.data.manifest import RecordFolder
from mtf_bert.data.seen import read_digests
from mtf_bert.pretraining import own_records, training
from tests.support.processes import needs_jax
from tests.support.samples import copy_as_of_step_3, logged, make_vocabulary, write_config


def write_corpus(path, words, documents, sentences):
    draw = random.Random(words.start)
    lines = (" ".join(f"w{draw.choice(words)}" for _ in range(draw.randint(5, 8))) + " .\n" for _ in itertools.count())
    path.write_text("\n".join("".join(itertools.islice(lines, sentences)) for _ in range(documents)))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Books fill their rows, with the ids below 500. Each note is one sentence, of other ids."""
    folder = tmp_path_factory.mktemp("mixed")
    write_corpus(folder / "books.txt", range(500), 150, 12)
    write_corpus(folder / "notes.txt", range(500, 1000), 900, 1)
    (folder / "vocab.txt").write_text(make_vocabulary().to_text())
    return {
        "corpus": [folder / "books.txt", folder / "notes.txt"],
        "corpus_weights": "70,30",
        "vocab_file": folder / "vocab.txt",
        "bert_config_file": write_config(folder / "config.json"),
        "held_out_fraction": 0.1,
        "max_seq_length": 24,
        "train_batch_size": 8,
        "num_train_steps": 6,
        "save_checkpoints_steps": 3,
        "learning_rate": 0.01,
        "log_every_steps": 1,
    }


@pytest.fixture(scope="module")
def run(mixed, tmp_path_factory):
    return pretrain(**mixed, output_dir=tmp_path_factory.mktemp("run"))


def rows_read(monkeypatch, steps, **settings):
    """Returns the ids of the batches that a launch would train on, before masking: [steps, rows, length]."""
    found = []

    def read(run, data, records, ratios, mixture):
        with tf.Graph().as_default(), tf.Session() as session:
            dataset = training._dataset(run, data.train, mixture, ratios, True)
            batches = dataset(run.settings.train_batch_size, run.saved_step + run.skipped_batches)
            fetch = session.make_callable(tf.data.make_one_shot_iterator(batches).get_next())
            for batch in (fetch() for _ in range(steps)):
                rows, places = np.nonzero(batch["masked_lm_weights"])
                batch["input_ids"][rows, batch["masked_lm_positions"][rows, places]] = batch["masked_lm_ids"][
                    rows, places
                ]
                found.append(batch["input_ids"])
        return {}

    monkeypatch.setattr(training, "train_and_evaluate", read)
    pretrain(**settings)
    return np.array(found)


def share_of_books(ids):
    return np.sum(ids < 500) / np.sum(ids < 1000)


@pytest.mark.parametrize("pack", [True, False])
def test_any_200_steps_have_the_shares_of_their_stage(mixed, monkeypatch, capsys, pack):
    more = {"num_train_steps": 900, "corpus_stages": "500=20/80,800=0/1", "pack": pack, "output_dir": "run"}
    ids = rows_read(monkeypatch, 900, **mixed | more)
    assert [share_of_books(ids[n : n + 200]) for n in range(301)] == pytest.approx([0.7] * 301, abs=0.02)
    assert [share_of_books(ids[n : n + 200]) for n in range(500, 601)] == pytest.approx([0.2] * 101, abs=0.02)
    assert share_of_books(ids[800:]) == 0
    assert "notes will be read" in capsys.readouterr().err


def test_each_source_has_its_own_loss_and_epochs(run):
    losses = [run.metrics[f"masked_lm_loss_on_{name}"] for name in ("books", "notes")]
    assert losses[0] != losses[1] and run.metrics["masked_lm_loss"] == pytest.approx(np.dot(losses, [0.7, 0.3]))
    rows = [
        run.history[-1][f"epochs_of_{name}"]
        * RecordFolder(f"{run.output_dir}/records/mixture/{name}").records("train").count
        for name in ("books", "notes")
    ]
    assert sum(rows) == pytest.approx(6 * 8, abs=0.01) and rows[0] > rows[1] > 0


def test_a_sources_loss_is_that_of_its_records_alone(run):
    records = f"{run.output_dir}/records/mixture/notes"
    alone = pretrain(init_checkpoint=run.output_dir, mode="eval", input_eval_files=records, eval_batch_size=8)
    assert alone.metrics["masked_lm_loss"] == pytest.approx(run.metrics["masked_lm_loss_on_notes"], abs=1e-5)


def test_it_resumes_exactly_without_its_flags(run):
    resumed = pretrain(output_dir=copy_as_of_step_3(run, "run"))
    assert logged(resumed) == logged(run) and resumed.metrics == run.metrics


@needs_jax
@pytest.mark.slow
def test_two_processes_give_the_same_losses_and_call_back_in_the_callers(mixed, run):
    seen, mesh = [], {"platform": "cpu", "process_count": 2, "mesh_shape": "all:2", "layout": "batch:all"}
    two = pretrain(**mixed, **mesh, callbacks=[seen.append], scorer=lambda rows: {"rows": len(rows)})
    assert logged(two) == pytest.approx(logged(run), abs=1e-4)
    assert {name: two.metrics[name] for name in run.metrics} == pytest.approx(run.metrics, abs=1e-4)
    assert seen == [*two.history, *two.evaluations] and two.metrics["rows"] > 0


def test_with_new_weights_each_source_goes_on_where_it_was(mixed, run, monkeypatch):
    def of_books(ids):
        return [row[:3] for row in ids.reshape(-1, 24).tolist() if row[1] < 500]

    unbroken = rows_read(monkeypatch, 30, **mixed, output_dir="unbroken")
    changed = rows_read(monkeypatch, 10, output_dir=copy_as_of_step_3(run, "run"), corpus_weights="1,1")
    assert share_of_books(changed) == pytest.approx(0.5, abs=0.05)
    assert of_books(changed) == of_books(unbroken[3:])[: len(of_books(changed))]
    # A further launch, as after a kill, reads the same rows.
    assert np.array_equal(rows_read(monkeypatch, 10, output_dir="run"), changed)


def test_weights_that_a_stage_has_replaced_cannot_change(run):
    described = json.loads((path := Path(copy_as_of_step_3(run, "run"), "run.json")).read_text())
    described["settings"]["corpus_stages"] = ["2=1/1"]
    path.write_text(json.dumps(described))
    with pytest.raises(UserError, match="has decided since step 2"):
        pretrain(output_dir="run", corpus_weights="1,9")


def test_no_source_trains_on_what_another_holds_out(mixed, monkeypatch):
    books = mixed["corpus"][0].read_text().split("\n\n")
    Path("quotes.txt").write_text("\n\n".join(document.partition("\n")[0] for document in books))
    rows_read(monkeypatch, 1, **mixed | {"corpus": [mixed["corpus"][0], "quotes.txt"]}, output_dir="run")
    texts = [RecordFolder(str(path)).texts() for path in Path("run/records/mixture").iterdir()]
    trained = set(read_digests(path for each in texts for path in each.trained).tolist())
    held = set(read_digests(path for each in texts for path in each.held_out).tolist())
    assert held and held.isdisjoint(trained)


def test_folders_of_records_mix_too(mixed, monkeypatch):
    for name, corpus in zip(("books", "notes"), mixed["corpus"], strict=True):
        build_dataset(
            corpus=corpus, vocab_file=mixed["vocab_file"], max_seq_length=24, output_dir=name, pack=name == "books"
        )
    settings = mixed | {"corpus": None, "held_out_fraction": None, "input_train_files": "books,notes"}
    assert share_of_books(rows_read(monkeypatch, 200, **settings)) == pytest.approx(0.7, abs=0.02)
    with pytest.raises(UserError, match="mix them with --corpus_weights"):
        pretrain(**settings | {"corpus_weights": None})


def test_a_file_in_two_sources_is_refused(mixed):
    Path("all").mkdir()
    shutil.copy(mixed["corpus"][0], "all")
    with pytest.raises(UserError, match=r"books\.txt is in both"):
        pretrain(**mixed | {"corpus": "all,all/books.txt"}, output_dir="run")
    assert not Path("run").exists()


def test_remembered_weights_never_pass_to_other_sources(mixed, run):
    with pytest.raises(UserError, match="give --corpus_weights again"):
        pretrain(output_dir=copy_as_of_step_3(run, "run"), corpus=mixed["corpus"][::-1])


def test_a_refused_launch_leaves_the_records_as_they_were(run, monkeypatch):
    before = rows_read(monkeypatch, 5, output_dir=copy_as_of_step_3(run, "run"))
    with pytest.raises(UserError, match="needs data to evaluate on"):
        pretrain(output_dir="run", held_out_fraction=0, mode="train_and_eval")
    assert np.array_equal(rows_read(monkeypatch, 5, output_dir="run"), before)
    assert sorted(path.name for path in Path("run/records/mixture").iterdir()) == ["books", "notes"]


def test_a_larger_held_out_share_of_text_that_was_trained_on_is_named(run, monkeypatch, capsys):
    rows_read(monkeypatch, 1, output_dir=copy_as_of_step_3(run, "same"), held_out_fraction=0.1)
    assert "applies only to new text" not in capsys.readouterr().err
    rows_read(monkeypatch, 1, output_dir=copy_as_of_step_3(run, "more"), held_out_fraction=0.3)
    assert capsys.readouterr().err.count("--held_out_fraction 0.3 applies only to new text") == 1


def test_the_default_share_of_a_large_corpus_counts_as_the_earlier_one(mixed, monkeypatch, capsys):
    monkeypatch.setattr(own_records, "_MOST_HELD_OUT_BYTES", 0.02 * mixed["corpus"][0].stat().st_size)
    one = {"corpus": mixed["corpus"][0], "corpus_weights": None, "held_out_fraction": None, "num_train_steps": 1}
    pretrain(**mixed | one, output_dir="run")
    pretrain(output_dir="run", held_out_fraction=0.04, num_train_steps=2)
    assert "--held_out_fraction 0.04 applies only to new text" in capsys.readouterr().err


def test_a_run_from_before_the_record_of_texts_becomes_a_mixture_and_resumes(mixed, monkeypatch):
    pretrain(
        **mixed | {"corpus": mixed["corpus"][0], "corpus_weights": None, "num_train_steps": 3},
        mode="train",
        output_dir="run",
    )
    path = Path("run/run.json")
    path.write_text(path.read_text().replace('"split": "content"', '"split": "position"'))
    first = rows_read(monkeypatch, 5, **mixed, output_dir="run")
    assert np.array_equal(rows_read(monkeypatch, 5, **mixed, output_dir="run"), first)
