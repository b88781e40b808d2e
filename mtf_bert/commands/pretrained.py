"""A source of weights, for the caller's own programs."""

import functools
import os
from typing import TYPE_CHECKING, Any

from mtf_bert.commands.inference import find_source
from mtf_bert.commands.shipping import export_source
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import declared, make_settings
from mtf_bert.config.using import ExportSettings, PretrainedSettings, SourceSettings
from mtf_bert.graph.task import Task
from mtf_bert.messages import UserError
from mtf_bert.serving.encoder import served_length
from mtf_bert.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from mtf_bert.compat import tf
    from mtf_bert.model.bert_model import BertModel


class Pretrained:
    """Opens a run, a checkpoint, a model folder or a hub name, for its config, its tokenizer and its weights.

    It takes `max_seq_length`, and, where the source lacks them, `bert_config_file`, `vocab_file`, `do_lower_case` and
    `strip_accents`.
    """

    def __init__(self, source: str | os.PathLike[str], **settings: Any) -> None:
        parsed = make_settings(PretrainedSettings, settings)
        self._source, self._asked_length = find_source(source, parsed), parsed.max_seq_length
        length = served_length(self._source, parsed.max_seq_length)
        self._tokenizer = functools.cache(lambda: Tokenizer(self._source.required_vocabulary(), length))

    @property
    def config(self) -> BertConfig:
        """Returns the config to build a `BertModel` with."""
        return self._source.config

    @property
    def tokenizer(self) -> Tokenizer:
        """Returns the source's `Tokenizer`. Its length is by default the model's own."""
        return self._tokenizer()

    def load_into(self, model: "BertModel", session: "tf.Session") -> None:
        """Puts the weights into a model of any scope, on any mesh implementation.

        Call it after `tf.global_variables_initializer()` has run. It sets the model's master variables and their
        slices, with those of the pre-training heads that the model has built, and touches no other variable.
        """
        from mtf_bert.weights.own_model import load_into

        load_into(self._source, model, session)

    def export(self, destination: str | os.PathLike[str], task: Task | None = None, **settings: Any) -> None:
        """Does what `mtf-bert export` does, with settings such as `to="onnx"`.

        With the `task` that a run of your own was trained with, the SavedModel also gives that task's outputs.
        """
        if early := sorted(settings.keys() & declared(SourceSettings).keys() - {"encoding"}):
            raise UserError(f"{early[0]} describes the source. Give it to Pretrained, not to export.")
        length = {} if task is None else {"max_seq_length": self._asked_length}
        export_source(
            lambda: self._source, os.fspath(destination), make_settings(ExportSettings, length | settings), task
        )
