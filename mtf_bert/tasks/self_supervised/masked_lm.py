"""BERT's own objective: masked tokens and, optionally, the next sentence."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mtf_bert import ops
from mtf_bert.compat import mtf
from mtf_bert.data.google_records import PREDICTION_FEATURES
from mtf_bert.training.context import Context, Inputs
from mtf_bert.training.task import Loss, Outputs, Task, TaskOutput

_PAIR_FEATURES = ("next_sentence_labels", "next_sentence_weights")


def masked_lm_outputs(inputs: Inputs, losses: mtf.Tensor, logits: mtf.Tensor) -> dict[str, mtf.Tensor]:
    predictions = ops.argmax(logits, logits.shape.dims[-1])
    return {name: inputs[name] for name in PREDICTION_FEATURES} | {
        "masked_lm_loss": losses,
        "masked_lm_predictions": predictions,
    }


def weighted_means(values: Outputs, weights: np.ndarray) -> dict[str, float]:
    """Returns the weighted mean of each array, or an empty dict if all the weights are zero."""
    return {
        name: float(np.average(x.astype(np.float64), weights=weights)) for name, x in values.items() if weights.any()
    }


@dataclass
class MaskedLM(Task):
    next_sentence: bool = True

    def features(self) -> Mapping[str, tuple[str, ...]]:
        pair = _PAIR_FEATURES if self.next_sentence else ()
        return {**dict.fromkeys(PREDICTION_FEATURES, ("predictions",)), **dict.fromkeys(pair, ())}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        model = context.encoder(inputs)
        _, token_losses, logits = model.get_masked_lm_output(*(inputs[name] for name in PREDICTION_FEATURES))
        losses = {"masked_lm_loss": Loss.of(token_losses, inputs["masked_lm_weights"] * inputs["is_real"])}
        outputs = masked_lm_outputs(inputs, token_losses, logits)
        if self.next_sentence:
            _, pair_losses, logits = model.get_next_sentence_output(inputs["next_sentence_labels"])
            losses["next_sentence_loss"] = Loss.of(pair_losses, inputs["next_sentence_weights"] * inputs["is_real"])
            outputs |= {name: inputs[name] for name in _PAIR_FEATURES}
            outputs |= {
                "next_sentence_loss": pair_losses,
                "next_sentence_predictions": ops.argmax(logits, logits.shape.dims[-1]),
            }
        return TaskOutput(losses, outputs)

    def metrics(self, outputs: Outputs) -> Mapping[str, float]:
        results: dict[str, float] = {}
        for head, truth in (("masked_lm", "masked_lm_ids"), ("next_sentence", "next_sentence_labels")):
            if truth in outputs:
                is_right = outputs[f"{head}_predictions"] == outputs[truth]
                values = {f"{head}_loss": outputs[f"{head}_loss"], f"{head}_accuracy": is_right}
                results |= weighted_means(values, outputs[f"{head}_weights"])
        return results
