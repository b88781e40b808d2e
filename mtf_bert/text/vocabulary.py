"""A WordPiece vocabulary, with the casing that goes with it."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage.decoding import read_text

PAD, UNK, CLS, SEP, MASK = SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
CONTINUATION = "##"
MAX_CHARACTERS = 128 << 20
_RESERVED = re.compile(r"\[unused\d+\]")


@dataclass(frozen=True)
class Vocabulary:
    """A token's id is its place in `tokens`."""

    tokens: tuple[str, ...]
    lower_case: bool
    strip_accents: bool

    @classmethod
    def of(
        cls, tokens: Sequence[str], lower_case: bool | None = None, strip_accents: bool | None = None
    ) -> "Vocabulary":
        lower_case = not looks_cased(tokens) if lower_case is None else lower_case
        strip_accents = lower_case and not looks_accented(tokens) if strip_accents is None else strip_accents
        return cls(tuple(tokens), lower_case, strip_accents)

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    @property
    def pad_id(self) -> int:
        return self.ids.get(PAD, 0)  # padding is masked, so any id will do

    @property
    def special_ids(self) -> list[int]:
        return [self.ids[token] for token in SPECIAL_TOKENS if token in self.ids]

    @property
    def ordinary_ids(self) -> list[int]:
        """Those of tokens that text can give."""
        return [
            n for n, token in enumerate(self.tokens) if token not in SPECIAL_TOKENS and not _RESERVED.fullmatch(token)
        ]

    @property
    def casing(self) -> dict[str, bool]:
        return {"lower_case": self.lower_case, "strip_accents": self.strip_accents}

    def to_text(self) -> str:
        return "".join(f"{token}\n" for token in self.tokens)

    def digest(self) -> str:
        return hashlib.sha256(self.to_text().encode()).hexdigest()


def looks_cased(tokens: Sequence[str]) -> bool:
    capitalised = sum(token != token.lower() and token[0] not in "[<" for token in tokens if token)
    return capitalised > len(tokens) / 100


def looks_accented(tokens: Sequence[str]) -> bool:
    """Text whose accents were stripped yields no token with one."""
    decomposed = (unicodedata.normalize("NFD", token) for token in tokens if not token.isascii())
    return sum("Mn" in map(unicodedata.category, token) for token in decomposed) > len(tokens) / 100


def read_tokens(path: str, required: Sequence[str] = (UNK, CLS, SEP, MASK)) -> list[str]:
    # Not splitlines() or strip(): released vocabularies hold tokens such as U+2028.
    tokens = [line.strip(" \t") for line in read_text(path, MAX_CHARACTERS).rstrip("\n \t").split("\n")]
    missing = [token for token in required if token not in tokens]
    if missing:
        raise UserError(
            f"{path} lacks {', '.join(missing)}. A WordPiece vocabulary has one token a line, with these among them; "
            "`mtf-bert vocab` makes one."
        )
    if '""""' in tokens and '"' not in tokens:
        raise UserError(f"{path} has its tokens quoted, as a spreadsheet saves them. Use the original file.")
    for number, token in enumerate(tokens, 1):
        if not token or " " in token or "\t" in token:
            raise UserError(
                f"{path}, line {number}, holds {quote(token)}, which is not one token. "
                "A token's id is its line number, so remove the line only if the model was not trained with it."
            )
    return tokens


def read_vocabulary(path: str, lower_case: bool | None, strip_accents: bool | None) -> Vocabulary:
    vocabulary = Vocabulary.of(read_tokens(path), lower_case, strip_accents)
    if vocabulary.lower_case == looks_cased(vocabulary.tokens):
        looks = "cased" if vocabulary.lower_case else "lower-cased"
        warn(f"{path} looks {looks}, but do_lower_case is {vocabulary.lower_case}.")
    return vocabulary
