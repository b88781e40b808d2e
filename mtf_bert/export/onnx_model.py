"""An ONNX export: a graph for each use of the model, over one file of weights."""

import functools
import os
from collections.abc import Callable, Sequence

import numpy as np

from mtf_bert.config.heads import dense_heads
from mtf_bert.config.variable_names import WORD_BIAS
from mtf_bert.export.contents import description, exported_weights
from mtf_bert.export.forward import Forward
from mtf_bert.export.onnx_configs import write_configs
from mtf_bert.export.onnx_math import OnnxMath, Value, WeightFile
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.serving import onnx_folder
from mtf_bert.storage import files
from mtf_bert.storage.structured import write_json
from mtf_bert.tasks.inspection import EMBED, ENCODE, FILL_MASK, UNSCALED
from mtf_bert.tasks.registry import kind_of_head
from mtf_bert.weights.source import Source

Outputs = dict[str, tuple[Value, Sequence[str | int]]]
Build = Callable[[Source, Forward, OnnxMath], Outputs]
_BATCH, _SEQUENCE = "batch_size", "sequence_length"
_STATES = "last_hidden_state"


def _encode(source: Source, forward: Forward, _: OnnxMath) -> Outputs:
    width = source.config.d_model
    return {
        _STATES: (forward.states, [_BATCH, _SEQUENCE, width]),
        "pooler_output": (forward.first_token_pooled(), [_BATCH, width]),
    }


def _embed(source: Source, forward: Forward, math: OnnxMath, usual_prompt: np.ndarray | None = None) -> Outputs:
    embedder, hidden = source.required_embedder(), source.config.d_model
    prompt_length = None if embedder.include_prompt else math.input("prompt_length", _BATCH, default=usual_prompt)
    vector, whole = forward.vectors(embedder, prompt_length)
    return {
        "sentence_embedding": (vector, [_BATCH, embedder.asked_width(None, hidden)]),
        UNSCALED: (whole, [_BATCH, embedder.width(hidden)]),
    }


def _embed_with_states(source: Source, forward: Forward, math: OnnxMath) -> Outputs:
    """Other tools feed only tokens, and most pool the states themselves."""
    vectors = _embed(source, forward, math, usual_prompt=np.zeros(1, np.int64))
    return vectors | {_STATES: _encode(source, forward, math)[_STATES]}


def _fill_mask(source: Source, forward: Forward, math: OnnxMath) -> Outputs:
    logits = forward.mask_logits(math.input("position", _BATCH, "masks"))
    return {"logits": (logits, [_BATCH, "masks", source.config.vocab_size])}


def _head(name: str, reads_tokens: bool, source: Source, forward: Forward, math: OnnxMath) -> Outputs:
    head, dims = source.heads[name], [_BATCH, _SEQUENCE] if reads_tokens else [_BATCH]
    logits = forward.logits(name, head, reads_tokens)
    if head.kind in ARCHITECTURES and (fixed := ARCHITECTURES[head.kind].labels):  # as `transformers` names them
        return {f"{label}_logits": (math.gather(logits, n, len(dims)), dims) for n, label in enumerate(fixed)}
    return {"logits": (logits, [*dims, len(head.labels)])}


def _graphs(source: Source) -> dict[str, Build]:
    """Returns what builds each graph. The main one comes first."""
    tasks = [kind_of_head(head).task_class()(name, head) for name, head in dense_heads(source.heads).items()]
    heads = {task.export_name: functools.partial(_head, task.name, task.reads_tokens) for task in tasks}
    embed = {} if source.embedder_fault else {EMBED: _embed}
    fill_mask = {FILL_MASK: _fill_mask} if WORD_BIAS in source.tensors() else {}
    return {**heads, **(embed if source.embedder else {}), ENCODE: _encode, **embed, **fill_mask}


def write_onnx(source: Source, folder: str, int8: bool) -> list[str]:
    """Returns the names of the weights that were left out."""
    config, graphs = source.config, _graphs(source)
    vocabulary_keys = write_configs(source, folder)
    weights = exported_weights(source, fills_masks=FILL_MASK in graphs)
    paths = {name: f"{name}.onnx" if place else onnx_folder.MAIN_GRAPH for place, name in enumerate(graphs)}
    builds = {paths[name]: (name, build) for name, build in graphs.items()}
    if paths.get(EMBED) == onnx_folder.MAIN_GRAPH:  # `load` takes a graph that spends nothing on unread states
        paths[EMBED] = f"{EMBED}.onnx"
        builds |= {onnx_folder.MAIN_GRAPH: (EMBED, _embed_with_states), paths[EMBED]: (EMBED, _embed)}
    with files.writing(os.path.join(folder, onnx_folder.WEIGHTS)) as file:
        stored = WeightFile(file)
        for path, (name, build) in builds.items():
            math = OnnxMath(weights, stored, int8)
            forward = Forward(config, math, *(math.input(each, _BATCH, _SEQUENCE) for each in onnx_folder.TOKEN_INPUTS))
            files.write(os.path.join(folder, path), math.model(name, build(source, forward, math)).SerializeToString())
    described = description(source, onnx_folder.FORMAT, onnx_folder.FORMAT_VERSION) | {"graphs": paths, "int8": int8}
    described |= vocabulary_keys
    with files.open_read(os.path.join(folder, onnx_folder.WEIGHTS)) as written:
        described["weights_digest"] = onnx_folder.weights_digest(written)
    described["weight_bytes"] = files.size(os.path.join(folder, onnx_folder.WEIGHTS))
    write_json(os.path.join(folder, onnx_folder.DESCRIPTION), described)
    return [name for name in source.tensors() if name not in weights]
