"""Labels are matched by name, in whatever notation and order they come."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.config.declare import make_settings
from mtf_bert.config.heads import Head
from mtf_bert.families.stored import Stored
from mtf_bert.finetuning.reading import Stages, read_problem
from mtf_bert.tasks.head_choice import with_heads_of
from mtf_bert.weights.source import Source
from tests.support.settings import TaskSettings


def read(train=(), dev=(), head=None, is_resumed=False, **flags):
    """Returns the problem, and the bias of its head, where each output's is its place in the source."""
    for name, labels in {"train_file": train, "eval_file": dev}.items():
        if labels:
            flags[name] = f"{name}.jsonl"
            Path(flags[name]).write_text("".join(json.dumps({"text": "a", "label": x}) + "\n" for x in labels))
    bias = np.arange(len(head.labels) if head else 0)
    source = Source(
        "s", None, None, lambda: {"heads/x/bias": Stored(bias.shape, lambda: bias)}, {"x": head} if head else {}
    )
    stages = Stages(bool(train), bool(dev), False)
    problem = read_problem(make_settings(TaskSettings, flags), stages, None, source, is_resumed)
    kept = with_heads_of(source, [problem]).tensors().get(f"heads/{problem.name}/bias")
    return problem, kept and kept.read().tolist()


@given(st.sampled_from([("0", "1"), ("NEGATIVE", "POSITIVE"), tuple("abcd")]), st.data())
def test_any_order_of_a_heads_own_labels_keeps_each_ones_weights(names, data):
    asked = data.draw(st.permutations(names))
    problem, bias = read(dev=names, head=Head("classification", names), labels=[name.lower() for name in asked])
    assert [names[place] for place in bias] == list(asked)
    assert [bias[each.label] for each in problem.evaluations[""]] == list(range(len(names)))


def test_new_names_go_by_position_and_a_mix_is_refused():
    head = Head("classification", ("a", "b", "c"))
    assert read(dev=["z"], head=head, labels="a,y,z")[1] == [0, 1, 2]
    with pytest.raises(UserError, match=r"moves some .* renames others"):
        read(dev=["z"], head=head, labels="b,a,z")


@given(st.integers(2, 4).flatmap(lambda n: st.lists(st.lists(st.integers(0, 1), min_size=n, max_size=n), min_size=1)))
def test_marks_of_0_and_1_are_a_label_each(rows):
    inverted = [[not mark for mark in row] for row in rows]
    problem, _ = read(rows, inverted)
    assert [each.label.tolist() for each in problem.train] == rows and [
        x.label.tolist() for x in problem.evaluations[""]
    ] == inverted


@pytest.mark.parametrize("head", [None, Head("multilabel", ("LABEL_0", "LABEL_1", "LABEL_2"))])
def test_marks_take_names_from_the_flag(head):
    problem, bias = read([[0, 0, 1], [1, 1, 0]], [["b"]], head, labels="a,b,c")
    assert problem.head.labels == ("a", "b", "c") and problem.evaluations[""][0].label.tolist() == [0, 1, 0]
    assert bias == (head and [0, 1, 2])


@pytest.mark.parametrize(("train", "expected"), [([[0], [0, 1]], [1, 1]), ([[0], [1, 2]], [1, 1, 0])])
def test_lists_of_numbered_labels_stay_lists(train, expected):
    assert read(train, [[0, 1]])[0].evaluations[""][0].label.tolist() == expected


def test_a_run_that_learnt_marks_as_two_labels_keeps_them_with_a_warning(capsys):
    problem, _ = read(dev=[[0, 0, 1]], head=Head("multilabel", ("0", "1")), is_resumed=True)
    assert problem.evaluations[""][0].label.tolist() == [1, 1] and "Train a new head" in capsys.readouterr().err


@pytest.mark.parametrize(("train", "dev"), [([[0, 0, 1], [1, 0]], []), ([[0, 0, 1]], [[1, 0, 0, 0]])])
def test_marks_of_another_count_are_refused(train, dev):
    with pytest.raises(UserError, match=r"line \d, has \d marks"):
        read(train, dev)


@pytest.mark.parametrize(
    ("labels", "warns"),
    [([0, 1, 2, -1], True), (["a", "b", "-"], True), ([-1, 1], False), ([-2, -1, 0], False), (["+", "-"], False)],
)
def test_what_may_stand_for_no_label_draws_a_warning(labels, warns, capsys):
    read(labels)
    assert ("If it marks a missing one" in capsys.readouterr().err) == warns
