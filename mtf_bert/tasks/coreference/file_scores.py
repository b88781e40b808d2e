"""Scores a CoNLL-2012 response against its key, in percent."""

from typing import Any

from mtf_bert.messages import UserError, warn
from mtf_bert.tasks.coreference.document import Document
from mtf_bert.tasks.coreference.folders import read_documents
from mtf_bert.tasks.coreference.scores import METRICS, score_clusters
from mtf_bert.text.spreadsheets import as_text


def _documents(path: str) -> dict[tuple[str, int], Document]:
    return {(each.name, each.part): each for each in read_documents(path, has_encoding_flag=False)}


def _written_words(document: Document) -> list[str]:
    return list(map(as_text, document.words))


def score_files(key_path: str, response_path: str) -> dict[str, Any]:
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
