"""The jobs that prepare text: a vocabulary, and records."""

import os
from typing import Any

from mtf_bert.config.declare import make_settings
from mtf_bert.config.text import BuildSettings, VocabSettings
from mtf_bert.data.builder import build_records
from mtf_bert.data.manifest import RecordFolder
from mtf_bert.messages import UserError, say, warn
from mtf_bert.storage import files
from mtf_bert.text.corpus import Corpus
from mtf_bert.tokenization.train_vocabulary import train_vocabulary
from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.tokenization.vocabulary_files import TOKEN_LIST, TOKENIZER, read_vocabulary


def _require(settings: Any, *names: str) -> None:
    if missing := [f"--{name}" for name in names if not getattr(settings, name)]:
        raise UserError(f"give {' and '.join(missing)}. See --help.")


def make_vocabulary(**given: Any) -> Vocabulary:
    settings = make_settings(VocabSettings, given)
    _require(settings, "corpus")
    name = TOKEN_LIST if settings.vocab_type == "wordpiece" else TOKENIZER
    path = files.absolute(settings.output or name)
    if files.is_folder(path):
        raise UserError(f"--output {path} is a folder. Name a file, such as {files.join(path, name)}.")
    corpus = Corpus(settings, without=[path])
    files.make_folder(os.path.dirname(path))
    vocabulary = train_vocabulary(corpus, settings.vocab_size, settings)
    text = vocabulary.own or vocabulary.to_text()
    if files.exists(path) and files.size(path) and files.read(path) != text.encode():
        # Models trained with the old one are useless without it.
        raise UserError(f"{path} already holds something else. Remove it, or choose another --output.")
    files.write(path, text)
    if len(vocabulary) < settings.vocab_size:
        warn(f"the corpus yields only {len(vocabulary):,} tokens, of the {settings.vocab_size:,} asked for.")
    say(f"Wrote {len(vocabulary):,} {'lower-cased' if vocabulary.lower_case else 'cased'} tokens to {path}")
    return vocabulary


def build_dataset(**given: Any) -> RecordFolder:
    settings = make_settings(BuildSettings, given)
    _require(settings, "corpus", "vocab_file", "output_dir")
    assert settings.vocab_file and settings.output_dir
    vocabulary = read_vocabulary(settings.vocab_file, settings.do_lower_case, settings.strip_accents)
    corpus = Corpus(settings, without=[settings.vocab_file])
    there = RecordFolder.find(settings.output_dir)
    earlier = None
    if there and there.manifest.get("held_out_fraction") == settings.held_out_fraction and not there.first_damaged():
        earlier = there.texts()  # a run may have trained on these records, so each text keeps its side
    return build_records(corpus, vocabulary, settings.max_seq_length, settings.output_dir, settings, earlier=earlier)
