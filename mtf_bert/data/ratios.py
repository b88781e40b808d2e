"""Reads a file of `token ratio` lines, which weight each token's chance of being masked."""

import math
import re

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage.decoding import read_text
from mtf_bert.tokenization.vocabulary import CONTINUATION, Vocabulary
from mtf_bert.tokenization.vocabulary_files import MAX_CHARACTERS

_NUMBER = r'"?((?:\d{1,17}(?:[.,]\d*+)?|\.\d++)(?:[eE][-+]?\d{1,3})?)"?[ \t\xa0,;|]*+'
_SPACED = re.compile(rf"([^ \t]++)[ \t]++{_NUMBER}", re.ASCII)
_CELL = rf'"(?:[^" \t]|"")++"|(?:{CONTINUATION})?[,;|"]|[^\s\xa0,;|"]++'
_SEPARATED = re.compile(rf"({_CELL})(?:[ \t\xa0]*+[,;|]|[ \t\xa0])[ \t\xa0]*+{_NUMBER}", re.ASCII)
_HEADER = re.compile(r'\W*+[\w ]{1,30}[\s,;|"]++(ratio|weight)s?\W*+', re.IGNORECASE)
_LINES_TO_FIND_A_HEADER = 30
MAX_RATIO = 1e15


def _token(written: str, vocabulary: Vocabulary) -> str:
    """Finds a token in the vocabulary as it is written, or without a spreadsheet's quotes, or in lower case."""
    unquoted = written[1:-1].replace('""', '"') if re.fullmatch(r'".+"', written) else written
    spellings = [written, unquoted]
    if vocabulary.lower_case:
        spellings.append(unquoted.lower())
    return next((each for each in spellings if each in vocabulary.ids), written)


def _entry(line: str, vocabulary: Vocabulary) -> tuple[str, str] | None:
    """Splits a line into a token and a ratio. A token may end in a separator, as a comma that continues a word does."""
    spaced = _SPACED.fullmatch(line)
    found = spaced if spaced and spaced[1] in vocabulary.ids else _SEPARATED.fullmatch(line)
    return (_token(found[1], vocabulary), found[2]) if found else None


def _below_the_header(text: str, path: str, vocabulary: Vocabulary) -> list[tuple[int, str]]:
    lines = [(number, line.strip(" \t")) for number, line in enumerate(text.split("\n"), 1) if line.strip(",;| \t\xa0")]
    top = lines[:_LINES_TO_FIND_A_HEADER]
    start = next((place for place, (_, line) in enumerate(top, 1) if _HEADER.fullmatch(line)), 0)
    if skipped := [(number, line) for number, line in lines[:start] if _entry(line, vocabulary)]:
        warn(f"{path}, line {skipped[0][0]}, is above the header, so {quote(skipped[0][1])} is taken for a title.")
    return lines[start:]


def read_ratios(path: str, vocabulary: Vocabulary, encoding: str | None) -> list[float]:
    """Returns a ratio for each token id. A header such as `token,ratio` is skipped, with any title above it."""
    found: dict[str, float] = {}
    with_commas = []
    lines = _below_the_header(read_text(path, MAX_CHARACTERS, encoding, has_encoding_flag=True), path, vocabulary)
    for number, line in lines:
        place = f"{path}, line {number},"
        token, written = _entry(line, vocabulary) or ("", "inf")
        if (ratio := float(written.replace(",", "."))) > MAX_RATIO:
            header = "" if found else " A header is written: token ratio"
            raise UserError(f"{place} is {quote(line)}. Write a token, a space, and a ratio from 0 to 1e15.{header}")
        is_summary = token.lower() in ("total", "sum") and len(found) > 2 and number == lines[-1][0]
        if is_summary and math.isclose(ratio, sum(found.values())):
            raise UserError(f"{place} is {quote(line)}, like a row of totals. Remove it.")
        if found.setdefault(token, ratio) != ratio:
            raise UserError(f"{place} gives {quote(token)} a second ratio. Keep one.")
        if "," in written:
            with_commas.append(written)
    if with_commas and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", each) for each in with_commas):
        raise UserError(
            f"{path}: {with_commas[0]} may have a decimal comma or a thousands comma. Write it without one."
        )
    unknown = [token for token in found if token not in vocabulary.ids]
    if len(unknown) == len(found):
        raise UserError(f"{path} gives a ratio for no token of the vocabulary. Write lines like: the 0.5")
    if unknown:
        warn(f"{path}: {len(unknown):,} of {len(found):,} tokens, such as {quote(unknown[0])}, are unknown.")
    return [found.get(token, 1.0) for token in vocabulary.tokens]


def ratios_text(ratios: list[float], vocabulary: Vocabulary) -> str:
    return "".join(f"{token} {ratio!r}\n" for token, ratio in zip(vocabulary.tokens, ratios, strict=True))
