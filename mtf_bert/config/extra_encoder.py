"""An encoder that a run holds beside its main one."""

from dataclasses import dataclass

from mtf_bert.config.bert_config import BertConfig


@dataclass(frozen=True)
class ExtraEncoder:
    """Declares an encoder beside the main one, such as a teacher. `Task.extra_encoders` returns these.

    `context.encoder(inputs, scope)` then builds it. Its weights, with those of its heads, are named under `scope`.
    """

    scope: str
    """Its name, which may be anything but `bert`."""
    config: BertConfig
    """Its architecture. For a `source`, take `Pretrained(source).config`."""
    source: str | None = None
    """Where its first weights come from, as for `init_checkpoint`. Default: the run's own source, or random ones."""
    is_frozen: bool = False
    """Whether its weights stay as they are. It then has no dropout and no optimizer state."""
    learning_rate: float | None = None
    """Its peak learning rate. Default: the run's."""
    shares_tables: bool = False
    """Whether it reads the main encoder's embedding tables."""
    size_flag: str = ""
    """The setting that decides its size, for error messages."""
