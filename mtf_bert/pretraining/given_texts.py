"""Keeps the texts that a program gives `pretrain` as a corpus in the run folder, since it is read more than once."""

import codecs
import hashlib
import json
import pickle
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mtf_bert import world
from mtf_bert.config.pretraining import PretrainSettings
from mtf_bert.messages import UserError
from mtf_bert.run_setup.claim import FolderClaim
from mtf_bert.run_setup.request import Request
from mtf_bert.storage import files
from mtf_bert.text.corpus_tables import RowTexts
from mtf_bert.text.memory import memory_rows

_NAME = re.compile(r"texts-[0-9a-f]{16}\.jsonl")


class SendableIterator:
    """An iterator that goes to a job's own processes, if it has any, by way of a temporary file."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return self._items

    def __reduce__(self) -> tuple[Any, ...]:
        self._file = tempfile.NamedTemporaryFile(prefix="mtf-bert-")  # noqa: SIM115 - it lasts as long as the job
        for item in self._items:
            pickle.dump(item, self._file)
        self._file.flush()
        return _unpickled, (self._file.name,)


def _unpickled(path: str) -> Iterator[Any]:
    with open(path, "rb") as file:
        while file.peek():
            yield pickle.load(file)


@world.on_first
def _write_down(run: Request[PretrainSettings], texts: Any, claim: FolderClaim) -> str:
    field, digest, has_text = run.settings.text_field, hashlib.sha256(), False
    rows = memory_rows(texts, "texts", field)
    claim.make_folder(run)
    with files.scratch_folder(run.folder.file("records/arriving")) as scratch:
        with files.writing(arriving := files.join(scratch, "texts.jsonl")) as file:
            file.write(codecs.BOM_UTF8)  # which overrules any --encoding
            for text in RowTexts(field).of(rows):
                has_text = has_text or bool(text.strip())
                line = (json.dumps({field: text}, ensure_ascii=False) + "\n").encode(errors="ignore")
                digest.update(line)
                file.write(line)
            if not has_text:
                raise UserError("texts holds no text. If it is a generator, it may have been used up: make it again.")
        if not files.exists(path := run.folder.file(f"records/texts-{digest.hexdigest()[:16]}.jsonl")):
            files.move(arriving, path)
    return path


def with_texts(run: Request[PretrainSettings], texts: Any, claim: FolderClaim) -> Request[PretrainSettings]:
    """Returns the run with the texts as its corpus. The same texts give the same file, so its records stay valid."""
    if others := sorted(run.chosen.keys() & {"corpus", "input_train_files"}):
        raise UserError(f"give texts or {others[0]}, not both.")
    path = _write_down(run, texts, claim)
    remembered = {name: value for name, value in run.remembered.items() if name != "input_train_files"}
    run = replace(run, chosen={**run.chosen, "corpus": (path,)}, remembered=remembered)
    return run.with_settings(corpus=(path,), input_train_files=())


def remove_earlier_texts(run: Request[PretrainSettings]) -> None:
    for name in filter(_NAME.fullmatch, files.names_in(run.folder.file("records"))):
        if (path := run.folder.file(f"records/{name}")) not in run.settings.corpus:
            files.remove(path)
