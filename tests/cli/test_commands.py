import io
import subprocess
import sys
from pathlib import Path

import pytest

from mtf_bert.cli.flags import parse_flags
from mtf_bert.cli.main import mtf_bert
from mtf_bert.config.declare import make_settings
from mtf_bert.config.text import BuildSettings
from mtf_bert.messages import progress_bar, say
from tests.support.samples import ROOT, logged, make_corpus, write_config
from tools.settings_reference import reference


def command(name, *arguments):
    return subprocess.run([Path(sys.executable).with_name(name), *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--do-lower-case", True),
        ("--do_lower_case=False", False),
        ("--do_lower_case false", False),
        ("--nodo_lower_case", False),
        ("--no-lower-case", False),
    ],
)
def test_spellings(flags, expected):
    given, words = parse_flags(BuildSettings, f"{flags} --corpus-dir a b,c --max_seq_length=64".split())
    settings = make_settings(BuildSettings, given)
    assert (settings.do_lower_case, len(settings.corpus), settings.max_seq_length, words) == (expected, 3, 64, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run_pretraining --learning_rat 1", "Did you mean '--learning_rate'"),
        ("run_pretraining --seed", "needs a value"),
        ("run_pretraining --seed x", "whole number"),
        ("run_pretraining stray", "unexpected 'stray'"),
        ("build_pretraining_dataset --corpus-dir .", "--vocab_file and --output_dir"),
        ("vocb", "Did you mean 'vocab'"),
    ],
)
def test_errors(arguments, message, capsys):
    assert mtf_bert(arguments.split()) == 1
    error = capsys.readouterr().err
    assert error.startswith("error: ") and message in error


def test_a_screen_that_lacks_a_letter(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    say("café 中")
    assert screen.buffer.getvalue() == b"caf\xe9 \\u4e2d\n"


def test_piped_progress_is_plain_lines(capsys):
    with progress_bar("step", 3) as bar:
        say("Between two redraws.")
        bar.update(3)
    screen = capsys.readouterr()
    assert screen.out == "Between two redraws.\n"
    assert [line.partition(",")[0] for line in screen.err.split("\n")] == ["step 0/3", "step 3/3", ""]


def test_progress_without_a_total_promises_no_end(capsys):
    list(progress_bar("batch", None, iterable=iter("ab")))
    assert capsys.readouterr().err.split("\n")[-2].startswith("batch 2, ")


def test_help_lists_and_mistakes_load_no_tensorflow(inputs):
    script = f"""
import sys, mtf_bert
from mtf_bert.cli.main import mtf_bert as main
mtf_bert.BertConfig, mtf_bert.pretrain
codes = [main(line.split()) for line in (
    "layouts", "run_pretraining --help", "run_pretraining --mesh_shape all:8 --layout num_head:all",
    "run_pretraining --input_train_files {inputs["input_train_files"]} --max_seq_length 512")]
print(codes, "tensorflow" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert output.endswith("[0, 0, 1, 1] False\n") and "two_dimensional" in output and "--mesh_shape" in output


def test_from_text_to_a_checkpoint_with_a_clean_screen():
    Path("c.txt").write_text(make_corpus(30))
    assert command("mtf-bert", "vocab", "--corpus", "c.txt", "--vocab_size", "99").returncode == 0
    flags = "--corpus-dir c.txt --vocab-file vocab.txt --output-dir records --max-seq-length 16"
    assert command("build_pretraining_dataset", *flags.split()).returncode == 0
    flags = f"--input_train_files records --bert_config_file {write_config('c.json')} --num_train_steps 2"
    done = command("run_pretraining", *flags.split())
    assert done.returncode == 0 and "mtf-bert-run" in done.stdout and "parameters" in done.stdout
    assert all(line.startswith("step ") for line in done.stderr.splitlines() if line.strip()), done.stderr
    assert logged("mtf-bert-run", "step") == [1, 2]


@pytest.mark.slow
def test_the_demo_learns():
    assert command("run_pretraining", "--mesh_shape", "all:8", "--layout", "num_heads:all").returncode == 0
    losses = logged("mtf-bert-run")
    assert losses[-1] < losses[0] - 1.5


def test_the_settings_reference_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == reference() + "\n", "run `make docs`"
