"""The learning rate at a step, and for a variable."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mtf_bert.compat import tf
from mtf_bert.config.extra_encoder import ExtraEncoder
from mtf_bert.config.training import OptimizerSettings
from mtf_bert.config.variable_names import MAIN_ENCODER
from mtf_bert.config.weight_record import Part, Weight
from mtf_bert.layout.plan import Plan


@dataclass(frozen=True)
class Recipe:
    peak_rate: float
    num_train_steps: int
    num_warmup_steps: int
    settings: OptimizerSettings = field(default_factory=OptimizerSettings)
    groups: Mapping[str, float] = field(default_factory=dict)
    """Patterns of variable names, each with its share of the learning rate. The first that matches counts."""
    extra_encoders: Sequence[ExtraEncoder] = ()
    num_blocks: int = 0
    scales_loss: bool = False
    plan: Plan | None = None

    def progress(self, step: tf.Tensor) -> tf.Tensor:
        """The share of the peak learning rate that applies once `step` updates have been made."""
        step, settings = tf.cast(step, tf.float32), self.settings
        falling_steps = (self.num_train_steps - self.num_warmup_steps) * (1 - settings.lr_hold_proportion)
        left = tf.clip_by_value((self.num_train_steps - step) / max(falling_steps, 1), 0, 1)
        falling = (1 - tf.cos(math.pi * left)) / 2 if settings.lr_decay == "cosine" else left**settings.lr_decay_power
        falling = settings.min_lr_ratio + (1 - settings.min_lr_ratio) * falling
        return tf.where_v2(step < self.num_warmup_steps, (step + 1) / max(self.num_warmup_steps, 1), falling)

    def _group_share(self, name: str) -> float:
        return next((share for pattern, share in self.groups.items() if re.search(pattern, name)), 1.0)

    def _extra_encoder(self, weight: Weight) -> ExtraEncoder | None:
        return next((each for each in self.extra_encoders if each.scope == weight.place.encoder), None)

    def is_trained(self, weight: Weight) -> bool:
        if (extra := self._extra_encoder(weight)) and extra.is_frozen:
            return False
        return self.settings.trains(weight) and self._group_share(weight.name) > 0

    def _depth(self, weight: Weight) -> int:
        """Counts down from the main encoder's heads, which are at 0, to its embeddings."""
        encoder, part, block = weight.place
        if encoder != MAIN_ENCODER:
            return 0
        if block is not None:
            return self.num_blocks - block
        return self.num_blocks + 1 if part is Part.EMBEDDINGS else 0

    def peak_rate_of(self, weight: Weight) -> float:
        settings, extra = self.settings, self._extra_encoder(weight)
        rate = extra.learning_rate if extra and extra.learning_rate is not None else self.peak_rate
        if settings.optimizer == "muon" and weight.is_block_matrix:
            rate *= settings.muon_lr_ratio
        return rate * settings.layerwise_lr_decay ** self._depth(weight) * self._group_share(weight.name)
