"""A task and a model family from outside the package, written as docs/extending.md says."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

from mtf_bert import ExtraEncoder, Loss, Pretrained, Task, TaskOutput, UserError, finetune, load
from mtf_bert.cli.main import mtf_bert
from mtf_bert.compat import mtf, tf2
from mtf_bert.config.declare import setting
from mtf_bert.config.heads import Head
from mtf_bert.families import registry as families
from mtf_bert.families.family import Family
from mtf_bert.families.naming import ATTENTION
from mtf_bert.tasks import registry as tasks
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tasks.kind import TaskKind
from tests.support.models import write_model
from tests.support.samples import saved


@dataclass(frozen=True, kw_only=True)
class CountSettings:
    counted_word: str = setting("cat", "The word to count.")


class Count(HeadTask):
    def features(self):
        return {"count": ()}

    def feature_examples(self):
        return {"count": 0.0}

    def encode(self, example, tokenizer):
        return [tokenizer.row(example) | {"count": float(example.split().count(self.settings.counted_word))}]

    def build(self, inputs, context):
        model, one = context.encoder(inputs), mtf.Dimension("one", 1)
        guess = mtf.reduce_sum(context.head(model, model.get_pooled_output(), one, self.name), reduced_dim=one)
        losses = mtf.square(guess - inputs["count"])
        return TaskOutput({"count_loss": Loss.of(losses, inputs["is_real"])}, {"count": guess, "loss": losses})


class CountKind(TaskKind):
    name, settings, options, takes_pairs = "count", CountSettings, CountSettings, False

    def likeness(self, path, start):
        return 2 * path.endswith(".count")

    def read(self, path, settings, encoding, has_labels):
        return Path(path).read_text(encoding).splitlines()

    def head_for(self, problem):
        return Head("count", ("count",))

    def task_class(self):
        return Count

    def as_example(self, value, number):
        return value


class Fused(Family):
    model_type, class_name, prefix = "fused", "Fused", "body."
    renamed = {"width": "hidden_size"}  # noqa: RUF012
    encoder = Family.encoder | {ATTENTION + name: "layers.{}.qkv" for name in ("query", "key", "value")}


@pytest.fixture
def registered(monkeypatch):
    tasks.KINDS.append(CountKind())
    families.FAMILIES.append(Fused())
    yield
    del tasks.KINDS[-1], families.FAMILIES[-1]


def test_a_toy_task_on_a_toy_family(registered, capsys):
    write_model("fused", family="fused", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    assert load_file("fused/model.safetensors")["body.layers.0.qkv.weight"].shape == (24, 8)
    assert json.loads(Path("fused/config.json").read_text())["width"] == 8
    assert load("fused").fill_mask("[MASK] cat") == load(write_model("plain")).fill_mask("[MASK] cat")

    texts = ["the cat sat", "the mat", "mat on mat"]
    Path("a.count").write_text("\n".join(texts * 8))
    files = dict.fromkeys(("train_file", "eval_file", "predict_file"), "a.count")
    recipe = {"num_train_steps": 100, "learning_rate": 0.03, "train_batch_size": 8, "mesh_shape": "b:2,m:2"}
    run = finetune(init_checkpoint="fused", counted_word="mat", output_dir="run", **files, **recipe)
    counts = [each["count"] for each in run.predictions[:3]]
    assert_allclose(counts, [0, 1, 2], atol=0.2)

    capsys.readouterr()
    assert mtf_bert(["predict", "run", "--predict_file", "a.count"]) == 0
    assert_allclose([json.loads(line)["count"] for line in capsys.readouterr().out.splitlines()[:3]], counts, atol=1e-4)
    assert mtf_bert(["export", "run", "saved"]) == mtf_bert(["convert", "run", "back", "--to", "huggingface"]) == 0
    encoded = load("back").encode(texts)
    inputs = {"input_ids": encoded.input_ids, "input_mask": encoded.input_mask, "segment_ids": 0 * encoded.input_ids}
    assert_allclose(tf2.saved_model.load("saved").signatures["count"](**inputs)["logits"][:, 0], counts, atol=1e-4)
    assert json.loads(Path("back/config.json").read_text())["model_type"] == "fused"


def test_an_unknown_kind_of_head_is_never_taken_for_another():
    with pytest.raises(UserError, match="'count' head, which no known task has"):
        tasks.kind_of_head(Head("count", ("count",)))


class Imitation(Task):
    """Learns a second encoder's pooled output."""

    def __init__(self, teacher):
        self.teacher = teacher

    def extra_encoders(self, config):
        return [self.teacher]

    def features(self):
        return {}

    def encode(self, example, tokenizer):
        return [tokenizer.row(example)]

    def build(self, inputs, context):
        own, theirs = (context.encoder(inputs, scope).get_pooled_output() for scope in ("bert", "teacher"))
        losses = mtf.reduce_mean(mtf.square(own - theirs), reduced_dim=own.shape.dims[1])
        return TaskOutput({"distance": Loss.of(losses, inputs["is_real"])}, {"taught": theirs})


def test_a_frozen_extra_encoder_is_its_own_source_and_stays_so():
    teacher, texts = write_model("teacher", seed=1, num_blocks=2), ["the cat sat", "on the mat"]
    task = Imitation(ExtraEncoder("teacher", Pretrained(teacher).config, teacher, is_frozen=True))
    settings = {"init_checkpoint": write_model("student"), "num_train_steps": 3, "learning_rate": 0.05}
    run = finetune(task, texts * 4, predict_examples=texts, train_batch_size=8, **settings)
    with load(teacher) as model:
        assert_allclose([each["taught"] for each in run.predictions], model.encode(texts).pooled_output, atol=1e-5)
    with_state = {name.partition("/")[0] for name in saved(run) if name.endswith("adam_m")}
    assert with_state == {"bert"}
    wrong = Imitation(ExtraEncoder("teacher", Pretrained("student").config, teacher))
    with pytest.raises(UserError, match="num_blocks is 1 here and 2 there"):
        finetune(wrong, texts, **settings)
