"""Turns a SentencePiece model, read by its own library, into the tokenizer.json that a model's folder lacks."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from mtf_bert.messages import UserError

_DEBERTAS, _XLM_ROBERTAS = "spm.model", "sentencepiece.bpe.model"
FILES = (_DEBERTAS, _XLM_ROBERTAS, "tokenizer.model")
_FIX = "Load its tokenizer in `transformers` and call `save_pretrained`, which writes a tokenizer.json."

Pieces = list[tuple[str, float]]


def _read(path: str) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(Path(path).read_bytes())
    except DecodeError:
        model = ModelProto()
    if not model.pieces:
        raise UserError(f"{path} is damaged, or is only a Git LFS pointer. Fetch it again.")
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM or model.trainer_spec.byte_fallback:
        raise UserError(f"{path} is not a plain Unigram model, the only kind that mtf-bert converts. {_FIX}")
    return model


def _tokenizer(model: Any, pieces: Pieces, unknown: str, lower_case: bool) -> Tokenizer:
    rules = model.normalizer_spec
    tokenizer = Tokenizer(models.Unigram(pieces, [piece for piece, _ in pieces].index(unknown), False))
    steps: list[Any] = [normalizers.Lowercase()] if lower_case else []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    scheme = "always" if rules.add_dummy_prefix else "never"
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return tokenizer


def described(find: Callable[[str], str | None], options: Mapping[str, Any], model_type: str) -> dict[str, Any] | None:
    """Returns the content of that file. Each tokenizer class numbers the pieces in its own way."""
    name, path = next(((name, path) for name in FILES if (path := find(name))), (None, None))
    if path is None:
        return None
    kind = str(options.get("tokenizer_class") or model_type).lower().replace("-", "")
    is_debertas = name == _DEBERTAS and kind.startswith("debertav2")
    if not (is_debertas or (name == _XLM_ROBERTAS and kind.startswith("xlmroberta"))) or options.get("split_by_punct"):
        raise UserError(f"mtf-bert does not know how this model's tokenizer uses {path}. {_FIX}")
    model = _read(path)
    pieces = [(each.piece, each.score) for each in model.pieces]
    if is_debertas:
        cls, pad, sep, unknown, mask = "[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"
        if not {cls, sep, unknown} <= dict(pieces).keys():
            raise UserError(f"{path} lacks {cls}, {sep} or {unknown}, so it is not DeBERTa's. {_FIX}")
        pair = f"{cls} $A {sep} $B:1 {sep}:1"
    else:  # fairseq put four tokens of its own in place of the first three
        cls, pad, sep, unknown, mask = "<s>", "<pad>", "</s>", "<unk>", "<mask>"
        pieces = [(cls, 0.0), (pad, 0.0), (sep, 0.0), (unknown, 0.0), *pieces[3:], (mask, 0.0)]
        pair = f"{cls} $A {sep} {sep} $B {sep}"
    tokenizer = _tokenizer(model, pieces, unknown, is_debertas and bool(options.get("do_lower_case")))
    tokenizer.add_special_tokens([pad, cls, sep, unknown, mask])
    framing = [(token, tokenizer.token_to_id(token)) for token in (cls, sep)]
    tokenizer.post_processor = processors.TemplateProcessing(f"{cls} $A {sep}", pair, framing)
    return json.loads(tokenizer.to_str())
