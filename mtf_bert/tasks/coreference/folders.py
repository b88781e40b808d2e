"""CoNLL-2012 documents from a file, or from a folder of files."""

import re

from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.tasks.coreference.document import Document
from mtf_bert.tasks.coreference.reader import read_coref


def conll_files(folder: str) -> list[str]:
    """Lists the files under a folder whose names end in `conll`, as those of OntoNotes and LitBank do."""
    paths = [files.join(folder, name) for name in sorted(files.names_in(folder)) if not name.startswith(".")]
    found = []
    for path in paths:
        if files.is_folder(path):
            found += conll_files(path)
        elif re.search(r"conll(\.(gz|bz2|xz|zst))?$", path, re.IGNORECASE):
            found.append(path)
    return found


def read_documents(path: str, encoding: str | None = None, *, has_encoding_flag: bool = True) -> list[Document]:
    """Reads the documents of a CoNLL-2012 file, or of a folder of such files."""
    paths = conll_files(path) if files.is_folder(path) else [path]
    if not paths:
        raise UserError(f"{path} holds no file whose name ends in conll. Name a CoNLL-2012 file, or a folder of them.")
    documents: list[Document] = []
    seen: dict[tuple[str, int], str] = {}
    for each in paths:
        for document in read_coref(each, encoding, has_encoding_flag=has_encoding_flag):
            if (first := seen.setdefault((document.name, document.part), each)) != each:
                raise UserError(f"{first} and {each} both hold the document {document.title}. Remove one.")
            documents.append(document)
    return documents
