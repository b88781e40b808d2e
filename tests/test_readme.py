"""The README's commands, from text to a prediction, with a smaller model and fewer steps."""

import json
import re
import shlex
from pathlib import Path

from mtf_bert.cli.main import mtf_bert
from tests.support.finetuning import sentences
from tests.support.samples import ROOT, make_corpus, write_config


def test_from_text_to_a_model(capsys):
    Path("my_text").mkdir()
    Path("my_text/a.txt").write_text(make_corpus(60))
    for name, count in (("train", 40), ("dev", 9)):
        Path(f"{name}.csv").write_text(
            "text,label\n" + "".join(f"{' '.join(w)},{'w7' in w}\n" for w in sentences(count, 0))
        )
    Path("new.txt").write_text("w7 w11\nw12\n")
    smaller = ["--num_train_steps=2", "--bert_config_file", write_config("c.json")]
    block = re.search(r"## From text to a model.*?```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    for line in block.splitlines():
        capsys.readouterr()
        arguments = shlex.split(line.removeprefix("mtf-bert ")) + smaller * line.startswith("run_pretraining")
        assert mtf_bert(arguments) == 0, line
    assert [json.loads(line)["label"] in ("true", "false") for line in capsys.readouterr().out.splitlines()] == [
        True
    ] * 2
    assert Path("saved_model/saved_model.pb").exists() and Path("for_transformers/model.safetensors").exists()
