"""ELECTRA (Clark et al., 2020): a small generator fills the masks, and the model finds the tokens that it changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import setting
from mtf_bert.config.effects import TRAINING, Change, chosen
from mtf_bert.config.extra_encoder import ExtraEncoder
from mtf_bert.config.training import HIGHEST, LOWEST
from mtf_bert.data.features import SAMPLE_SEEDS
from mtf_bert.graph.loss import Loss
from mtf_bert.graph.task import Outputs, TaskOutput
from mtf_bert.objectives.masked_lm import (
    MASKED_LM_DIRECTIONS,
    MASKED_LM_FEATURES,
    masked_lm_metrics,
    masked_lm_outputs,
    weighted_means,
)
from mtf_bert.objectives.objective import Objective
from mtf_bert.plain import heads
from mtf_bert.plain.trace import Trace

if TYPE_CHECKING:
    from mtf_bert.graph.context import Context, Inputs

_GENERATOR = "generator"
_ELECTRA = chosen("objective", "electra")


@dataclass(frozen=True, kw_only=True)
class ElectraSettings:
    generator_hidden_size: float = setting(
        0.25,
        "ELECTRA's generator, as a share of the model's width, heads and intermediate size.",
        above=0,
        at_most=1,
        change=Change.FIXED,
        needs=(_ELECTRA,),
    )
    gen_weight: float = setting(
        1.0, "Weight of the generator's loss.", at_least=0, change=Change.NEXT_STEP, needs=(TRAINING, _ELECTRA)
    )
    disc_weight: float = setting(
        50.0, "Weight of the discriminator's loss.", at_least=0, change=Change.NEXT_STEP, needs=(TRAINING, _ELECTRA)
    )
    temperature: float = setting(
        1.0,
        "Of the generator's samples; 0 takes its likeliest token.",
        at_least=0,
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(_ELECTRA,),
    )


class Electra(Objective):
    name, settings_class = "electra", ElectraSettings
    costless_settings = ("gen_weight", "disc_weight", "temperature")
    learning_rates = ((128, 1e-3), (256, 5e-4), (1024, 2e-4))

    def for_new_model(self, config: BertConfig) -> BertConfig:
        """Only ELECTRA's format holds narrow embeddings, and its pooler has GELU."""
        return config.replace(pooler_activation="gelu") if config.embedding_size else config

    def extra_encoders(self, config: BertConfig) -> Sequence[ExtraEncoder]:
        small = config.narrowed(self.settings.generator_hidden_size)
        small = small.replace(embedding_size=config.embedding_size or config.d_model)
        return [ExtraEncoder(_GENERATOR, small, shares_tables=True, size_flag="--generator_hidden_size")]

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {**MASKED_LM_FEATURES, SAMPLE_SEEDS: ("predictions",)}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        from mtf_bert import ops
        from mtf_bert.compat import mtf
        from mtf_bert.model.bert_model import layers_of
        from mtf_bert.model.pretraining_heads import replaced_token_logits

        positions, labels, weights = (inputs[f"masked_lm_{name}"] for name in ("positions", "ids", "weights"))
        _, losses, logits = context.encoder(inputs, _GENERATOR).get_masked_lm_output(positions, labels, weights)
        sampled = ops.sample(logits, inputs[SAMPLE_SEEDS], self.settings.temperature)
        original, corrupted = (ops.put(inputs["input_ids"], positions, ids, weights) for ids in (labels, sampled))

        model = context.encoder({**inputs, "input_ids": corrupted})
        odds = replaced_token_logits(layers_of(model), model.get_sequence_output())
        is_replaced, is_token = mtf.to_float(mtf.not_equal(corrupted, original)), mtf.to_float(inputs["input_mask"])
        token_losses = ops.binary_cross_entropy(odds, is_replaced)
        return TaskOutput(
            {
                "masked_lm_loss": Loss.of(losses, weights * inputs["is_real"], self.settings.gen_weight),
                "disc_loss": Loss.of(token_losses, is_token * inputs["is_real"], self.settings.disc_weight),
            },
            masked_lm_outputs(inputs, losses, logits)
            | {"sampled_ids": sampled, "disc_logits": odds, "is_replaced": is_replaced, "input_mask": is_token},
        )

    def outline(self, trace: Trace) -> None:
        generator = trace.encoder(_GENERATOR)
        logits = heads.masked_lm_logits(generator, generator.states_at(trace.sizes.predictions))
        trace.cross_entropy(logits)
        trace.sample(logits)
        trace.loss(heads.replaced_token_logits(trace.encoder()))

    def metric_directions(self) -> Mapping[str, str]:
        scores = ("sampled_masked_lm_accuracy", "disc_accuracy", "disc_precision", "disc_recall", "disc_auc")
        return MASKED_LM_DIRECTIONS | {"disc_loss": LOWEST} | dict.fromkeys(scores, HIGHEST)

    def metrics(self, outputs: Outputs) -> Mapping[str, float]:
        from sklearn.metrics import roc_auc_score

        is_token = outputs["input_mask"] > 0
        odds, truth = outputs["disc_logits"][is_token].astype(np.float64), outputs["is_replaced"][is_token] > 0
        found = odds > 0
        sampled_right = {"sampled_masked_lm_accuracy": outputs["sampled_ids"] == outputs["masked_lm_ids"]}
        return {
            **masked_lm_metrics(outputs),
            **weighted_means(sampled_right, outputs["masked_lm_weights"]),
            "disc_loss": float(np.mean(np.logaddexp(0, odds) - odds * truth)),
            "disc_accuracy": float(np.mean(found == truth)),
            "disc_precision": (found & truth).sum() / max(found.sum(), 1),
            "disc_recall": (found & truth).sum() / max(truth.sum(), 1),
            "disc_auc": roc_auc_score(truth, odds) if 0 < truth.mean() < 1 else 0.5,
        }
