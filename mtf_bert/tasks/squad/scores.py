"""Exact match and F1, by the rules of SQuAD's official scripts. Scores are fractions of 1."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from mtf_bert.messages import UserError, warn
from mtf_bert.storage.structured import read_json
from mtf_bert.tasks.squad.reader import Question, read_squad, require_answers
from mtf_bert.tasks.unit_scores import UnitScores
from mtf_bert.text.rows import MAX_CHARACTERS

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:an?|the)\b")


def _words(answer: str) -> list[str]:
    return _ARTICLES.sub(" ", answer.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _scores(question: Question, prediction: str | None) -> dict[str, float]:
    if prediction is None:
        return {"exact_match": 0.0, "f1": 0.0}
    predicted, truths = _words(prediction), [_words(answer) for answer in question.answers or ()]
    if question.may_be_impossible:
        truths = [truth for truth in truths if truth] or [[]]

    def f1(truth: list[str]) -> float:
        if not truth and not predicted:
            return float(question.may_be_impossible)  # 1.1 gives nothing for agreeing on nothing
        return 2 * (Counter(truth) & Counter(predicted)).total() / (len(truth) + len(predicted))

    return {"exact_match": float(predicted in truths), "f1": max(map(f1, truths), default=0.0)}


def score_answers(questions: Sequence[Question], predictions: Mapping[str, str], prefix: str = "") -> UnitScores:
    """Returns exact match and F1. A question without a prediction scores zero."""
    scored = [_scores(each, predictions.get(each.id)) for each in questions]
    columns = {key: np.array([each[key] for each in scored]) for key in scored[0]}
    has_answer = np.array([bool(each.answers) for each in questions])

    def of(drawn: np.ndarray) -> dict[str, float]:
        groups = {"": drawn}
        if questions[0].may_be_impossible:
            groups |= {"has_answer_": drawn[has_answer[drawn]], "no_answer_": drawn[~has_answer[drawn]]}
        return {
            prefix + name + key: column[group].mean()
            for name, group in groups.items()
            if group.size
            for key, column in columns.items()
        }

    return UnitScores(len(questions), "questions", of)


def best_thresholds(
    questions: Sequence[Question], spans: Mapping[str, str], null_odds: Mapping[str, float]
) -> dict[str, float]:
    """Returns the best scores from answering with `spans` only where the null odds are at most some threshold."""
    ordered = sorted(questions, key=lambda each: null_odds[each.id])
    odds = [null_odds[each.id] for each in ordered]
    declining, answering = [_scores(each, "") for each in ordered], [_scores(each, spans[each.id]) for each in ordered]
    results: dict[str, float] = {}
    for key in ("exact_match", "f1"):
        best = total = sum(scores[key] for scores in declining)
        threshold = odds[0] - 1
        for place, value in enumerate(odds):
            total += answering[place][key] - declining[place][key]
            if total > best and odds[place + 1 : place + 2] != [value]:
                best, threshold = total, value
        results |= {f"best_{key}": best / len(ordered), f"best_{key}_threshold": threshold}
    return results


def score_files(data_path: str, predictions_path: str) -> dict[str, float]:
    questions, predictions = read_squad(data_path), read_json(predictions_path, MAX_CHARACTERS)
    require_answers(questions, data_path)
    if not all(isinstance(answer, str) for answer in predictions.values()):
        raise UserError(f"{predictions_path} must map each question's id to the text of its answer.")
    missing = sum(each.id not in predictions for each in questions)
    if missing == len(questions):
        raise UserError(f"{predictions_path} answers none of the questions in {data_path}. Check both paths.")
    if missing:
        warn(f"{missing:,} of {len(questions):,} questions have no prediction, and score zero.")
    scores = {name: 100 * value for name, value in score_answers(questions, predictions).whole().items()}
    if questions[0].may_be_impossible:
        answerable = sum(bool(each.answers) for each in questions)
        scores |= {"has_answer_questions": answerable, "no_answer_questions": len(questions) - answerable}
    return scores | {"questions": len(questions), "questions_without_prediction": missing}
