"""The share of the training examples that is held out."""

import tempfile
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.finetuning.held_out import held_out
from mtf_bert.finetuning.splitting import Splitter, keep_sides
from mtf_bert.run_setup.lineage import Lineage
from mtf_bert.storage.run_folder import RunFolder
from tests.support.formats import as_json_lines, saved
from tests.support.reading import problem_of


@given(st.lists(st.integers(2, 60), min_size=1, max_size=5), st.floats(0.01, 0.4), st.randoms(use_true_random=True))
def test_each_class_gives_its_share_in_any_order_of_rows(sizes, fraction, draw):
    keys = [(f"{label} {n}", [str(label)]) for label, size in enumerate(sizes) for n in range(size)]
    chosen = {keys[place][0] for place in held_out(keys, fraction, 0)}
    counts = Counter(int(group.split()[0]) for group in chosen)
    assert all(abs(counts[label] - fraction * size) <= 1 and counts[label] < size for label, size in enumerate(sizes))
    draw.shuffle(keys)
    assert {keys[place][0] for place in held_out(keys, fraction, 0)} == chosen


@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.sets(st.sampled_from("vwxyz")))), st.integers(0, 9))
def test_no_group_is_split_and_training_keeps_every_label(keys, seed):
    held = held_out(keys, 0.5, seed)
    kept = [each for place, each in enumerate(keys) if place not in held]
    assert not {keys[place][0] for place in held} & {group for group, _ in kept}
    assert {label for _, labels in kept for label in labels} == {label for _, labels in keys for label in labels}


def test_the_choice_never_changes_since_runs_resume_by_it():
    assert held_out([(str(n), ["a"]) for n in range(12)], 0.25, 0) == {6, 9, 10}


def parts(rows, **flags):
    problem = problem_of(rows, held_out_fraction=0.2, **flags)
    return problem.train, problem.evaluations[""]


def test_a_table_is_split_by_label_and_by_seed():
    rows = [{"text": f"t{n}", "label": "rare" if n < 10 else "usual"} for n in range(100)]
    train, held = parts(rows)
    assert Counter(each.label for each in held) == {0: 2, 1: 18}
    assert sorted(each.text for each in (*train, *held)) == sorted(row["text"] for row in rows)
    assert parts(rows)[1] == held != parts(rows, held_out_seed=1)[1]
    assert problem_of(rows, (True, False, False), held_out_fraction=0.2).train == train


def test_numbers_tags_and_marks_are_stratified_too():
    held = parts([{"text": f"t{n}", "label": n + 0.5} for n in range(50)])[1]
    assert [each.label[0] // 5 for each in held] == list(range(10))
    held = parts([{"tokens": [f"t{n}", "a"], "tags": ["B-x" if n < 5 else "O", "O"]} for n in range(50)])[1]
    assert Counter(each.tags[0] for each in held) == {"B-x": 1, "O": 9}
    held = parts([{"text": f"t{n}", "label": [int(n < 5), int(n >= 5), 0]} for n in range(50)])[1]
    assert Counter(each.label.tolist()[0] for each in held) == {1: 1, 0: 9}


def test_questions_on_one_passage_stay_together():
    answers = {"text": ["a"], "answer_start": [0]}
    train, held = parts([{"question": f"{n}?", "context": f"a {n // 3}", "answers": answers} for n in range(30)])
    assert len(held) == 6 and not {each.context for each in held} & {each.context for each in train}


def test_too_few_examples_to_hold_any_out():
    rows = [{"text": "a", "label": 0}, {"text": "b", "label": 1}]
    with pytest.raises(UserError, match="too few different examples"):
        parts(rows)


def test_a_dev_set_that_repeats_the_training_data_is_named(capsys):
    rows = [{"text": f"t{n}", "label": n % 2} for n in range(6)]
    problem_of(rows, eval_file=saved(as_json_lines([{"text": "T1 ", "label": 1}, {"text": "new", "label": 0}])))
    assert "1 of the 2 examples" in capsys.readouterr().err


def _texts(examples):
    """Training has groups of a query and its passages, and evaluation has single texts."""
    texts = ((each.query, *each.passages) if hasattr(each, "query") else (each.text,) for each in examples)
    return {text.strip().lower() for each in texts for text in each if text}


def _search_rows(draw, questions):
    """A question has several passages, a passage may answer several, and negatives are mined from all of them."""
    rows = []
    for question in questions:
        for _ in range(draw.randint(1, 3)):
            passage = question * 10 + draw.randrange(3) if draw.random() < 0.9 else draw.choice(questions) * 10
            negatives = [f"passage {draw.choice(questions) * 10}" for _ in range(draw.randint(0, 2))]
            anchor = draw.choice(["question {}", "Question {} "]).format(question)
            rows.append({"anchor": anchor, "positive": f"passage {passage}", "negatives": negatives})
    return rows


@settings(max_examples=30)
@given(st.integers(20, 60), st.integers(1, 60), st.sampled_from([0.1, 0.3]), st.randoms(use_true_random=True))
def test_no_held_out_text_is_trained_on_in_any_role_even_after_the_data_grows(count, more, fraction, draw):
    def split(rows, lineage):
        splitter = Splitter(lineage)
        problem = problem_of(rows, splitter=splitter, task_name="embedding", held_out_fraction=fraction)
        return _texts(problem.train), _texts(problem.evaluations[""]), splitter.sides

    rows = _search_rows(draw, range(count))
    trained, held, sides = split(rows, Lineage())
    assert held and trained.isdisjoint(held)

    folder = RunFolder(tempfile.mkdtemp(dir="."))
    keep_sides(folder, sides)
    rows += _search_rows(draw, range(count - 5, count + more))
    draw.shuffle(rows)
    trained_later, held_later, _ = split(rows, Lineage(folder, {"split": "content"}))
    assert held_later.isdisjoint(trained | trained_later) and trained_later.isdisjoint(held)


def test_a_question_with_several_passages_stays_on_one_side():
    rows = [{"anchor": f"question {n // 3}", "positive": f"passage {n}"} for n in range(90)]
    train, held = parts(rows, task_name="embedding")
    assert (len(train), len(_texts(held))) == (72, 6 + 18) and _texts(train).isdisjoint(_texts(held))


def test_pairs_that_share_either_text_stay_on_one_side():
    rows = [{"text": f"a{n // 2}", "text_pair": f"b{n}", "label": n % 2} for n in range(60)]
    rows += [{"text": f"c{n}", "text_pair": f"b{n}", "label": n % 2} for n in range(60)]
    train, held = ({text for each in part for text in (each.text, each.pair)} for part in parts(rows))
    assert held and train.isdisjoint(held)


def test_a_run_of_an_earlier_release_keeps_its_split():
    rows = [{"text": f"t{n}", "label": n % 2} for n in range(20)]
    began_earlier = Splitter(Lineage(RunFolder("run"), {"settings": {}}, is_resumed=True))
    assert [each.text for each in parts(rows, splitter=began_earlier)[1]] == ["t1", "t2", "t5", "t12"]  # as 0.4.0 chose
