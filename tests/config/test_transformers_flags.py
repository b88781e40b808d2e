import pytest

from mtf_bert import UserError, finetune
from mtf_bert.cli.definitions import SCRIPTS, SUBCOMMANDS
from mtf_bert.cli.flags import parse_flags
from mtf_bert.cli.main import mtf_bert
from mtf_bert.config.declare import parse_values, spellings
from mtf_bert.config.transformers_flags import COUNTERPARTS
from tests.support.samples import ROOT

TRAINING = [SUBCOMMANDS["finetune"].settings, SCRIPTS["run_pretraining"].settings]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("finetune --eval_steps 5", "Did you mean '--steps_per_eval'?"),
        ("finetune --per-device-train-batch-size=8", "'--train_batch_size'? It counts the examples of a whole step"),
        ("finetune --bf16", "'--precision bfloat16'"),
        ("finetune --warmup_steps 5", "'--warmup_proportion'"),
        ("run_pretraining --warmup_steps 5", "'--num_warmup_steps'"),
        ("finetune --resume_from_checkpoint x", "The same command resumes"),
        ("predict my_run --max_steps 5", "'--max_steps'. See --help."),
    ],
)
def test_a_flag_of_the_trainer_gets_its_counterpart(line, advice, capsys):
    assert mtf_bert(line.split()) == 1 and advice in capsys.readouterr().err


def test_so_does_a_keyword():
    with pytest.raises(UserError, match="Did you mean 'save_checkpoints_steps'"):
        finetune(save_steps=5)


def test_every_counterpart_exists_and_is_in_the_manual():
    section = (ROOT / "docs" / "migrating.md").read_text().split("\n## ")[1]
    rows = [line.split("|") for line in section.splitlines() if line[:1] == "|"]
    for flags, (ours, _) in COUNTERPARTS.items():
        for flag in flags.split():
            assert not all(flag in spellings(cls) for cls in TRAINING), flag
            (row,) = (row for row in rows if f"`--{flag}`" in row[1])
            assert all(f"`--{each}`" in row[2] for each in ours), flag
        for name, *value in map(str.split, ours):
            cls = next(cls for cls in TRAINING if name in spellings(cls))
            assert not value or parse_values(cls, parse_flags(cls, [f"--{name}", *value])[0])
