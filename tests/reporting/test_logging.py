"""In a user's program, messages go through `logging`, name keywords, and don't repeat."""

import logging
import sys

import pytest

import mtf_bert
from mtf_bert.cli.main import mtf_bert as command
from mtf_bert.config.declare import declared
from mtf_bert.messages import LOGGER, UserError, as_command, say, warn
from mtf_bert.objectives.registry import ALL_PRETRAIN_SETTINGS
from tests.support.models import write_model
from tests.support.processes import needs_jax


@pytest.fixture(autouse=True)
def _in_a_program():
    declared(ALL_PRETRAIN_SETTINGS)
    with as_command(False):
        yield
    LOGGER.setLevel(logging.INFO)


@pytest.mark.parametrize(
    ("message", "worded"),
    [
        ("Raise --max_seq_length to 9.", "Raise max_seq_length to 9."),
        ("Pass --nonext_sentence, or --seed 1.", "Pass next_sentence=False, or seed=1."),
        ("It needs --optimizer muon (or --learning_rate 1e-3).", "It needs optimizer='muon' (or learning_rate=1e-3)."),
        ("The run's --seed isn't the launch's --mode.", "The run's seed isn't the launch's mode."),
        *(
            (same, same)
            for same in ("the label 'a --seed'", "Use `x --seed 1`", "a--seed --unknown", "mtf-bert plan --seed 1")
        ),
    ],
)
def test_flags_become_keywords(message, worded, caplog):
    warn(message)
    assert caplog.messages == [worded] and str(UserError(message)) == worded


def test_a_command_keeps_its_flags(capsys, caplog):
    with pytest.raises(UserError, match=r"^seed must be at least 0"):
        mtf_bert.pretrain(seed=-1)
    assert command(["run_pretraining", "--seed=-1"]) == 1
    assert "--seed must be at least 0" in capsys.readouterr().err and not caplog.records


def test_a_message_is_shown_once_whatever_the_handlers(capsys, caplog):
    say("100% done")
    warn("careful")
    assert capsys.readouterr() == ("100% done\n", "warning: careful\n")
    assert caplog.record_tuples == [("mtf_bert", logging.INFO, "100% done"), ("mtf_bert", logging.WARNING, "careful")]
    logging.root.addHandler(handler := logging.StreamHandler(sys.stderr))
    try:
        say("done")
    finally:
        logging.root.removeHandler(handler)
    assert capsys.readouterr() == ("", "done\n")


@pytest.mark.parametrize(
    "mesh",
    [
        {},
        pytest.param(
            {"platform": "cpu", "process_count": 2, "mesh_shape": "all:2"}, marks=[needs_jax, pytest.mark.slow]
        ),
    ],
)
def test_the_loggers_level_silences_a_run(inputs, capsys, mesh):
    LOGGER.setLevel(logging.WARNING)
    assert mtf_bert.pretrain(**inputs, **mesh, best_metric="masked_lm_loss", best_is="highest").step == 6
    warning = "warning: masked_lm_loss is best at its lowest, so best_is='highest' keeps the worst checkpoint.\n"
    assert capsys.readouterr() == ("", warning)


def test_a_model_in_a_loop_warns_once(caplog):
    with mtf_bert.load(write_model("model"), max_seq_length=8) as model:
        for count in (1, 2, 3):
            model.embed(["the cat " * 9] * count)
    (message,) = caplog.messages
    assert "max_seq_length" in message and "--" not in message
