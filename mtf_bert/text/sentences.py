"""Where sentences start. A rough cut is enough: it only decides where an example's second segment may begin."""

import re

_CLOSERS = "\"'”’»)\\]」』_"
_END = re.compile(
    r"[.!?।؟。！？\n](?:"  # first, so that the search skips quickly to the next one
    r"(?<=[.!?।؟])(?<!\b(?:Mr|Ms|Dr|St|Jr|vs).)(?<!\bMrs.)(?<!\b[A-Za-z].)"  # not a title or an initial
    rf"[{_CLOSERS}]*[ \n]"
    rf"|(?<=[。！？])[{_CLOSERS}]*"
    r"|(?<=\n)\n)"
)
ENDS_A_SENTENCE = re.compile(rf"[.!?।؟。！？][{_CLOSERS}]*$")


def split_sentences(text: str, lines_are_sentences: bool) -> list[str]:
    """Splits `text` into consecutive sentences, cutting only where the tokenizer also cuts."""
    sentences = []
    for part in text.split("\n") if lines_are_sentences else [text]:
        start = 0
        for end in _END.finditer(part):
            sentences.append(part[start : end.end()])
            start = end.end()
        sentences.append(part[start:])
    return sentences
