"""All that decides what a training step costs, apart from the mesh and the machine."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import declared
from mtf_bert.config.extra_encoder import ExtraEncoder
from mtf_bert.config.lora import Lora
from mtf_bert.config.target import Target
from mtf_bert.config.training import OptimizerSettings
from mtf_bert.config.weight_record import Weight
from mtf_bert.layout.plan import Plan
from mtf_bert.plain.trace import Outlined


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Fields are named as the settings are."""

    config: BertConfig
    task: Outlined
    extra_encoders: Sequence[ExtraEncoder] = ()
    max_seq_length: int = 128
    train_batch_size: int = 32
    max_predictions_per_seq: int = 20
    precision: str = "float32"
    optimizer: str = "adam"
    num_accumulation_steps: int = 1
    recompute: bool = False
    split_optimizer_state: bool = False
    split_weights: bool | None = None
    """None leaves them whole, unless a search finds it better to split them."""
    platform: str | None = None
    """With one, PJRT runs a compiled program on each device. Without, TensorFlow runs the graph."""
    deterministic: bool = False
    freeze: tuple[str, ...] = ()
    max_optimized_variable_size: int | None = None
    lora: Lora | None = None
    other_batch_sizes: tuple[int, ...] = ()
    """Of evaluation and prediction. A layout must divide them too."""
    segments: int = 1
    """Of `max_seq_length` each, in a row that holds a whole document."""
    packs_rows: bool = False
    """Whether short examples would share rows, which they can't once the sequence is split."""

    @property
    def target(self) -> Target:
        return Target.of(self.platform, self.precision, self.deterministic)

    @property
    def rows_at_once(self) -> int:
        return self.train_batch_size // self.num_accumulation_steps * self.segments

    @property
    def bytes_a_value(self) -> int:
        return 4 if self.precision == "float32" else 2

    @functools.cached_property
    def optimizer_settings(self) -> OptimizerSettings:
        return OptimizerSettings(**{name: x for name, x in vars(self).items() if name in declared(OptimizerSettings)})

    def trains(self, weight: Weight) -> bool:
        is_frozen = any(each.is_frozen and each.scope == weight.place.encoder for each in self.extra_encoders)
        return not (is_frozen or self.is_from_base(weight)) and self.optimizer_settings.trains(weight)

    def is_from_base(self, weight: Weight) -> bool:
        return bool(self.lora and self.lora.freezes(weight))

    def bytes_stored(self, weight: Weight) -> int:
        """Returns the size of each of a weight's values."""
        return self.bytes_a_value if self.is_from_base(weight) and weight.is_block_matrix else 4

    def batches_divide(self, plan: Plan) -> bool:
        parts = plan.parts("batch")
        return self.train_batch_size % (self.num_accumulation_steps * parts) == 0 and not any(
            size % parts for size in self.other_batch_sizes
        )
