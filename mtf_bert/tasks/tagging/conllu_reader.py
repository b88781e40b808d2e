"""Tagged sentences in CoNLL-U files, the format of Universal Dependencies."""

from collections.abc import Iterator

from mtf_bert.messages import UserError, quote
from mtf_bert.tasks.tagging.reader import Sentence, unquoted

_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
USUAL_COLUMN = "upos"


def _column(asked: str) -> str:
    names = {**{name: name for name in _COLUMNS[2:]}, **{str(n): name for n, name in enumerate(_COLUMNS[2:], 3)}}
    if asked.lower() not in names:
        raise UserError(f"--label_column {quote(asked)} is not a column of CoNLL-U. Give upos, xpos, feats or deprel.")
    return names[asked.lower()]


def _words(text: str, path: str) -> Iterator[tuple[int, dict[str, str] | None]]:
    """Yields each word with its line, and None between sentences. Contractions count as their parts."""
    from conllu.exceptions import ParseException
    from conllu.parser import DEFAULT_FIELD_PARSERS, parse_line

    parsers = DEFAULT_FIELD_PARSERS | {name: lambda line, place: line[place] for name in _COLUMNS[1:]}  # as written
    lines = ["\t".join(fields) for fields in unquoted([line.split("\t") for line in text.split("\n")])]
    expected = 1
    for number, line in enumerate([*map(str.strip, lines), ""], 1):
        if not line:
            expected = 1
            yield number, None
        elif not line.startswith("#"):
            try:
                word = parse_line(line, (*_COLUMNS, "beyond"), parsers)
            except (ParseException, ValueError):
                word = None
            if not word or len(word) != len(_COLUMNS) or word["id"] is None:
                raise UserError(
                    f"{path}, line {number}, is not a line of CoNLL-U, which has a word's number and nine more fields, "
                    "apart by tabs. Correct it."
                )
            if isinstance(word["id"], int):
                if word["id"] != expected:
                    raise UserError(
                        f"{path}, line {number}, has word {word['id']} where word {expected} is due. Number each "
                        "sentence from 1, with a blank line after it."
                    )
                expected += 1
                yield number, word


def parse_conllu(text: str, path: str, column: str | None) -> list[Sentence]:
    """Parses the sentences, with the tags in `column`, a name or a number. With None, it reads no tags."""
    name, sentences = _column(column) if column else None, []
    held: dict[int, dict[str, str]] = {}
    for number, word in _words(text, path):
        if word:
            held[number] = word
        elif held:
            tags = tuple(each[name] for each in held.values()) if name else ()
            sentences.append(Sentence(tuple(x["form"] for x in held.values()), tags, path, min(held), tuple(held)))
            held = {}
    if not sentences:
        raise UserError(f"{path} has no sentences.")
    return sentences
