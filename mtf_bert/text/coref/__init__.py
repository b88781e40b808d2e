"""Coreference on the host: documents, CoNLL-2012 files, plain text, predictions and scores."""
