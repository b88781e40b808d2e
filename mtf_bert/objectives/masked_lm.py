"""BERT's own objective: masked tokens and, optionally, the next sentence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from mtf_bert.config.pretraining import NextSentenceSettings
from mtf_bert.config.training import HIGHEST, LOWEST
from mtf_bert.data.features import PREDICTION_FEATURES
from mtf_bert.graph.loss import Loss
from mtf_bert.graph.task import Outputs, TaskOutput
from mtf_bert.objectives.objective import Objective
from mtf_bert.plain import heads
from mtf_bert.plain.trace import Trace

if TYPE_CHECKING:
    from mtf_bert.compat import mtf
    from mtf_bert.graph.context import Context, Inputs

MASKED_LM_FEATURES: dict[str, tuple[str, ...]] = dict.fromkeys(PREDICTION_FEATURES, ("predictions",))
MASKED_LM_DIRECTIONS = {"masked_lm_loss": LOWEST, "masked_lm_accuracy": HIGHEST}
_PAIR_FEATURES = ("next_sentence_labels", "next_sentence_weights")


def masked_lm_outputs(inputs: Inputs, losses: mtf.Tensor, logits: mtf.Tensor) -> dict[str, mtf.Tensor]:
    from mtf_bert import ops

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


def masked_lm_metrics(outputs: Outputs) -> dict[str, float]:
    """Scores the masked-LM head, and the next-sentence head if the outputs have it."""
    results: dict[str, float] = {}
    for head, truth in (("masked_lm", "masked_lm_ids"), ("next_sentence", "next_sentence_labels")):
        if truth in outputs:
            is_right = outputs[f"{head}_predictions"] == outputs[truth]
            values = {f"{head}_loss": outputs[f"{head}_loss"], f"{head}_accuracy": is_right}
            results |= weighted_means(values, outputs[f"{head}_weights"])
    return results


class MaskedLM(Objective):
    name, settings_class, fills_masks = "mlm", NextSentenceSettings, True

    def features(self) -> Mapping[str, tuple[str, ...]]:
        pair = _PAIR_FEATURES if self.settings.next_sentence else ()
        return MASKED_LM_FEATURES | dict.fromkeys(pair, ())

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        from mtf_bert import ops

        model = context.encoder(inputs)
        _, token_losses, logits = model.get_masked_lm_output(*(inputs[name] for name in PREDICTION_FEATURES))
        losses = {"masked_lm_loss": Loss.of(token_losses, inputs["masked_lm_weights"] * inputs["is_real"])}
        outputs = masked_lm_outputs(inputs, token_losses, logits)
        if self.settings.next_sentence:
            _, pair_losses, logits = model.get_next_sentence_output(inputs["next_sentence_labels"])
            losses["next_sentence_loss"] = Loss.of(pair_losses, inputs["next_sentence_weights"] * inputs["is_real"])
            outputs |= {name: inputs[name] for name in _PAIR_FEATURES}
            outputs |= {
                "next_sentence_loss": pair_losses,
                "next_sentence_predictions": ops.argmax(logits, logits.shape.dims[-1]),
            }
        return TaskOutput(losses, outputs)

    def outline(self, trace: Trace) -> None:
        model = trace.encoder()
        trace.cross_entropy(heads.masked_lm_logits(model, model.states_at(trace.sizes.predictions)))
        if self.settings.next_sentence:
            trace.loss(heads.next_sentence_logits(model))

    def metrics(self, outputs: Outputs) -> Mapping[str, float]:
        return masked_lm_metrics(outputs)

    def metric_directions(self) -> Mapping[str, str]:
        if not self.settings.next_sentence:
            return MASKED_LM_DIRECTIONS
        return MASKED_LM_DIRECTIONS | {"next_sentence_loss": LOWEST, "next_sentence_accuracy": HIGHEST}
