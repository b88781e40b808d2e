"""LoRA (Hu et al., 2021): the encoder is frozen, and some of its matrices gain a product of two thin ones."""

from collections.abc import Collection
from dataclasses import dataclass

from mtf_bert.config.declare import setting
from mtf_bert.config.effects import TRAINING, Change, Need, chosen, given
from mtf_bert.config.variable_names import MAIN_ENCODER
from mtf_bert.config.weight_record import Part, Role, Weight
from mtf_bert.messages import UserError, quote, suggest

RANK = "lora_rank"
"""The name of the dimension between the two."""
_AS_IT_IS = Need("the source as it is, without --resize", lambda facts: not facts.settings.resize, ("resize",))


def adapter_names(kernel_name: str) -> tuple[str, str]:
    """Returns the names of a kernel's A, of [inputs, rank], and of its B, of [rank, outputs]."""
    scope = kernel_name.removesuffix("kernel")
    return f"{scope}lora_a", f"{scope}lora_b"


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...] = ()
    freezes_pooler: bool = True
    """False where the base has none, so that it is a part of the new head."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def freezes(self, weight: Weight) -> bool:
        """Says whether a weight is the base's. It is then neither trained nor saved."""
        encoder, part, _ = weight.place
        if encoder != MAIN_ENCODER or weight.role is Role.ADAPTER:
            return False
        return weight.place.is_in_encoder or (part is Part.POOLER and self.freezes_pooler)

    def adapts(self, kernel: Weight) -> bool:
        is_dense = kernel.is_block_matrix and not kernel.experts and kernel.inputs[0][0] != "taps"
        return is_dense and self.freezes(kernel) and any(map(kernel.is_named_by, self.targets))

    def matrices(self, kernel: Weight) -> tuple[Weight, Weight]:
        (a, b), rank = adapter_names(kernel.name), ((RANK, self.rank),)
        place = kernel.place
        return Weight(a, Role.ADAPTER, place, rank, kernel.inputs), Weight(b, Role.ADAPTER, place, kernel.outputs, rank)

    def check_targets(self, weights: Collection[Weight]) -> None:
        every = Lora(self.rank, self.alpha, ("*",))
        matrices = list(filter(every.adapts, weights))
        for pattern in self.targets:
            if not any(each.is_named_by(pattern) for each in matrices):
                layers = sorted({each.name.split("/")[-2] for each in matrices})
                raise UserError(
                    f"--lora_targets {quote(pattern)} matches no dense layer of a block.{suggest(pattern, layers)} "
                    f"Choose from {', '.join(layers)}, or give '*' for all."
                )


@dataclass(frozen=True, kw_only=True)
class LoraSettings:
    lora_rank: int | None = setting(
        None,
        "Train low-rank adapters (LoRA) and the heads, and leave the source's weights frozen and unsaved.",
        at_least=1,
        at_most=4096,
        change=Change.FIXED,
        needs=(TRAINING, _AS_IT_IS, chosen("optimizer", "adam", "lamb", "adafactor")),
    )
    lora_alpha: float | None = setting(
        None,
        "An adapter's product is multiplied by this over the rank. Default: twice the rank.",
        above=0,
        change=Change.FIXED,
        needs=(given("lora_rank"),),
    )
    lora_targets: tuple[str, ...] = setting(
        ("query", "value"),
        "The dense layers that get an adapter, named as for --freeze. '*' is all in the blocks.",
        change=Change.FIXED,
        needs=(given("lora_rank"),),
    )

    @property
    def lora(self) -> Lora | None:
        if not self.lora_rank:
            return None
        return Lora(self.lora_rank, self.lora_alpha or 2.0 * self.lora_rank, self.lora_targets)
