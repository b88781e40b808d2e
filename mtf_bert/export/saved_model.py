"""A SavedModel that plain TensorFlow loads."""

from collections.abc import Callable
from typing import Any

from mtf_bert.compat import internals, tf2
from mtf_bert.config.heads import dense_heads
from mtf_bert.export.contents import description, exported_weights
from mtf_bert.export.forward import Forward
from mtf_bert.export.task_program import TaskProgram
from mtf_bert.export.tensorflow_math import TensorFlowMath
from mtf_bert.graph.task import Task
from mtf_bert.storage import files
from mtf_bert.storage.literal import literal_folder
from mtf_bert.storage.structured import write_json
from mtf_bert.tasks.inspection import EMBED, ENCODE
from mtf_bert.tasks.registry import kind_of_head
from mtf_bert.tokenization.tokenizer import TOKEN_INPUTS
from mtf_bert.tokenization.vocabulary_files import save_vocabulary
from mtf_bert.weights.source import Source

FORMAT, FORMAT_VERSION = "mtf-bert export", 2


def write_saved_model(source: Source, folder: str, own_task: Task | None = None) -> list[str]:
    """Returns the names of the weights that were left out."""
    heads, program = dense_heads(source.heads), None if own_task is None else TaskProgram(own_task, source)
    values = {name: stored.read for name, stored in exported_weights(source).items()}
    values |= program.weights if program else {}
    with internals.eager_mode(), tf2.device("/device:CPU:0"):
        weights = {name: tf2.Variable(read(), name=name) for name, read in values.items()}
    math = TensorFlowMath(source.config, weights)

    def signature(outputs: Callable[..., dict[str, Any]], *more: Any) -> Any:
        def call(input_ids: Any, input_mask: Any, segment_ids: Any, *others: Any) -> dict[str, Any]:
            return outputs(Forward(source.config, math, input_ids, input_mask, segment_ids), input_mask, *others)

        specs = [tf2.TensorSpec([None, None], tf2.int32, each) for each in TOKEN_INPUTS]
        return tf2.function(call, autograph=False).get_concrete_function(*specs, *more)

    def encode(forward: Forward, _: Any) -> dict[str, Any]:
        return {"sequence_output": forward.states, "pooled_output": forward.first_token_pooled()}

    def embed(forward: Forward, _: Any, prompt_length: Any = None) -> dict[str, Any]:
        return {"embedding": forward.vectors(source.required_embedder(), prompt_length)[0]}

    def of_head(name: str) -> Any:
        task = kind_of_head(heads[name]).task_class()(name, heads[name])
        return signature(lambda forward, mask: task.exported(forward.logits(name, task.head, task.reads_tokens), mask))

    with internals.eager_mode():
        module = tf2.Module()
        module.weights = list(weights.values())
        signatures = {ENCODE: signature(encode)}
        if not source.embedder_fault:
            if source.required_embedder().include_prompt:
                signatures[EMBED] = signature(embed)
            else:
                signatures[EMBED] = signature(embed, tf2.TensorSpec([None], tf2.int32, "prompt_length"))
        signatures |= {name: of_head(name) for name in heads}
        is_trained_to_embed = any(head.embedder for head in source.heads.values())
        signatures["serving_default"] = signatures[next(iter(heads), EMBED if is_trained_to_embed else ENCODE)]
        signatures |= program.signatures(weights) if program else {}
        tf2.saved_model.save(module, literal_folder(folder), signatures)
    described = description(source, FORMAT, FORMAT_VERSION) | save_vocabulary(source.vocabulary, folder)
    write_json(files.join(folder, "export.json"), described)
    return [name for name in source.tensors() if name not in weights]
