"""Coreference on the host: documents, CoNLL-2012 files, plain text, predictions and scores."""

from mtf_bert.text.coref.document import Document
from mtf_bert.text.coref.reader import read_coref

__all__ = ["Document", "read_coref"]
