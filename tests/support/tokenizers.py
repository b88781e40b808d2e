"""Small tokenizers of each kind, whose pieces depend on the space before a word."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary

_TEXT = "Oslo is cold . the cat sat on the mat , ( Bergen ) is wet @ann"
_CHINESE = ["北京", "上海", "我", "住", "在", "。"]


def _framed(tokenizer):
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return Vocabulary.wrapping(tokenizer, {}, "sample")


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=list(SPECIAL_TOKENS), initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([f" {_TEXT}"], trainer)
    return _framed(tokenizer)


def unigram():
    pieces = [*SPECIAL_TOKENS, "▁", *_CHINESE, *(f"▁{word}" for word in _TEXT.split()), *sorted(set(_TEXT) - {" "})]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in dict.fromkeys(pieces)], 1))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return _framed(tokenizer)
