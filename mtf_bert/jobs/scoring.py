"""Scores a file of predictions against a file of answers, in percent."""

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage.structured import read_json
from mtf_bert.text.squad import MAX_CHARACTERS, read_squad, require_answers
from mtf_bert.text.squad_scores import score_answers


def _squad(data_path: str, predictions_path: str) -> dict[str, float]:
    questions, predictions = read_squad(data_path), read_json(predictions_path, MAX_CHARACTERS)
    require_answers(questions, data_path)
    if not all(isinstance(answer, str) for answer in predictions.values()):
        raise UserError(f"{predictions_path} must map each question's id to the text of its answer.")
    missing = sum(each.id not in predictions for each in questions)
    if missing == len(questions):
        raise UserError(f"{predictions_path} answers none of the questions in {data_path}. Check both paths.")
    if missing:
        warn(f"{missing:,} of {len(questions):,} questions have no prediction, and score zero.")
    scores = {name: 100 * value for name, value in score_answers(questions, predictions).items()}
    if questions[0].may_be_impossible:
        answerable = sum(bool(each.answers) for each in questions)
        scores |= {"has_answer_questions": answerable, "no_answer_questions": len(questions) - answerable}
    return scores | {"questions": len(questions), "questions_without_prediction": missing}


_SCORERS = {"squad": _squad}


def score(kind: str, answers: str, predictions: str) -> dict[str, float]:
    if kind not in _SCORERS:
        raise UserError(f"there is no scorer for {quote(kind)}. Choose from: {', '.join(_SCORERS)}.")
    return _SCORERS[kind](answers, predictions)
