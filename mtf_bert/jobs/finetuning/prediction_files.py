"""The files of predictions in a run folder."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from mtf_bert.config.heads import Head
from mtf_bert.messages import say
from mtf_bert.storage import files
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.text.coref.predictions import predictions_as_conll
from mtf_bert.text.spreadsheets import as_text


def json_lines(values: Iterable[Any]) -> str:
    return "".join(json.dumps(value) + "\n" for value in values)


def _numbers(prediction: Any) -> list[float]:
    if "probabilities" in prediction:
        return list(prediction["probabilities"].values())
    return prediction["score"] if isinstance(prediction["score"], list) else [prediction["score"]]


def write_predictions(
    folder: RunFolder, prefix: str, head: Head, examples: Sequence[Any], predictions: Sequence[Any]
) -> None:
    if head.kind == "squad":
        keys = {"predictions.json": "answer", "nbest_predictions.json": "n_best", "null_odds.json": "null_odds"}
        texts = {
            name: json.dumps({each["id"]: each[key] for each in predictions}, indent=1) for name, key in keys.items()
        }
    elif head.kind == "coreference":
        texts = {
            "predictions.conll": predictions_as_conll(examples, predictions),
            "predictions.jsonl": json_lines(predictions),
        }
    elif head.kind == "tagging":
        sentences = (zip(each["words"], each["tags"], strict=True) for each in predictions)
        blocks = ("".join(f"{as_text(word)}\t{as_text(tag)}\n" for word, tag in each) + "\n" for each in sentences)
        texts = {"predictions.conll": "".join(blocks)}
    else:
        rows = ("\t".join(f"{number:.8g}" for number in _numbers(each)) + "\n" for each in predictions)
        texts = {"test_results.tsv": "".join(rows), "predictions.jsonl": json_lines(predictions)}
    for name, text in texts.items():
        files.write(folder.file(prefix + name), text.encode(errors="replace"))
    say(f"Wrote {', '.join(prefix + name for name in texts)} in {folder.path}")
