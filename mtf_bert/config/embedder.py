"""How a model turns its hidden states into one vector for each text."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from mtf_bert.messages import UserError, quote, suggest

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
SCOPE = "embedder"
NORM_EPSILON = 1e-5
PAST_ANY_LENGTH = 1e6
SMALLEST_SQUARE = 1e-20
"""A vector is divided by the root of this, if its own squared length is less."""
ROLE_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class VectorLayer(NamedTuple):
    """A layer that follows the pooling. Its `kind` is dense, layer_norm or normalize."""

    kind: str
    width: int = 0
    activation: str = "linear"
    has_bias: bool = True


NORMALIZE = VectorLayer("normalize")


@dataclass(frozen=True)
class Embedder:
    pooling: tuple[str, ...] = ("mean",)
    """The vectors of several poolings stand side by side."""
    layers: tuple[VectorLayer, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict, hash=False)
    default_prompt_name: str | None = None
    include_prompt: bool = True
    """Whether the prompt's tokens are pooled too."""
    lower_case: bool = False
    lengths: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The most tokens of a `query`, a `document` or any other `text`, where that is less than the model's length."""
    special_tokens: bool = True
    """Whether a text stands between its tokenizer's special tokens."""
    dimensions: int | None = None
    """By default, vectors are cut to this many."""
    similarity: str = "cosine"
    scope: str = SCOPE
    """Where its layers' weights are."""

    def length_for(self, prompt_name: str | None) -> int | None:
        return self.lengths.get(prompt_name if prompt_name in ROLE_NAMES else "text")

    def at_full_length(self) -> "Embedder":
        """Returns it with all but its queries as long as the model's length allows."""
        return replace(self, lengths={role: length for role, length in self.lengths.items() if role == "query"})

    @property
    def normalizes(self) -> bool:
        return self.layers[-1:] == (NORMALIZE,)

    @property
    def inner_layers(self) -> dict[str, VectorLayer]:
        """Returns the layers by scope, without a last `normalize`, which must follow any cut to fewer dimensions."""
        return {f"{self.scope}/{n}": each for n, each in enumerate(self.layers[: -1 if self.normalizes else None])}

    def width(self, hidden_size: int) -> int:
        return next((each.width for each in reversed(self.layers) if each.width), len(self.pooling) * hidden_size)

    def asked_width(self, dimensions: int | None, hidden_size: int) -> int:
        width = self.width(hidden_size)
        if dimensions and dimensions > width:
            raise UserError(f"dimensions is {dimensions:,}, but this model's vectors have {width:,}. Ask for fewer.")
        return dimensions or min(self.dimensions or width, width)

    def prompt(self, text: str | None = None, name: str | None = None) -> str:
        """Returns the prompt that was given, or that of a `name`, or the default."""
        if text is not None and name is not None:
            raise UserError("give a prompt or a prompt_name, and not both.")
        if name in ROLE_NAMES:  # any model embeds queries and documents, if only with no prompt
            return next((self.prompts[each] for each in ROLE_NAMES[name] if each in self.prompts), "")
        if name is not None and name not in self.prompts:
            known = [*dict.fromkeys([*ROLE_NAMES, *self.prompts])]
            raise UserError(
                f"this model has no prompt {quote(name)}.{suggest(name, known)} Use one of: {', '.join(known)}."
            )
        return self.prompts.get(name or self.default_prompt_name or "", "") if text is None else text

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"layers": [each._asdict() for each in self.layers]}

    @classmethod
    def from_json(cls, described: Mapping[str, Any]) -> "Embedder":
        keys = {**described, "pooling": tuple(described["pooling"])}
        keys["layers"] = tuple(VectorLayer(**each) for each in described["layers"])
        if "lengths" not in keys:  # release 0.4.0 stored it, and trained a role whose prompt is empty with the default
            del keys["max_seq_length"]
            prompts = keys["prompts"] = dict(keys["prompts"])
            default = prompts.get(keys["default_prompt_name"], "")
            for role, names in ROLE_NAMES.items():
                if text := next(filter(None, map(prompts.get, names)), default):
                    prompts[role] = text
        return cls(**keys)
