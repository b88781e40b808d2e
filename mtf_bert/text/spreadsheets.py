"""Escapes users' words, so that a spreadsheet that opens our files treats them as text."""

import re

# What it would compute or call. @names, -LRB-, -5 and =) stay as they are, since scorers compare the words.
_FORMULA = re.compile(
    r"""["\s]*+(=.*\w|[-+=@].*(\w\s*+\(|\|[^|]*!)|[-+][\s($]*+([A-Za-z]{1,3}\$?\d|[\d.]++\s*+[-+*/^&]\s*+[\w($]))"""
)


def as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell
