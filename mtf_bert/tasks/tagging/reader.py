"""Tagged sentences in CoNLL files."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mtf_bert.config.heads import Head
from mtf_bert.messages import UserError, quote, suggest, warn
from mtf_bert.tasks.tagging.tags import scheme_of
from mtf_bert.text.labelled import warn_of_stray_labels
from mtf_bert.text.tables import QUOTED_FIELD, is_json_table, read_table_text
from mtf_bert.text.unsupported import naming_json_format

_PREFIXED = re.compile(r"([BIESLU])[-_](.+)")


@dataclass(frozen=True)
class Sentence:
    words: tuple[str, ...]
    tags: tuple[str, ...] = ()
    path: str = ""
    line: int = 0


def looks_tagged(text: str) -> bool:
    lines = [line for line in text.split("\n") if line.strip()]
    return sum(bool(re.search(r"\S[ \t]+([OBI]|[BIESLUM]-\S+)\s*$", line[-200:])) for line in lines) > 0.8 * len(lines)


def could_be_conll(text: str) -> bool:
    """Says whether it has CoNLL's shape, whatever its tags are: columns of words, or sentences apart by blank lines."""
    widths = {len(_fields(line)) for line in text.split("\n")[:-1] if line.strip()}
    has_breaks = any(not line.strip() for line in text.strip().split("\n"))
    return ("\t" in text or max(widths, default=0) in (1, 2) or has_breaks) and not is_json_table(text)


def _fields(line: str) -> list[str]:
    bare = line.strip(" \t") if line.strip() else ""
    return [field.strip(" ") for field in bare.split("\t")] if "\t" in line else re.split(" +", bare)


def _unquoted(lines: list[list[str]]) -> list[list[str]]:
    """Removes a spreadsheet's quoting. Quotes are words unless all stand where needed, or around every tag."""
    quoted = {field for fields in lines for field in fields if '"' in field}
    if not quoted or not all(QUOTED_FIELD.fullmatch(field) and field[2:] for field in quoted):
        return lines
    are_needed = all(re.search('[",;]', field[1:-1]) for field in quoted)
    tags = {fields[-1] for fields in lines if fields[1:]}
    if not (are_needed or (tags and tags <= quoted)):
        return lines
    return [[field[1:-1].replace('""', '"') if field in quoted else field for field in fields] for fields in lines]


def _is_comment(fields: list[str], width: int, tags: set[str]) -> bool:
    """Says whether a sentence's first line is a comment. Its first word may instead be a hashtag."""
    has_a_tag = fields[-1] in tags or fields[-1] in ("O", "#") or _PREFIXED.fullmatch(fields[-1])
    return fields[0][:1] == "#" and (
        len(fields) != width or "=" in "".join(fields[1:]) or (fields[0] == "#" and not has_a_tag)
    )


def parse_conll(text: str, path: str, has_tags: bool, column: int | None = None) -> list[Sentence]:
    """Parses lines that have a word first, and its tag last or in `column`, counted from 1.

    A blank line ends a sentence.
    """
    if is_json_table(text):
        with naming_json_format(text, path):
            raise UserError(f"{path} is JSON, and tagging reads CoNLL files. Write a word and its tag on each line.")
    lines = _unquoted(list(map(_fields, text.split("\n"))))
    widths = Counter(len(fields) for fields in lines if fields[0])
    if not widths:
        raise UserError(f"{path} has no sentences.")
    width = widths.most_common(1)[0][0]
    if has_tags and column and not 2 <= column <= width:
        raise UserError(f"--label_column is {column}, but {path} has words in column 1, and {width} columns in all.")
    known_tags = {
        fields[-1]
        for above, fields in itertools.pairwise([[""], *lines])
        if fields[0] != "#" or above[0] not in ("", "#")
    }
    sentences = []
    rows: list[list[str]] = []
    for number, fields in enumerate([*lines, [""]], 1):
        if fields == [""] or fields[0] == "-DOCSTART-" or (not rows and _is_comment(fields, width, known_tags)):
            if rows:
                tags = tuple(row[(column or 0) - 1] for row in rows) if has_tags else ()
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


def read_conll(path: str, encoding: str | None, has_tags: bool, column: int | None = None) -> list[Sentence]:
    return parse_conll(read_table_text(path, encoding), path, has_tags, column)


def find_tags(sentences: Sequence[Sentence]) -> Head:
    tags = {tag for sentence in sentences for tag in sentence.tags}
    uses = ((tag, f"{each.path}, line {line},") for each in sentences for line, tag in enumerate(each.tags, each.line))
    if len(tags) == 1:
        raise UserError(
            f"every word of {sentences[0].path} has the tag {quote(min(tags))}, so there is nothing to learn. "
            "If the tags are in another column than the last, give its number, as in --label_column 2."
        )
    scheme = scheme_of(tags)
    bare = {name for name, tag in scheme.items() if not tag.mark}
    if bare and (2 * len(bare) < len(scheme) or any(tag.mark == "B" for tag in scheme.values())):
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
