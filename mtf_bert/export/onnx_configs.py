"""The tokenizer and the config files of an ONNX export, from which other tools learn what model.onnx is."""

from dataclasses import replace
from typing import Any

from mtf_bert.config.heads import dense_heads
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.messages import UserError, note
from mtf_bert.serving.encoder import served_length
from mtf_bert.serving.onnx_folder import vocabulary_digests
from mtf_bert.storage import files
from mtf_bert.storage.structured import write_json
from mtf_bert.tokenization.vocabulary_files import stored_form
from mtf_bert.weights.hugging_face.sentence_model import write_sentence_model
from mtf_bert.weights.hugging_face.write_model import checked_family, config_keys, write_tokenizer
from mtf_bert.weights.source import Source

# Without these, transformers.js does not fetch model.onnx_data, and in a browser it asks for model_quantized.onnx.
_FOR_JAVASCRIPT = {"transformers.js_config": {"dtype": "fp32", "use_external_data_format": True}}


def _as_main_graph(source: Source) -> Source:
    """Returns the source with only what model.onnx computes."""
    source = replace(source, max_seq_length=served_length(source))
    for name, head in dense_heads(source.heads).items():
        # The graph ends in logits, whichever layers give them.
        return replace(source, heads={name: replace(head, modules=None)}, embedder=None)
    return replace(source, heads={})


def _write_model_config(source: Source, folder: str) -> None:
    head = next(iter(source.heads.values()), None)
    try:
        family = checked_family(source)
    except UserError:
        note("no model of `transformers` is like this one, so the export has no config.json, which some tools need.")
        return
    architecture = family.class_name + (ARCHITECTURES[head.kind].ending if head else "Model")
    keys = {"architectures": [architecture], **config_keys(source, family, head), **_FOR_JAVASCRIPT}
    write_json(files.join(folder, "config.json"), keys)
    write_sentence_model(source, folder)


def write_configs(source: Source, folder: str) -> dict[str, Any]:
    """Returns the keys by which `load` finds and checks the vocabulary."""
    main, vocabulary = _as_main_graph(source), source.required_vocabulary()
    _write_model_config(main, folder)
    if write_tokenizer(main, next(iter(main.heads.values()), None), folder) == vocabulary:
        keys = stored_form(vocabulary)[1]  # these keys open the same files several times as fast
    else:  # a tagger's tokenizer.json cuts words, which would change what the other graphs read
        texts, keys = stored_form(vocabulary, "_uncut")
        files.write(files.join(folder, name := keys["tokenizer"]["file"]), texts[name])
    return keys | {"vocabulary_digests": vocabulary_digests(folder, vocabulary, keys)}
