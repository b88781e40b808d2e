"""What a shipped model is for, and a few lines of Python that use it."""

from typing import NamedTuple

from mtf_bert.config.heads import Head, dense_heads
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.tasks.inspection import EMBED, ENCODE
from mtf_bert.tokenization.tokenizer import Tokenizer
from mtf_bert.weights.source import Source

_FOLDER = 'folder = "."  # this folder, or its name on the hub'
_TEXT, _QUESTION = '"The ferry leaves at noon."', '"When does it leave?"'
_PAIR = f"({_QUESTION}, {_TEXT})"


class Purpose(NamedTuple):
    title: str
    pipeline_tag: str
    """The hub's name for its task."""
    sentence_class: str | None = None
    """The class that opens it in sentence-transformers, if that is the usual library for it."""


_EMBEDDER = Purpose("Embedding model", "sentence-similarity", "SentenceTransformer")
_RERANKER = Purpose("Reranker", "text-ranking", "CrossEncoder")
_OF_HEADS = {
    "regression": Purpose("Text regression model", "text-classification"),
    "tagging": Purpose("Token classifier", "token-classification"),
    "squad": Purpose("Question answering model", "question-answering"),
}


def main_head(source: Source) -> Head | None:
    return next(iter(dense_heads(source.heads).values()), None)


def purpose_of(source: Source) -> Purpose:
    head = main_head(source)
    if head is None:
        return _EMBEDDER if source.embedder else Purpose("Text encoder", "feature-extraction")
    if head.kind in ("reranking", "regression") and len(head.labels) == 1 and head.is_pair is not False:
        return _RERANKER
    purpose = _OF_HEADS.get(head.kind, Purpose("Text classifier", "text-classification"))
    return purpose._replace(sentence_class="CrossEncoder") if head.modules else purpose


def _reads_pairs(head: Head | None) -> bool:
    return head is not None and (head.kind == "squad" or bool(head.is_pair))


def with_mtf_bert(source: Source) -> str:
    heads, head = dense_heads(source.heads), main_head(source)
    chosen = f", head={next(iter(heads))!r}" if len(heads) > 1 else ""
    if head is None:
        call = f"embed([{_TEXT}])" if source.embedder else f"encode([{_TEXT}]).sequence_output"
    elif purpose_of(source) is _RERANKER:
        call = f"rerank({_QUESTION}, [{_TEXT}]{chosen})"
    else:
        call = f"predict([{_PAIR if _reads_pairs(head) else _TEXT}]{chosen})"
    return f'import mtf_bert\n\nwith mtf_bert.load(".") as model:\n    print(model.{call})'


def with_sentence_transformers(class_name: str, is_onnx: bool) -> str:
    arguments = 'folder, backend="onnx"' if is_onnx else "folder"
    call = f"encode([{_TEXT}])" if class_name == _EMBEDDER.sentence_class else f"predict([{_PAIR}])"
    return f"from sentence_transformers import {class_name}\n\n{_FOLDER}\nprint({class_name}({arguments}).{call})"


def with_transformers(head: Head | None, is_onnx: bool) -> str:
    if is_onnx:
        module, class_name = "optimum.onnxruntime", "ORTModel"
        class_name += ARCHITECTURES[head.kind].ending if head else "ForFeatureExtraction"
    else:
        module, class_name = "transformers", "AutoModel" + (ARCHITECTURES[head.kind].ending if head else "")
    texts = f"{_QUESTION}, {_TEXT}" if _reads_pairs(head) else _TEXT
    return (
        f"from {module} import {class_name}\nfrom transformers import AutoTokenizer\n\n{_FOLDER}\n"
        f'inputs = AutoTokenizer.from_pretrained(folder)({texts}, return_tensors="pt")\n'
        f"print({class_name}.from_pretrained(folder)(**inputs))"
    )


def with_peft(head: Head | None) -> str:
    is_plain = head is None or head.modules
    class_name = "AutoPeftModel" + (
        ARCHITECTURES[head.kind].ending if head and not is_plain else "ForFeatureExtraction"
    )
    count = f", num_labels={len(head.labels)}" if head and not is_plain else ""
    return f"from peft import {class_name}\n\n{_FOLDER}\nmodel = {class_name}.from_pretrained(folder{count})"


def with_tensorflow(source: Source) -> str:
    signature = EMBED if source.embedder and source.embedder.include_prompt else ENCODE
    signature = next(iter(dense_heads(source.heads)), signature)
    ids = Tokenizer(source.vocabulary, 8).row("a")["input_ids"] if source.vocabulary else [0, 0]
    return (
        f'import tensorflow as tf\n\nmodel = tf.saved_model.load(".")\nids = tf.constant([{ids}])  # token ids\n'
        f"print(model.signatures[{signature!r}](input_ids=ids, input_mask=ids * 0 + 1, segment_ids=ids * 0))"
    )
