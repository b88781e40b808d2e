"""The settings of reading text, and of making a vocabulary or records from it."""

from dataclasses import dataclass

from mtf_bert.config.declare import setting
from mtf_bert.config.effects import NEW_VOCABULARY, OWN_RECORDS, TRAINING_TEXT, Change
from mtf_bert.config.limits import MAX_SEQ_LENGTH


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    do_lower_case: bool | None = setting(
        None,
        "Lower-case the text. Default: as the source does, or as the vocabulary looks.",
        aliases=("lower_case",),
        change=Change.SAME_MODEL,
    )
    strip_accents: bool | None = setting(
        None, "Remove accents. Default: when lower-casing, unless the vocabulary has them.", change=Change.SAME_MODEL
    )
    encoding: str | None = setting(
        None, "Encoding of text files that are not Unicode, such as cp1252.", change=Change.SAME_EXAMPLES
    )


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(TextSettings):
    corpus: tuple[str, ...] = setting(
        (),
        "Text, JSON Lines or Parquet: files, folders or patterns.",
        aliases=("corpus_dir",),
        is_path=True,
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(TRAINING_TEXT,),
    )
    text_field: str = setting(
        "text",
        "The column that holds the text, in a corpus that is a table.",
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(OWN_RECORDS,),
    )
    blanks_separate_docs: bool | None = setting(
        None,
        "A blank line ends a document. Default: yes, except in hard-wrapped prose, where a file is a document.",
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(OWN_RECORDS,),
    )
    drop_duplicates: bool = setting(
        False,
        "Keep only the first of documents with the same words.",
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(OWN_RECORDS,),
    )
    min_document_chars: int = setting(
        0, "Drop shorter documents.", at_least=0, at_most=100_000, change=Change.NEXT_STEP_OR_EVAL, needs=(OWN_RECORDS,)
    )


@dataclass(frozen=True, kw_only=True)
class VocabularyKindSettings(TextSettings):
    vocab_type: str = setting(
        "wordpiece",
        "The kind of vocabulary to learn. bpe works on bytes. It and unigram keep case and accents unless told not to.",
        choices=("wordpiece", "bpe", "unigram"),
        change=Change.FIXED,
        needs=(NEW_VOCABULARY,),
    )


@dataclass(frozen=True, kw_only=True)
class VocabSettings(VocabularyKindSettings, CorpusSettings):
    vocab_size: int = setting(30522, "Number of tokens. A small corpus may yield fewer.", at_least=16, at_most=1 << 24)
    output: str | None = setting(
        None, "The file to write. Default: vocab.txt, or tokenizer.json for bpe and unigram.", is_path=True
    )


@dataclass(frozen=True, kw_only=True)
class PackSettings:
    pack: bool = setting(
        True,
        "Let short examples share a row, so that little work goes into padding.",
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(OWN_RECORDS,),
    )


@dataclass(frozen=True, kw_only=True)
class RecordSettings(PackSettings, CorpusSettings):
    held_out_fraction: float | None = setting(
        None,
        "Share of the text kept for evaluation, chosen by content. With --mode eval: the share of another --corpus "
        "to score. Default: none in build_pretraining_dataset; 0.05, up to 10 MB, in run_pretraining.",
        at_least=0,
        at_most=0.5,
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(OWN_RECORDS,),
        neutral=0.0,
    )
    num_processes: int | None = setting(
        None,
        "Processes that tokenize. Default: one a core.",
        at_least=1,
        at_most=1024,
        change=Change.LAUNCH,
        needs=(OWN_RECORDS,),
    )
    num_out_files: int | None = setting(
        None,
        "Record files for training. Default: one for each 256 MB of text.",
        at_least=1,
        at_most=99_999,
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(OWN_RECORDS,),
    )


@dataclass(frozen=True, kw_only=True)
class BuildSettings(RecordSettings):
    vocab_file: str | None = setting(
        None, "A WordPiece vocabulary, one token a line, or a tokenizer.json.", is_path=True
    )
    output_dir: str | None = setting(None, "Folder for the records.", is_path=True)
    max_seq_length: int = setting(
        128, "Tokens in an example, with its special tokens.", at_least=5, at_most=MAX_SEQ_LENGTH
    )
