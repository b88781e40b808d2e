"""The learning rate at a step, and for a variable."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from mtf_bert.compat import tf
from mtf_bert.config.training import OptimizerSettings, is_frozen_by, is_trained_by_muon
from mtf_bert.layout.plan import Plan


@dataclass(frozen=True)
class Recipe:
    peak_rate: float
    num_train_steps: int
    num_warmup_steps: int
    settings: OptimizerSettings = field(default_factory=OptimizerSettings)
    groups: Mapping[str, float] = field(default_factory=dict)
    """Patterns of variable names, each with its share of the learning rate. The first that matches counts."""
    own_rates: Mapping[str, float] = field(default_factory=dict)
    """Scopes whose variables have a peak rate of their own."""
    num_blocks: int = 0
    scales_loss: bool = False
    plan: Plan | None = None

    def progress(self, step: tf.Tensor) -> tf.Tensor:
        """The share of the peak rate that applies once `step` updates have been made."""
        step, settings = tf.cast(step, tf.float32), self.settings
        falling_steps = (self.num_train_steps - self.num_warmup_steps) * (1 - settings.lr_hold_proportion)
        left = tf.clip_by_value((self.num_train_steps - step) / max(falling_steps, 1), 0, 1)
        falling = (1 - tf.cos(math.pi * left)) / 2 if settings.lr_decay == "cosine" else left**settings.lr_decay_power
        falling = settings.min_lr_ratio + (1 - settings.min_lr_ratio) * falling
        return tf.where_v2(step < self.num_warmup_steps, (step + 1) / max(self.num_warmup_steps, 1), falling)

    def _group_share(self, name: str) -> float:
        return next((share for pattern, share in self.groups.items() if re.search(pattern, name)), 1.0)

    def is_trained(self, name: str, size: int) -> bool:
        return (
            size <= (self.settings.max_optimized_variable_size or size)
            and not any(is_frozen_by(pattern, name) for pattern in self.settings.freeze)
            and self._group_share(name) > 0
        )

    def peak_rate_of(self, name: str) -> float:
        block = re.match(r"bert/encoder/block_(\d+)/", name)
        height = int(block[1]) + 1 if block else 0 if name.startswith(("bert/embeddings/", "bert/encoder/")) else None
        by_depth = 1.0 if height is None else self.settings.layerwise_lr_decay ** (self.num_blocks + 1 - height)
        by_rule = self.settings.muon_lr_ratio if self.settings.optimizer == "muon" and is_trained_by_muon(name) else 1.0
        return self.own_rates.get(name.partition("/")[0], self.peak_rate) * by_rule * by_depth * self._group_share(name)
