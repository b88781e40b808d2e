"""Tagged sentences in CoNLL files."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from mtf_bert.config.heads import Head
from mtf_bert.messages import UserError, note, quote, suggest, warn
from mtf_bert.tasks.tagging.tags import scheme_of
from mtf_bert.text.cells import mostly
from mtf_bert.text.delimited import QUOTED_FIELD
from mtf_bert.text.labelled import warn_of_stray_labels
from mtf_bert.text.tables import is_json_table

_PREFIXED = re.compile(r"([BIESLU])[-_](.+)")
_JOINED = re.compile(r"([BIESLUM]-.+?|O)\s*[,;|+/ ]\s*([BIESLUM]-.+|O)")


@dataclass(frozen=True)
class Sentence:
    words: tuple[str, ...]
    tags: tuple[str, ...] = ()
    path: str = ""
    line: int = 0
    lines: tuple[int, ...] = ()
    """Each word's line, unless they follow each other from `line`."""
    unit: str = "line"

    def placed_tags(self) -> Iterator[tuple[str, str]]:
        for tag, line in zip(self.tags, self.lines or itertools.count(self.line), strict=False):
            yield tag, f"{self.path}, {self.unit} {line},"


def looks_tagged(text: str) -> bool:
    lines = [line for line in text.split("\n") if line.strip()]
    return sum(bool(re.search(r"\S[ \t]+([OBI]|[BIESLUM]-\S+)\s*$", line[-200:])) for line in lines) > 0.8 * len(lines)


def looks_like_tagged_csv(text: str) -> bool:
    lines = [line[-200:] for line in text.split("\n") if line.strip(' ,;|"')]
    tags = [found[1] for line in lines if (found := re.search(r'[,;|] ?"?(O|[BIESLUM]-[^\s,;|"]+)"?[,;|]*$', line))]
    return len(tags) > 0.7 * len(lines) and "O" in tags and len(set(tags)) > 1


def could_be_conll(text: str) -> bool:
    """Says whether it has CoNLL's shape, whatever its tags are: columns of words, or sentences apart by blank lines."""
    widths = {len(_fields(line)) for line in text.split("\n")[:-1] if line.strip()}
    has_breaks = any(not line.strip() for line in text.strip().split("\n"))
    return ("\t" in text or max(widths, default=0) in (1, 2) or has_breaks) and not is_json_table(text)


def _fields(line: str) -> list[str]:
    bare = line.strip(" \t") if line.strip() else ""
    return [field.strip(" ") for field in bare.split("\t")] if "\t" in line else re.split(" +", bare)


def unquoted(lines: list[list[str]]) -> list[list[str]]:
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


def _title_lines(lines: Sequence[list[str]]) -> int:
    """Counts the lines of a title: a few before the first blank one, with no tag, where every later word has one."""

    def has_tag(fields: list[str]) -> bool:
        return len(fields) > 1 and (fields[-1] == "O" or bool(_PREFIXED.fullmatch(fields[-1])))

    count = next((number for number, fields in enumerate(lines[:5]) if fields == [""]), 0)
    if not count or any(has_tag(fields) or fields[0].startswith(("#", "-DOCSTART-")) for fields in lines[:count]):
        return 0
    rest = [fields for fields in lines[count:] if fields[0]]
    return count if rest and all(map(has_tag, rest)) else 0


