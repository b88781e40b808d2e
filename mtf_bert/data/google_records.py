"""Checks records from Google's `create_pretraining_data.py`, which come masked and padded."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from mtf_bert.data.features import PREDICTION_FEATURES
from mtf_bert.data.tfrecord import read_examples
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.tokenization.tokenizer import TOKEN_INPUTS

LABEL_FEATURE = "next_sentence_labels"
_RECORDS_TO_CHECK = 2000  # before training; the rest are checked as they are read


@dataclass(frozen=True)
class GoogleFormat:
    max_seq_length: int
    max_predictions: int
    highest_id: int


def inspect_google_records(paths: Sequence[str]) -> GoogleFormat:
    files.require_rereadable(paths, "records are")
    lengths: dict[tuple[int, int], str] = {}
    highest = 0
    for path in paths:
        for example in itertools.islice(read_examples(path), max(_RECORDS_TO_CHECK // len(paths), 1)):
            if "token_ids" in example:
                raise UserError(f"{path} is one file of a build_pretraining_dataset folder. Give the folder itself.")
            missing = [name for name in (*TOKEN_INPUTS, *PREDICTION_FEATURES, LABEL_FEATURE) if not example.get(name)]
            if missing:
                raise UserError(
                    f"{path} lacks {', '.join(missing)}, so it is not in the format of Google's "
                    "create_pretraining_data.py. Build records with build_pretraining_dataset, or use --corpus."
                )
            lengths.setdefault((len(example["input_ids"]), len(example["masked_lm_ids"])), path)
            highest = max(highest, *example["input_ids"], *example["masked_lm_ids"])
    if not lengths:
        raise UserError(f"there are no records in {', '.join(paths[:3])}. Check the path.")
    if len(lengths) > 1:
        found = "; ".join(f"{path} has {length} and {masked}" for (length, masked), path in list(lengths.items())[:2])
        raise UserError(f"records differ in length and in masked positions: {found}. Train on one kind at a time.")
    return GoogleFormat(*next(iter(lengths)), highest)
