"""The keys of config.json that describe a fine-tuned head."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mtf_bert.config.heads import Head
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage.structured import typed
from mtf_bert.weights.hugging_face.sentence_settings import activation_named, torch_class

MAX_LABELS = 1 << 20
TRAINED_LENGTH, WHOLE_WORDS = "mtf_bert_max_seq_length", "mtf_bert_whole_words"
_WITHOUT_HEAD = ("Model", "ForMaskedLM", "ForPreTraining", "ForNextSentencePrediction")


def _labels(keys: Mapping[str, Any], count: int | None, file: str) -> tuple[str, ...]:
    """As in `transformers`, an id2label that has not `count` names is stale."""
    named = keys.get("id2label") or {}
    if not isinstance(named, dict) or not all(re.fullmatch(r"\d{1,9}", str(number)) for number in named):
        raise UserError(f"id2label in {file} must map each output's number to its name.")
    if named and count in (None, len(named)):
        return tuple(str(named[number]) for number in sorted(named, key=int))
    if any(name != f"LABEL_{number}" for number, name in named.items()):
        warn(f"id2label in {file} names {len(named)} labels, but the head has {count}. Those names are not used.")
    return tuple(f"LABEL_{number}" for number in range(count or 2))


def stated_count(keys: Mapping[str, Any], file: str) -> int | None:
    count = typed(keys, "num_labels", int, file)
    if not count and not keys.get("id2label"):
        count = typed(keys, "_num_labels", int, file)
    if count and not 0 < count <= MAX_LABELS:
        raise UserError(f"{file} has {quote(count)} for num_labels, which must be from 1 to {MAX_LABELS:,}.")
    return count or None


def _activation(keys: Mapping[str, Any], file: str) -> str:
    named = typed(typed(keys, "sentence_transformers", dict, file) or {}, "activation_fn", str, file)
    named = named or typed(keys, "sbert_ce_default_activation_function", str, file)
    return activation_named(named, file) if named else "linear"


def text_head(keys: Mapping[str, Any], count: int | None, file: str) -> Head:
    """Returns a head over whole texts."""
    labels = _labels(keys, count, file)
    kinds = {each.problem_type: kind for kind, each in ARCHITECTURES.items()}
    problem_type = typed(keys, "problem_type", str, file) or ARCHITECTURES["classification"].problem_type
    if problem_type not in kinds:
        raise UserError(f"{file} has {quote(problem_type)} for problem_type, which `transformers` lacks. Correct it.")
    kind = "regression" if kinds[problem_type] == "classification" and len(labels) == 1 else kinds[problem_type]
    head = Head(
        kind,
        labels,
        windowed=bool(keys.get("mtf_bert_windowed")),
        is_pair=keys.get("mtf_bert_is_pair"),
        activation=_activation(keys, file),
    )
    threshold = typed(keys, "mtf_bert_threshold", int | float, file) if head.can_have_threshold else None
    if threshold is not None and not 0 < threshold < 1:
        raise UserError(f"{file} has {quote(threshold)} for mtf_bert_threshold, which must be between 0 and 1.")
    return replace(head, threshold=threshold)


def _whole_words(keys: Mapping[str, Any], file: str) -> tuple[str, ...] | None:
    if WHOLE_WORDS not in keys:  # a tagger that an earlier release converted read each word by itself
        return () if keys.get(TRAINED_LENGTH) else None
    listed = typed(keys, WHOLE_WORDS, list, file)
    return None if listed is None else tuple(str(each) for each in listed if each)


def head_kind(keys: Mapping[str, Any]) -> str | None:
    """Returns the first of our kinds that has the model's class."""
    return next((kind for kind, each in ARCHITECTURES.items() if each.ending in str(keys.get("architectures"))), None)


def read_head(keys: Mapping[str, Any], kind: str, count: int | None, file: str) -> Head:
    if ARCHITECTURES[kind].problem_type:
        return text_head(keys, count, file)
    if fixed := ARCHITECTURES[kind].labels:
        return Head(kind, fixed, typed(keys, "null_score_diff_threshold", int | float, file))
    return Head(kind, _labels(keys, count, file), whole_words=_whole_words(keys, file))


def unknown_head(keys: Mapping[str, Any], has_classifier: bool, name: str) -> str:
    """Says why a model that has none of our kinds of head may still have a head, or else returns nothing."""
    classes = keys.get("architectures") or []
    classes = list(map(str, classes if isinstance(classes, list) else [classes]))
    if other := [each for each in classes if not each.endswith(_WITHOUT_HEAD)]:
        return (
            f"{name} is a {quote(other[0])}, whose head mtf-bert does not have.\nFine-tune a new head on its encoder."
        )
    if has_classifier:
        return (
            f"{name} has a classifier's weights, but the architectures in its config.json name no such head.\n"
            "Name its class there, such as BertForSequenceClassification or BertForTokenClassification."
        )
    return ""


def head_keys(head: Head) -> dict[str, Any]:
    architecture, keys = ARCHITECTURES[head.kind], dict[str, Any]()
    if architecture.labels:
        return {} if head.null_threshold is None else {"null_score_diff_threshold": head.null_threshold}
    keys |= {"id2label": dict(enumerate(head.labels)), "label2id": {x: n for n, x in enumerate(head.labels)}}
    if not architecture.problem_type:
        return keys | {WHOLE_WORDS: head.whole_words}
    keys |= {"mtf_bert_is_pair": head.is_pair, "mtf_bert_windowed": head.windowed}
    # With no problem_type, `pipeline` puts a single output through a sigmoid.
    if not (architecture.problem_type == "regression" and len(head.labels) == 1 and head.activation == "sigmoid"):
        keys["problem_type"] = architecture.problem_type
    if len(head.labels) == 1 or head.activation != "linear":  # and so does `CrossEncoder`, with no activation_fn
        keys["sentence_transformers"] = {"activation_fn": torch_class(head.activation)}
    if head.threshold:
        warn("`transformers` ignores the decision threshold. It is in config.json, as mtf_bert_threshold.")
        keys["mtf_bert_threshold"] = head.threshold
    if head.windowed:
        warn("this head reads a long text in windows, and `transformers` cuts it short.")
    return keys
