"""Writes CoNLL-2012 files."""

import itertools
import re
from collections.abc import Iterable, Iterator

from mtf_bert.messages import UserError, quote
from mtf_bert.tasks.coreference.brackets import cluster_cells
from mtf_bert.tasks.coreference.document import Document
from mtf_bert.tasks.coreference.reader import name_and_part


def coref_text(documents: Iterable[Document]) -> str:
    """Returns documents as CoNLL-2012, with clusters numbered from 0. It refuses what would read back differently."""
    lines, seen = [], set()
    for document in documents:
        key = (document.name, document.part)
        if key in seen or re.search("[\n\r]", document.name) or document.part < 0:
            raise UserError(f"cannot write {document.title}. Give each document a name of its own, on one line.")
        seen.add(key)
        has_header = document.header and name_and_part(document.header) == key
        lines.append(document.header if has_header else f"#begin document ({document.name}); part {document.part:03}")
        rows = zip(document.columns or _new_columns(document), cluster_cells(document), strict=True)
        texts = iter([columns + cell for columns, cell in rows])
        for sentence in filter(None, document.sentences):
            lines += [*itertools.islice(texts, len(sentence)), ""]
        lines.append("#end document")
    return "".join(f"{line}\n" for line in lines)


def _new_columns(document: Document) -> Iterator[str]:
    name = re.sub(r"[\s\ufeff]", "_", document.name) or "_"
    for sentence in document.sentences:
        for number, word in enumerate(sentence):
            if not word or word != word.strip(" ") or re.search("[\t\n\r]", word):
                raise UserError(f"cannot write the word {quote(word)} of {document.title}. Split words at white space.")
            yield "\t".join([name, str(document.part), str(number), word, *"------*", ""])
