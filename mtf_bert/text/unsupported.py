"""Names the common text formats that no reader takes, so that none is misread or gets a puzzling error."""

import contextlib
import re
from collections.abc import Iterator

from mtf_bert.messages import UserError

_SAMPLE_CHARACTERS = 1 << 17
_WORD_LINE = r"(?:\t[^\t\n]*+){5}\t(?:\d++|_)(?:\t[^\t\n]*+){3}(?:\n|\Z)"  # after its number
_CONLL_U = re.compile(rf"(?:\s*+#(?!\s*begin document).*+)*+\s*+1(?:-\d+)?{_WORD_LINE}(?:[\d.]++{_WORD_LINE}|\n|\Z)")
_WIKI_EXTRACTOR = re.compile(r"\s*+<doc id=.*>[ \t]*\n")


def refuse_lookalikes(text: str, path: str) -> None:
    """Refuses the formats that would pass for plain lines."""
    start = text[:_SAMPLE_CHARACTERS]
    if _WIKI_EXTRACTOR.match(start):
        raise UserError(
            f"{path} is WikiExtractor's <doc> output, which mtf-bert does not read. Run WikiExtractor with --json."
        )
    if _CONLL_U.match(start):
        raise UserError(
            f"{path} is CoNLL-U, which mtf-bert does not read. For tagging, keep only two columns: the word, then its "
            "tag. For plain text, keep what follows each '# text ='."
        )


def _json_format(start: str) -> str | None:
    def has(key: str, value: str = "") -> bool:
        return bool(re.search(rf'(?<!\\)"(?:{key})"\s*:\s*{value}', start))

    if not re.match(r'\s*(\[\s*)?\{\s*"', start):
        return None
    if has("tokens|words", r"\[") and has(r"\w*tags|ner|labels", r"\["):
        return (
            "JSON with lists of tokens and tags, such as ner_tags, which mtf-bert does not read. For tagging, write a "
            "CoNLL file: a word and its tag's name on each line, and a blank line after each sentence."
        )
    if has("question") and has("context") and not has("paragraphs|qas"):
        return (
            "SQuAD flattened to a row a question, which mtf-bert can't train on or score. Give SQuAD's own JSON: "
            "data > paragraphs > context and qas > id, question, answers."
        )
    return None


@contextlib.contextmanager
def naming_json_format(text: str, path: str) -> Iterator[None]:
    """Names the format if reading fails. Such a file may well have another field that is read rightly."""
    try:
        yield
    except UserError as error:
        if name := _json_format(text[:_SAMPLE_CHARACTERS]):
            fields = re.search(r"Name one with --.*", str(error))
            raise UserError(f"{path} is {name}" + (f"\nIs a field the text? {fields[0]}" if fields else "")) from None
        raise
