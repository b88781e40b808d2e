"""The shape of a BERT, in upstream's, Google's or Hugging Face's spelling."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from mtf_bert.config.declare import declared, parse_values, setting, spellings
from mtf_bert.config.foreign_keys import without_foreign_keys
from mtf_bert.config.presets import PRESETS
from mtf_bert.messages import UserError, quote, suggest
from mtf_bert.storage.structured import read_json

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu", "tanh", "linear")
LAYER_KINDS = ("attention", "feedforward", "moe")
_MAX_WIDTH, _MOST_LAYERS = 1 << 20, 16


def _size(default: int | None, help: str, *aliases: str, at_most: int = _MAX_WIDTH) -> Any:
    return setting(default, help, aliases=aliases, at_least=1, at_most=at_most)


def _dropout(default: float, help: str, *aliases: str) -> Any:
    return setting(default, help, aliases=aliases, at_least=0, below=1)


@dataclasses.dataclass(init=False, slots=True)
class BertConfig:
    """Describes a model's architecture.

    It takes keys in the spelling of `mesh_tensorflow.bert`, Google or Hugging Face, so `BertConfig(30522, d_model=256)`
    equals `BertConfig(30522, hidden_size=256)`. Each key is also an attribute. A wrong key or value raises `UserError`.
    """

    vocab_size: int = _size(30522, "Rows of the word embedding table.", at_most=1 << 24)
    d_model: int = _size(768, "Width of the hidden states.", "hidden_size")
    position_signal: str = setting(
        "embedding",
        "How the model learns of order. both is the first two together, as in MPNet. disentangled is DeBERTa's.",
        choices=("embedding", "relative_attention_bias", "both", "rotary", "disentangled"),
    )
    max_position_embeddings: int = _size(512, "Longest sequence, with position embeddings.")
    num_blocks: int = _size(12, "Number of blocks.", "num_hidden_layers", at_most=1024)
    block_layers: tuple[str, ...] = setting(("attention", "feedforward"), "Layers of a block.", choices=LAYER_KINDS)
    layer_output_dropout_prob: float = _dropout(0.1, "Dropout on embeddings and layers.", "hidden_dropout_prob")
    residual_structure: str = setting(
        "original", "Normalise after each residual sum, or before each layer (direct).", choices=("original", "direct")
    )
    use_bias: bool = setting(True, "Give dense layers and norms a bias.")
    attention_num_heads: int = _size(12, "Attention heads.", "num_attention_heads")
    attention_head_size: int | None = _size(None, "Width of a head. Default: d_model over the number of heads.")
    attention_probs_dropout_prob: float = _dropout(0.1, "Dropout on attention weights.")
    feedforward_intermediate_size: int = _size(3072, "Width inside a feed-forward layer.", "intermediate_size")
    feedforward_intermediate_act: str = setting(
        "gelu", "Its activation. gelu is the exact form.", aliases=("hidden_act",), choices=ACTIVATIONS
    )
    feedforward_intermediate_dropout_prob: float = _dropout(0.0, "Dropout after that activation.")
    moe_num_experts: int = _size(32, "Experts in a moe layer.")
    moe_intermediate_size: int = _size(6144, "Width inside an expert.")
    type_vocab_size: int = setting(16, "Number of token types (segments); 0 ignores them.", at_least=0, at_most=1024)
    initializer_range: float = setting(
        0.02, "Deviation of new weights; 0 scales it by each layer's inputs.", at_least=0
    )
    layer_norm_eps: float = setting(1e-12, "Added to the variance in layer norm.", above=0)
    embedding_size: int | None = _size(None, "Width of the embeddings, projected to d_model. Default: d_model.")
    normalize_embeddings: bool = setting(True, "Apply layer norm to the embeddings.")
    pooler_activation: str = setting("tanh", "Activation of the pooled output.", choices=ACTIVATIONS)
    moe_capacity_factor: float = setting(
        1.25, "Tokens that an expert takes in training, over an even share.", at_least=0.01, at_most=64
    )
    moe_loss_coef: float = setting(0.01, "Weight of the loss that balances the experts.", at_least=0)
    norm_type: str | None = setting(
        None, "Default: layer_norm with biases, and rms_norm without.", choices=("layer_norm", "rms_norm")
    )
    position_offset: int = setting(
        0,
        "The first token's row of the position table. As in RoBERTa, the id below it is padding, and is not counted.",
        at_least=0,
        at_most=1 << 24,
    )
    rope_theta: float = setting(10000.0, "The base of the wavelengths of rotary positions.", above=1)
    local_rope_theta: float | None = setting(None, "That in local attention. Default: rope_theta.", above=1)
    attention_pattern: tuple[str, ...] = setting(
        ("global",), "Each block's kind of attention. The list repeats with depth.", choices=("global", "local")
    )
    attention_window: int = _size(64, "Tokens that local attention sees on each side.")
    gated_feedforward: bool = setting(False, "Multiply the activation by a second projection: GeGLU, with gelu.")
    normalize_first_layer: bool = setting(True, "With direct: false leaves out the norm before the very first layer.")
    head_transform: bool = setting(
        False, "Heads read through the masked-LM head's dense layer and norm, as in ModernBERT, and there is no pooler."
    )
    transform_activation: str | None = setting(None, "Of that dense layer. Default: hidden_act.", choices=ACTIVATIONS)
    tie_word_embeddings: bool = setting(True, "The masked-LM head scores tokens with the word embedding table.")
    pooling: str = setting(
        "first",
        "The state that stands for a whole text. late is the mean of the pooler's output for each token.",
        choices=("first", "mean", "last", "late"),
    )
    pooling_skips_id: int | None = setting(None, "With last: a token that is passed over, as padding is.", at_least=0)
    use_pooler: bool = setting(True, "Heads over a whole text read through a dense layer.")
    head_bias: bool | None = setting(None, "Give the pooler and fine-tuned heads a bias. Default: as use_bias.")
    block_biases: str = setting(
        "all",
        "With use_bias: which dense layers of a block have one. Norms always do.",
        choices=("all", "none", "not_widening"),
    )
    num_key_value_heads: int | None = _size(None, "Each serves a group of the queries' heads. Default: one for each.")
    normalize_queries_keys: bool = setting(False, "Normalize each head's query and key, as in Qwen3.")
    causal_attention: bool = setting(False, "A token attends only to itself and those before it.")
    rope_type: str = setting(
        "default",
        "How rotary positions are scaled, as in `transformers`. dynamic is unscaled, up to max_position_embeddings.",
        choices=("default", "linear", "llama3", "yarn", "dynamic"),
    )
    rope_factor: float = setting(1.0, "Scaled wavelengths are longer by this.", at_least=1)
    rope_original_length: int = _size(8192, "With llama3 and yarn: the length before scaling.")
    rope_low_turns: float = setting(1.0, "A wave with fewer turns in that length is scaled in full.", above=0)
    rope_high_turns: float = setting(32.0, "One with more is not scaled.", above=0)
    rope_amplitude: float = setting(1.0, "Multiplies the turned queries and keys, as yarn does.", above=0)
    position_buckets: int = setting(256, "With disentangled: rows for each direction.", at_least=4, at_most=4096)
    farthest_distance: int = _size(512, "With disentangled: the distance at which the last row starts.")
    convolution_size: int = setting(
        0, "Tokens of a convolution over the embeddings, added after the first block.", at_least=0, at_most=15
    )
    convolution_activation: str = setting("tanh", "Its activation.", choices=ACTIVATIONS)
    family: str | None = setting(None, "The model_type that `convert` writes. Default: the one that fits the model.")

    def __init__(self, *values: Any, **keys: Any) -> None:
        self._fill({**dict(zip(declared(BertConfig), values, strict=False)), **keys}, "BertConfig")

    def _fill(self, keys: Mapping[str, Any], source: str) -> None:
        if keys.get("model_type") not in (None, "bert"):
            raise UserError(
                f"{source}: model_type is {quote(keys['model_type'])}, and BertConfig reads only BERT's keys. "
                "Give the path of another family's config.json as bert_config_file."
            )
        values = parse_values(BertConfig, without_foreign_keys(keys, source), source=source)
        for name, each in declared(BertConfig).items():
            setattr(self, name, values.get(name, each.default))
        if self.embedding_size == self.d_model:
            self.embedding_size = None
        if self.norm_type == ("layer_norm" if self.use_bias else "rms_norm"):
            self.norm_type = None
        if self.num_key_value_heads == self.attention_num_heads:
            self.num_key_value_heads = None
        if self.transform_activation == self.feedforward_intermediate_act:
            self.transform_activation = None
        if self.attention_head_size is None and self.d_model % self.attention_num_heads:
            raise UserError(
                f"{source}: a hidden size of {self.d_model} does not divide into {self.attention_num_heads} heads. "
                "Change one, or set attention_head_size."
            )
        if self.position_signal == "rotary" and self.head_size % 2:
            raise UserError(
                f"{source}: rotary positions turn pairs of values, so a head can't be {self.head_size} wide."
            )
        self._check_attention(source)
        if self.has_experts and self.moe_num_experts < 2:
            raise UserError(f"{source}: each token goes to two experts, so moe_num_experts must be at least 2.")
        if len(self.block_layers) > _MOST_LAYERS:
            raise UserError(f"{source}: a block may have {_MOST_LAYERS} layers. For more depth, raise num_blocks.")

    def _check_attention(self, source: str) -> None:
        if self.attention_num_heads % self.key_value_heads:
            raise UserError(
                f"{source}: {self.attention_num_heads} heads can't share {self.key_value_heads} heads of keys evenly. "
                "Change num_key_value_heads."
            )
        if self.rope_low_turns >= self.rope_high_turns:
            raise UserError(f"{source}: rope_low_turns must be less than rope_high_turns.")
        if self.convolution_size and self.convolution_size % 2 == 0:
            raise UserError(f"{source}: a convolution is centred on its token, so convolution_size must be odd.")
        if self.position_signal != "disentangled":
            return
        if "local" in self.attention_pattern or self.num_key_value_heads or self.causal_attention:
            raise UserError(f"{source}: disentangled attention can't be local, grouped or causal. Choose one.")
        if self.farthest_distance <= self.position_buckets // 2 + 1:
            raise UserError(f"{source}: farthest_distance must be more than half of position_buckets. Raise it.")

    def __getattr__(self, name: str) -> Any:
        each = spellings(BertConfig).get(name)
        if each is None or each.name == name:
            raise AttributeError(f"BertConfig has no attribute {name!r}")
        return getattr(self, each.name)

    @classmethod
    def from_dict(cls, keys: Mapping[str, Any], source: str = "BertConfig") -> "BertConfig":
        """Returns the config with these keys. Error messages say that they came from `source`."""
        config = cls.__new__(cls)
        config._fill(keys, source)  # noqa: SLF001
        return config

    @classmethod
    def from_json_file(cls, json_file: str | os.PathLike[str]) -> "BertConfig":
        """Reads a config from a JSON file."""
        return cls.from_dict(read_json(os.fspath(json_file)), os.fspath(json_file))

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "BertConfig":
        """Returns a named size, such as `tiny`, `base` or `5b`, with any `changes` applied."""
        if name not in PRESETS:
            raise UserError(f"{quote(name)} is not a preset.{suggest(name, PRESETS)} Presets: {', '.join(PRESETS)}.")
        return cls(**PRESETS[name]).replace(**changes)

    def replace(self, **changes: Any) -> "BertConfig":
        """Returns a validated copy with `changes`, which may be in any spelling."""
        known = spellings(BertConfig)
        return BertConfig(**self.to_dict() | {known[k].name if k in known else k: v for k, v in changes.items()})

    def to_dict(self) -> dict[str, Any]:
        """Returns the keys."""
        keys = {name: getattr(self, name) for name in declared(BertConfig)}
        return {name: ",".join(value) if isinstance(value, tuple | list) else value for name, value in keys.items()}

    def in_googles_spelling(self) -> dict[str, Any]:
        """Returns the keys that Google's and Hugging Face's BERT share, under their names."""
        names = [alias for each in declared(BertConfig).values() for alias in each.aliases]
        names += ["vocab_size", "max_position_embeddings", "type_vocab_size", "attention_probs_dropout_prob"]
        return {name: getattr(self, name) for name in names} | {"initializer_range": self.initializer_range or 0.02}

    def to_json_string(self) -> str:
        """Returns `to_dict()` as indented JSON."""
        return json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"

    def layer_scopes(self) -> list[tuple[str, str]]:
        """Returns the scope and the kind of each layer of a block. A repeated kind is numbered."""
        scopes = []
        for place, kind in enumerate(self.block_layers):
            earlier = self.block_layers[:place].count(kind)
            scopes.append((f"{kind}_{earlier}" if earlier else kind, kind))
        return scopes

    def narrowed(self, share: float) -> "BertConfig":
        """Returns a config of the same depth, with a `share` of the width and no experts.

        It describes a helper network, such as ELECTRA's generator.
        """
        return self.replace(
            d_model=max(round(self.d_model * share), 2),
            attention_num_heads=max(round(self.attention_num_heads * share), 1),
            attention_head_size=self.head_size,
            feedforward_intermediate_size=max(round(self.feedforward_intermediate_size * share), 1),
            block_layers=tuple(kind.replace("moe", "feedforward") for kind in self.block_layers),
            embedding_size=None,
            num_key_value_heads=None,
        )

    @property
    def has_experts(self) -> bool:
        """Says whether the blocks have a mixture-of-experts layer."""
        return "moe" in self.block_layers

    @property
    def has_position_table(self) -> bool:
        """Says whether the model has learned position embeddings, which limit the sequence length."""
        return self.position_signal in ("embedding", "both")

    @property
    def has_relative_bias(self) -> bool:
        """Says whether attention adds a learned bias for each distance."""
        return self.position_signal in ("relative_attention_bias", "both")

    @property
    def heads_have_bias(self) -> bool:
        """Says whether the last layer of a fine-tuned head has a bias."""
        return (self.use_bias or self.head_transform) if self.head_bias is None else self.head_bias

    @property
    def has_pooler(self) -> bool:
        """Says whether heads over a whole text read through the pooler."""
        return self.use_pooler and not self.head_transform

    def block_has_bias(self, is_widening: bool = False) -> bool:
        """Says whether a dense layer of a block has a bias. The widening ones come first in a feed-forward layer."""
        return self.use_bias and (self.block_biases == "all" or (self.block_biases != "none" and not is_widening))

    @property
    def key_value_heads(self) -> int:
        """Returns the number of heads of keys, and of values."""
        return self.num_key_value_heads or self.attention_num_heads

    @property
    def subtracts_mean(self) -> bool:
        """Says whether the norm is layer norm, and not RMS norm."""
        return self.norm_type == "layer_norm" if self.norm_type else self.use_bias

    @property
    def head_size(self) -> int:
        """Returns the width of one attention head."""
        return self.attention_head_size or self.d_model // self.attention_num_heads


def check_length(config: BertConfig, length: int, fix: str = "Shorten the input, or raise that in the config") -> None:
    if (config.has_position_table or config.rope_type == "dynamic") and length > config.max_position_embeddings:
        raise UserError(
            f"the sequence length is {length}, but the model's max_position_embeddings is "
            f"{config.max_position_embeddings}. {fix}."
        )
