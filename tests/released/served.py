"""Calls a SavedModel as a server would."""

from mtf_bert.compat import tf2

BATCH = {
    "input_ids": [[2, 10, 6, 3, 9, 11, 3], [2, 8, 12, 3, 0, 0, 0]],
    "input_mask": [[1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0, 0]],
    "segment_ids": [[0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 0, 0, 0]],
}


def outputs(folder):
    """Those of each signature, as lists."""
    batch = {name: tf2.constant(values) for name, values in BATCH.items()}
    return {
        signature: {
            name: x.numpy().astype(str if name == "labels" else float).tolist() for name, x in call(**batch).items()
        }
        for signature, call in tf2.saved_model.load(folder).signatures.items()
    }
