"""BERT's own objective: masked tokens and, optionally, the next sentence."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mtf_bert import ops
from mtf_bert.compat import mtf
from mtf_bert.data.google_records import PREDICTION_FEATURES
from mtf_bert.training.task import Context, Inputs, Loss, Outputs, Task, TaskOutput


@dataclass
class MaskedLM(Task):
    next_sentence: bool = True

    def features(self) -> Mapping[str, tuple[str, ...]]:
        pair = ("next_sentence_labels", "next_sentence_weights") if self.next_sentence else ()
        return {**dict.fromkeys(PREDICTION_FEATURES, ("predictions",)), **dict.fromkeys(pair, ())}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        model = context.encoder(inputs)
        labels, weights = inputs["masked_lm_ids"], inputs["masked_lm_weights"]
        heads = {
            "masked_lm": (model.get_masked_lm_output(inputs["masked_lm_positions"], labels, weights), labels, weights)
        }
        if self.next_sentence:
            labels = inputs["next_sentence_labels"]
            heads["next_sentence"] = (model.get_next_sentence_output(labels), labels, inputs["next_sentence_weights"])

        losses: dict[str, Loss] = {}
        outputs: dict[str, mtf.Tensor] = {}
        for name, ((_, example_losses, logits), labels, weights) in heads.items():
            losses[f"{name}_loss"] = Loss.of(example_losses, weights * inputs["is_real"])
            if not context.is_training:
                is_right = mtf.to_float(mtf.equal(ops.argmax(logits, logits.shape.dims[-1]), labels))
                outputs |= {f"{name}_loss": example_losses, f"{name}_accuracy": is_right, f"{name}_weights": weights}
        return TaskOutput(losses, outputs)

    def metrics(self, outputs: Outputs) -> Mapping[str, float]:
        results = {}
        for head in ("masked_lm", "next_sentence"):
            weights = outputs.get(f"{head}_weights")
            if weights is not None and weights.any():
                for name in (f"{head}_loss", f"{head}_accuracy"):
                    results[name] = float(np.average(outputs[name].astype(np.float64), weights=weights))
        return results
