"""What a model family must say about itself. Its defaults are those of BERT in `transformers`."""

from collections.abc import Collection, Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import Setting, declared, spellings
from mtf_bert.config.foreign_keys import changes_the_model, is_common, without_foreign_keys
from mtf_bert.config.heads import Head
from mtf_bert.config.variable_names import DECODER, POOLER, POSITIONS, TYPES, WORD_BIAS, WORDS, head_scope
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.families.google import LAYERS
from mtf_bert.families.naming import Naming
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError

_DOTTED = {ours: theirs.replace("layer_{}", "layer.{}").replace("/", ".") for ours, theirs in LAYERS.items()}
BERT_ENCODER = {ours: theirs.removeprefix("bert.") for ours, theirs in _DOTTED.items() if ours.startswith("bert/")}
_BERT_HEADS = {ours: theirs for ours, theirs in _DOTTED.items() if ours.startswith("cls/")}
_FREE_EVERYWHERE = ("attention_head_size", "feedforward_intermediate_dropout_prob", "layer_norm_eps", "family")
_TIED = "tie_word_embeddings"
_BERT_KEYS = (*BertConfig().in_googles_spelling(), "layer_norm_eps", _TIED)
TWO_LAYER_CLASSIFIER = {"ForSequenceClassification": "classifier.out_proj"}


def read_key(keys: Mapping[str, Any], key: str, default: Any, **rules: Any) -> Any:
    """Returns the checked value of a key that only their config has. It has the type of its default."""
    return default if keys.get(key) is None else Setting("", kind=type(default), **rules).parse(keys[key], key)


def their_activation(ours: str) -> str:
    return "gelu_pytorch_tanh" if ours == "gelu_tanh" else ours


