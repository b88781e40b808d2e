"""Scores a file of predictions against a file of answers, in percent."""

from typing import Any

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage.structured import read_json
from mtf_bert.text.coref.document import Document
from mtf_bert.text.coref.folders import read_documents
from mtf_bert.text.coref.scores import METRICS, score_clusters
from mtf_bert.text.spreadsheets import as_text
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


def _documents(path: str) -> dict[tuple[str, int], Document]:
    return {(each.name, each.part): each for each in read_documents(path, has_encoding_flag=False)}


def _written_words(document: Document) -> list[str]:
    return list(map(as_text, document.words))


def _coref(key_path: str, response_path: str) -> dict[str, Any]:
    keys, responses = _documents(key_path), _documents(response_path)
    missing = [each.title for name, each in keys.items() if name not in responses]
    extra = [each.title for name, each in responses.items() if name not in keys]
    if len(missing) == len(keys):
        raise UserError(
            f"{response_path} has none of the documents in {key_path}: it starts with {extra[0]}, "
            f"not {missing[0]}. Check both paths."
        )
    pairs = [(each, responses[name]) for name, each in keys.items() if name in responses]
    for key, response in pairs:
        if len(key.words) != len(response.words):
            raise UserError(
                f"{key.title}, has {len(key.words):,} words in {key_path} and {len(response.words):,} in "
                f"{response_path}. Mentions are compared by position, so keep the key's words."
            )
    if missing:
        warn(f"{len(missing):,} of {len(keys):,} documents have no response, and score zero. First: {missing[0]}.")
    if extra:
        warn(f"{len(extra):,} of {len(responses):,} responses are not in the key, and are left out. First: {extra[0]}.")
    if reworded := [key.title for key, response in pairs if _written_words(key) != _written_words(response)]:
        warn(f"{len(reworded):,} of {len(keys):,} documents have other words in the response. First: {reworded[0]}.")
    if not any(each.clusters for each in keys.values()):
        warn(f"{key_path} marks no mentions, so every score is zero. The key comes first, then the response.")
    found = score_clusters(
        (each.clusters, responses[name].clusters if name in responses else ()) for name, each in keys.items()
    )
    scores = {
        metric: {name: 100 * found[f"{metric}_{name}"] for name in ("recall", "precision", "f1")} for metric in METRICS
    }
    return {**scores, "conll_f1": 100 * found["conll_f1"]}


_SCORERS = {"squad": _squad, "coref": _coref}


def score(kind: str, answers: str, predictions: str) -> dict[str, Any]:
    if kind not in _SCORERS:
        raise UserError(f"there is no scorer for {quote(kind)}. Choose from: {', '.join(_SCORERS)}.")
    return _SCORERS[kind](answers, predictions)
