"""A SavedModel that plain TensorFlow loads."""

from dataclasses import replace
from typing import Any

from mtf_bert import __version__
from mtf_bert.compat import internals, tf2
from mtf_bert.config.heads import dense_heads, heads_to_json
from mtf_bert.config.shapes import POOLER, TRANSFORM, weight_shapes
from mtf_bert.export.forward import Forward, Tensors
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.storage.literal import literal_folder
from mtf_bert.storage.structured import write_json
from mtf_bert.tasks.registry import kind_of_head
from mtf_bert.tokenization.tokenizer import TOKEN_INPUTS
from mtf_bert.tokenization.vocabulary_files import save_vocabulary
from mtf_bert.weights.source import Source, summarise

FORMAT, FORMAT_VERSION = "mtf-bert export", 1


def write_saved_model(source: Source, folder: str) -> list[str]:
    """Returns the names of the weights that were left out."""
    source, stored = replace(source, heads=dense_heads(source.heads)), source.tensors()
    scopes = ("bert/", "heads/", *[TRANSFORM] * bool(source.heads and source.config.head_transform))
    wanted = [name for name in weight_shapes(source.config, source.heads) if name.startswith(scopes)]
    if missing := [name for name in wanted if name not in stored and not name.startswith(POOLER)]:
        raise UserError(f"{source.name} has no weights for {summarise(missing)}.")
    with internals.eager_mode(), tf2.device("/device:CPU:0"):
        weights = {name: tf2.Variable(stored[name].read(), name=name) for name in wanted if name in stored}
    forward = Forward(source.config, weights)

    def signature(name: str | None) -> Any:
        def call(input_ids: Any, input_mask: Any, segment_ids: Any) -> Tensors:
            states = forward.encode(input_ids, input_mask, segment_ids)
            if name is None:
                return states
            task = kind_of_head(source.heads[name]).task_class()(name, source.heads[name])
            return task.exported(forward.head(name, states, input_mask, task.reads_tokens), input_mask)

        specs = [tf2.TensorSpec([None, None], tf2.int32, each) for each in TOKEN_INPUTS]
        return tf2.function(call, autograph=False).get_concrete_function(*specs)

    with internals.eager_mode():
        module = tf2.Module()
        module.weights = list(weights.values())
        signatures = {"encode": signature(None), **{name: signature(name) for name in source.heads}}
        signatures["serving_default"] = signatures[next(iter(source.heads), "encode")]
        tf2.saved_model.save(module, literal_folder(folder), signatures)
    described = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "mtf_bert_version": __version__,
        "model": source.config.to_dict(),
        **save_vocabulary(source.vocabulary, folder),
        "max_seq_length": source.max_seq_length,
        "heads": heads_to_json(source.heads),
    }
    write_json(files.join(folder, "export.json"), described)
    return [name for name in stored if name not in weights]