class Family:
    has_next_sentence = True
    """Whether further pre-training learns that task by default."""
    model_type, class_name, prefix = "bert", "Bert", "bert."
    encoder: Mapping[str, str] = BERT_ENCODER
    """Our scopes, and theirs after the prefix. Several of ours under one of their names are fused, in order."""
    modules: Mapping[str, str] = {}
    """Its dense layers that have other names in memory than in files. PEFT goes by these."""
    tables: Mapping[str, str] = {x: f"embeddings.{x.rpartition('/')[2]}.weight" for x in (WORDS, POSITIONS, TYPES)}
    outside: Mapping[str, str] = _BERT_HEADS | {"cls/seq_relationship": "cls.seq_relationship"}
    """The layers that take no prefix."""
    word_bias, decoder = "cls.predictions.bias", "cls.predictions.decoder"
    """Both are empty where it has no masked-LM head like ours."""
    head_layers: Mapping[str, str] = {}
    """The last layer of a head, by the ending of its class's name, where it is not BERT's."""
    classifier_pooler: str | None = None
    """The layer that a head over the whole text has in place of the pooler."""
    implied: Mapping[str, Any] = {}
    """The values that its configs always have, in our terms, where they are not plain BERT's."""
    free: Collection[str] = ()
    """Our keys that it can hold at any value, beside those that Google's BERT has."""
    renamed: Mapping[str, str] = {}
    """Its config keys, with Google's for the same thing."""
    other_keys: Collection[str] = ()
    """Its other keys, which its `to_config` reads or which change no prediction."""
    defaults: Mapping[str, Any] = {}
    """Our keys' values where its config omits them, if they are not BERT's. No weight's shape shows some of them."""
    lacked_heads: Collection[str] = ()
    """The endings of the classes that `transformers` does not have for it."""
    older_names: Collection[str] = ()
    """Other values of model_type that mean it. Each, capitalized, is also the start of its classes' names."""

    def claims(self, config: BertConfig, has_discriminator: bool) -> bool:
        """Says whether a model that names no family converts to this one."""
        return False

    def to_config(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Returns our keys from those of config.json. Trainers leave all sorts there; shapes confirm the rest."""
        for key, name in self.renamed.items():  # so that an error names the key that is in the file
            if keys.get(key) is not None:
                spellings(BertConfig)[name].parse(without_foreign_keys({name: keys[key]}, key)[name], key)
        ours = {self.renamed.get(key, key): value for key, value in keys.items() if key not in self.renamed.values()}
        known = {*_BERT_KEYS, *self.free, *self.renamed.values()}
        ours = {key: x for key, x in ours.items() if key != "model_type" and (key in known or changes_the_model(key))}
        ours = {key: value for key, value in ours.items() if value is not None}
        return {"type_vocab_size": 2, **self.defaults, **ours, **self.implied}

    def knows(self, key: str) -> bool:
        """Says whether a key of config.json is followed, refused or harmless."""
        return is_common(key) or key in (*_BERT_KEYS, *self.free, *self.renamed, *self.other_keys)

    def to_keys(self, config: BertConfig) -> dict[str, Any]:
        """Returns the keys of config.json."""
        keys: dict[str, Any] = config.in_googles_spelling() | {
            "layer_norm_eps": config.layer_norm_eps,
            _TIED: config.tie_word_embeddings,
        }
        keys["hidden_act"] = their_activation(keys["hidden_act"])
        theirs = {ours: key for key, ours in self.renamed.items()}
        return {theirs.get(key, key): value for key, value in keys.items() if key not in self.implied}

    def refused(self, config: BertConfig) -> list[str]:
        """Returns the keys whose values the format can't hold."""
        plain = BertConfig(**self.implied)
        free = {
            spellings(BertConfig)[key].name
            for key in (*plain.in_googles_spelling(), *_FREE_EVERYWHERE, _TIED, *self.free)
        }
        fixed = [key for key in declared(BertConfig) if key in self.implied or (key not in free and "moe_" not in key)]
        refused = [key for key in fixed if getattr(config, key) != getattr(plain, key)]
        if not config.type_vocab_size and "type_vocab_size" not in self.implied:
            refused.append("type_vocab_size")
        if config.head_size * config.attention_num_heads != config.d_model and "head_dim" not in self.renamed:
            refused.append("attention_head_size")
        return refused

    def holds_head(self, ending: str, config: BertConfig) -> bool:
        """Says whether `transformers` has a class with this ending for the model."""
        return ending not in self.lacked_heads

    def as_named(self, stored: dict[str, Stored], keys: Mapping[str, Any]) -> dict[str, Stored]:
        """Returns a folder's tensors with the names and the shapes that its tables expect."""
        return stored

    def as_stored(self, named: dict[str, Stored], config: BertConfig) -> dict[str, Stored]:
        """Undoes what `as_named` does to shapes."""
        return named

    def check(self, config: BertConfig, format_name: str) -> None:
        if refused := self.refused(config):
            values = ", ".join(f"{key} = {getattr(config, key)}" for key in refused)
            raise UserError(f"{format_name} can't hold a model with {values}. `mtf-bert export` can.")

    def naming(self, heads: Mapping[str, Head], has_prefix: bool = True, in_memory: bool = False) -> Naming:
        prefix = self.prefix if has_prefix else ""
        encoder = {**self.encoder, **self.modules} if in_memory else self.encoder
        layers = {ours: prefix + theirs for ours, theirs in encoder.items()} | dict(self.outside)
        for name, head in heads.items():
            architecture = ARCHITECTURES[head.kind]
            layers[head_scope(name)] = self.head_layers.get(architecture.ending, architecture.layer)
            layers |= {POOLER: self.classifier_pooler} if self.classifier_pooler and architecture.problem_type else {}
        tables = {ours: prefix + theirs for ours, theirs in self.tables.items()}
        if self.word_bias:
            tables |= {WORD_BIAS: self.word_bias, DECODER: f"{self.decoder}.weight"}
        return Naming(layers, {"bias": ".bias", "": ".weight"}, tables, transposed="")