def parse_conll(text: str, path: str, has_tags: bool, column: int | None = None) -> list[Sentence]:
    """Parses lines that have a word first, and its tag last or in `column`, counted from 1.

    A blank line ends a sentence.
    """
    lines = unquoted(list(map(_fields, text.split("\n"))))
    if count := _title_lines(lines):
        note(f"{path} is read from line {count + 1}. What stands above has no tags, and is taken for a title.")
        lines[:count] = [[""]] * count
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
                f"{path}, line {number}, has {len(fields)} fields, not {width if len(fields) != width else 2}. "
                "A CoNLL file has a word and its tag on each line, apart by a tab or a space."
            )
        else:
            rows.append(fields)
    if not sentences:
        raise UserError(f"{path} has no sentences.")
    if width > 2 and all(each.words[0] in ("0", "1", "1-2", "1-3") for each in sentences):
        raise UserError(
            f"{path} numbers its words, but lacks the ten columns of CoNLL-U. Keep only two: the word, then its tag."
        )
    repeats = [word == after for each in sentences for word, after in itertools.pairwise(each.words)]
    if width > 2 and repeats[2:] and mostly(repeats):
        raise UserError(
            f"{path} repeats the value in its first column, such as {quote(sentences[0].words[0])}, so those are no "
            "words. Put the words first, or add a header that names them word and their tags tag."
        )
    if has_tags and width > 2:
        unused = ", ".join(str(number) for number in range(2, width + 1) if number != (column or width))
        note(f"{path} has {width} columns. The words are in 1 and the tags in {column or width}; not used: {unused}.")
    return sentences


def _are_numbers(tags: Collection[str]) -> bool:
    return bool(tags) and all(re.fullmatch(r"\d{1,9}", tag, re.ASCII) for tag in tags)


def with_named_tags(sentences: Sequence[Sentence], names: Sequence[str]) -> Sequence[Sentence]:
    """Returns the sentences with each tag's name for its number, if the tags are numbers and the names are not."""
    tags = {tag for sentence in sentences for tag in sentence.tags}
    if not (names and _are_numbers(tags) and tags.isdisjoint(names)):
        return sentences
    if beyond := {tag for tag in tags if int(tag) >= len(names)}:
        tag, place = next(use for each in sentences for use in each.placed_tags() if use[0] in beyond)
        raise UserError(f"{place} has the tag {tag}, and only {len(names)} are named, from 0. Name all with --labels.")
    return [replace(each, tags=tuple(names[int(tag)] for tag in each.tags)) for each in sentences]


def find_tags(sentences: Sequence[Sentence]) -> Head:
    tags = {tag for sentence in sentences for tag in sentence.tags}
    uses = (use for each in sentences for use in each.placed_tags())
    if len(tags) == 1:
        raise UserError(
            f"every word of {sentences[0].path} has the tag {quote(min(tags))}, so there is nothing to learn. "
            "If the tags are in another column, give its number or its name, as in --label_column 2."
        )
    if joined := set(filter(_JOINED.fullmatch, tags)):
        tag, place = next(use for use in uses if use[0] in joined)
        raise UserError(f"{place} has {quote(tag)}, which joins several tags. A word takes one: keep one of them.")
    scheme = scheme_of(tags)
    bare = {name for name, tag in scheme.items() if not tag.mark}
    if _are_numbers(tags):
        warn(
            f"{sentences[0].path} numbers its tags, so each counts as a type of entity, even the one for other words. "
            "For true scores, name them in order, as in --labels O,B-PER,I-PER."
        )
        return Head("tagging", tuple(sorted(tags, key=int)))
    if bare and (2 * len(bare) < len(scheme) or any(tag.mark == "B" for tag in scheme.values())):
        tag, place = next(use for use in uses if use[0] in bare)
        warn(f"{place} has the tag {quote(tag)}, which lacks the others' B- or I-. It counts as a type of entity.")
    else:
        warn_of_stray_labels(uses)
    return Head("tagging", tuple(sorted(tags, key=lambda tag: (tag != "O", tag[2:], tag))))


def check_tags(sentences: Sequence[Sentence], head: Head) -> None:
    known = set(head.labels)
    for sentence in sentences:
        if not known.issuperset(sentence.tags):
            tag, place = next(use for use in sentence.placed_tags() if use[0] not in known)
            raise UserError(
                f"{place} has the tag {quote(tag)}, which training never saw."
                f"{suggest(tag, known)} Known tags: {', '.join(head.labels[:20])}."
            )
