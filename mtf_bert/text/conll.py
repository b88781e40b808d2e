"""Tagged sentences in CoNLL files, and entities in BIO, BIOES or IO tags."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mtf_bert.config.heads import Head
from mtf_bert.messages import UserError, quote, suggest, warn
from mtf_bert.text.labels import warn_of_stray_labels
from mtf_bert.text.tables import read_table_text

_PREFIXED = re.compile(r"([BIESLU])[-_](.+)")


@dataclass(frozen=True)
class Sentence:
    words: tuple[str, ...]
    tags: tuple[str, ...] = ()
    path: str = ""
    line: int = 0


def looks_tagged(text: str) -> bool:
    lines = [line for line in text.split("\n") if line.strip()]
    return sum(bool(re.search(r"\S[ \t]+(O|[BIESLU]-\S+)\s*$", line[-200:])) for line in lines) > 0.8 * len(lines)


def _fields(line: str) -> list[str]:
    bare = line.strip(" \t") if line.strip() else ""
    return [field.strip(" ") for field in bare.split("\t")] if "\t" in line else re.split(" +", bare)


def parse_conll(text: str, path: str, has_tags: bool) -> list[Sentence]:
    """A word a line: the word first, its tag last. A line with nothing but white space ends a sentence."""
    lines = list(map(_fields, text.split("\n")))
    widths = Counter(len(fields) for fields in lines if fields[0])
    if not widths:
        raise UserError(f"{path} has no sentences.")
    width = widths.most_common(1)[0][0]
    sentences = []
    rows: list[list[str]] = []
    for number, fields in enumerate([*lines, [""]], 1):
        is_comment = fields[0][:1] == "#" and not rows and (len(fields) != width or "=" in "".join(fields[1:]))
        if fields == [""] or fields[0] == "-DOCSTART-" or is_comment:
            if rows:
                tags = tuple(row[-1] for row in rows) if has_tags else ()
                sentences.append(Sentence(tuple(row[0] for row in rows), tags, path, number - len(rows)))
            rows = []
        elif len(fields) != width or (has_tags and width < 2):
            raise UserError(
                f"{path}, line {number}, has {len(fields)} fields, not {max(width, 2 if has_tags else 1)}. "
                "A CoNLL file has a word and its tag on each line, apart by a tab or a space."
            )
        else:
            rows.append(fields)
    if not sentences:
        raise UserError(f"{path} has no sentences.")
    if width > 2 and all(each.words[0] in ("0", "1", "1-2", "1-3") for each in sentences):
        raise UserError(f"{path} numbers its words, as CoNLL-U does. Keep only two columns: the word, then its tag.")
    return sentences


def read_conll(path: str, encoding: str | None, has_tags: bool) -> list[Sentence]:
    return parse_conll(read_table_text(path, encoding), path, has_tags)


def find_tags(sentences: Sequence[Sentence]) -> Head:
    tags = {tag for sentence in sentences for tag in sentence.tags}
    uses = ((tag, f"{each.path}, line {line},") for each in sentences for line, tag in enumerate(each.tags, each.line))
    bare = {tag for tag in tags if tag != "O" and not _PREFIXED.fullmatch(tag)}
    if 0 < len(bare) < len(tags - bare):
        tag, place = next(use for use in uses if use[0] in bare)
        warn(f"{place} has the tag {quote(tag)}, which lacks the others' B- or I-. It counts as a type of entity.")
    else:
        warn_of_stray_labels(uses)
    return Head("tagging", tuple(sorted(tags, key=lambda tag: (tag != "O", tag[2:], tag))))


def check_tags(sentences: Sequence[Sentence], head: Head) -> None:
    known = set(head.labels)
    for sentence in sentences:
        for line, tag in enumerate(sentence.tags, sentence.line):
            if tag not in known:
                raise UserError(
                    f"{sentence.path}, line {line}, has the tag {quote(tag)}, which training never saw."
                    f"{suggest(tag, known)} Known tags: {', '.join(head.labels[:20])}."
                )


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Type, first word and end. As in CoNLL's scorer, an `I-` that continues nothing starts an entity."""
    found: list[tuple[str, int, int]] = []
    open_type = None
    for place, tag in enumerate(tags):
        prefixed = _PREFIXED.fullmatch(tag)
        prefix, kind = prefixed.groups() if prefixed else ("I", tag)
        if tag != "O" and kind == open_type and prefix in "IEL":
            found[-1] = (kind, found[-1][1], place + 1)
        elif tag != "O":
            found.append((kind, place, place + 1))
        open_type = kind if tag != "O" and prefix in "BI" else None
    return found
