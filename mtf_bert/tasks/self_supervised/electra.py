"""ELECTRA (Clark et al., 2020): a small generator fills the masks, and the model finds the tokens that it changed."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.derived import generator_config
from mtf_bert.data.masking import SAMPLE_SEEDS
from mtf_bert.model.bert_model import layers_of
from mtf_bert.model.pretraining_heads import replaced_token_logits
from mtf_bert.tasks.self_supervised.masked_lm import MaskedLM, masked_lm_outputs, weighted_means
from mtf_bert.training.context import Context, Inputs
from mtf_bert.training.task import Loss, Outputs, Task, TaskOutput


@dataclass
class Electra(Task):
    generator_hidden_size: float = 0.25
    gen_weight: float = 1.0
    disc_weight: float = 50.0
    temperature: float = 1.0

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {**MaskedLM(next_sentence=False).features(), SAMPLE_SEEDS: ("predictions",)}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        positions, labels, weights = (inputs[f"masked_lm_{name}"] for name in ("positions", "ids", "weights"))
        config = generator_config(context.config, self.generator_hidden_size)
        generator = context.encoder(inputs, "generator", config, tables_of="bert")
        with tf.variable_scope("generator"):
            _, losses, logits = generator.get_masked_lm_output(positions, labels, weights)
        sampled = ops.sample(logits, inputs[SAMPLE_SEEDS], self.temperature)
        original, corrupted = (ops.put(inputs["input_ids"], positions, ids, weights) for ids in (labels, sampled))

        model = context.encoder({**inputs, "input_ids": corrupted})
        odds = replaced_token_logits(layers_of(model), model.get_sequence_output())
        is_replaced, is_token = mtf.to_float(mtf.not_equal(corrupted, original)), mtf.to_float(inputs["input_mask"])
        token_losses = ops.binary_cross_entropy(odds, is_replaced)
        return TaskOutput(
            {
                "masked_lm_loss": Loss.of(losses, weights * inputs["is_real"], self.gen_weight),
                "disc_loss": Loss.of(token_losses, is_token * inputs["is_real"], self.disc_weight),
            },
            masked_lm_outputs(inputs, losses, logits)
            | {"sampled_ids": sampled, "disc_logits": odds, "is_replaced": is_replaced, "input_mask": is_token},
        )

    def metrics(self, outputs: Outputs) -> Mapping[str, float]:
        from sklearn.metrics import roc_auc_score

        is_token = outputs["input_mask"] > 0
        odds, truth = outputs["disc_logits"][is_token].astype(np.float64), outputs["is_replaced"][is_token] > 0
        found = odds > 0
        sampled_right = {"sampled_masked_lm_accuracy": outputs["sampled_ids"] == outputs["masked_lm_ids"]}
        return {
            **MaskedLM().metrics(outputs),
            **weighted_means(sampled_right, outputs["masked_lm_weights"]),
            "disc_loss": float(np.mean(np.logaddexp(0, odds) - odds * truth)),
            "disc_accuracy": float(np.mean(found == truth)),
            "disc_precision": (found & truth).sum() / max(found.sum(), 1),
            "disc_recall": (found & truth).sum() / max(truth.sum(), 1),
            "disc_auc": roc_auc_score(truth, odds) if 0 < truth.mean() < 1 else 0.5,
        }
