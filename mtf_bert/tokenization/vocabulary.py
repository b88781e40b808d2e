"""A model's tokens and the rules that turn text into them: BERT's WordPiece, or a source's own tokenizer."""

import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from mtf_bert.messages import UserError

PAD, UNK, CLS, SEP, MASK = SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
CONTINUATION = "##"
_RESERVED = re.compile(r"\[unused\d+\]")
_LISTABLE = re.compile(r"[^ \t\r\n]+")
# A space, ASCII punctuation, or the first byte of a dash, a quote, a Chinese character or an emoji.
_BYTE_LEVEL_WORD_START = re.compile(r"[ĠĊĉ -/:-@\[-`{-~â-éð]")
_WORD_START = re.compile(r"[\W_\u3040-\u9fff]")  # SentencePiece writes a space as a symbol


class Roles(NamedTuple):
    """The tokens that stand for a hidden token, an unknown word and padding. A tokenizer may lack any."""

    mask: str | None = MASK
    unk: str | None = UNK
    pad: str | None = PAD


class Template(NamedTuple):
    """The special tokens of a row. A text is `before A after`, and a pair is `before A between B after`."""

    before: tuple[int, ...]
    between: tuple[int, ...]
    after: tuple[int, ...]
    second_type: int = 1
    """Token type of the second text, and of what follows it."""
    second_before: int = 0
    """How many of the tokens between have that type too."""

    @property
    def ids(self) -> set[int]:
        return {*self.before, *self.between, *self.after}

    @property
    def is_berts(self) -> bool:
        """Says whether a text is `cls A sep`, with only `sep` between two."""
        return len(self.before) == len(self.after) == 1 and set(self.between) == set(self.after)


class Options(NamedTuple):
    """What a source asks of its tokenizer beyond what a tokenizer.json holds, under the names in `transformers`."""

    truncation_side: str = "right"
    truncation: str = "longest_first"
    """Which text of a pair is cut: longest_first, only_first or only_second."""
    split_special_tokens: bool = False
    token_types: bool = True
    """Whether the model is told which tokens are the second text's."""
    padding_side: str = "right"
    """Only carried along, since no result here depends on padding."""


@dataclass(frozen=True)
class Vocabulary:
    """A token's id is its place in `tokens`."""

    tokens: tuple[str, ...]
    lower_case: bool
    strip_accents: bool
    own: str | None = field(default=None, repr=False)
    """The text of a tokenizer.json, where BERT's standard tokenizer over `tokens` would give other ids."""
    roles: Roles = field(default_factory=Roles)
    options: Options = field(default_factory=Options, compare=False)

    @classmethod
    def of(
        cls, tokens: Sequence[str], lower_case: bool | None = None, strip_accents: bool | None = None
    ) -> "Vocabulary":
        """Returns BERT's standard tokenizer. Casing that is not given is guessed from the tokens."""
        lower_case = not looks_cased(tokens) if lower_case is None else lower_case
        strip_accents = lower_case and not looks_accented(tokens) if strip_accents is None else strip_accents
        return cls(tuple(tokens), lower_case, strip_accents)

    @classmethod
    def wrapping(cls, tokenizer: Tokenizer, roles: Mapping[str, str | None], name: str) -> "Vocabulary":
        """Returns any tokenizer as a vocabulary. A role that is not given goes to the token with the usual name."""
        tokenizer.no_padding()
        tokenizer.no_truncation()
        ids = tokenizer.get_vocab()
        spellings = {role: (roles.get(role), usual, f"<{role}>") for role, usual in Roles()._asdict().items()}
        found = Roles(**{role: next(filter(ids.__contains__, names), None) for role, names in spellings.items()})
        sample = tokenizer.normalizer.normalize_str("Aé") if tokenizer.normalizer else "Aé"
        casing = "A" not in sample, sample.isascii()
        by_id = {number: token for token, number in ids.items()}
        tokens = [by_id.get(number, "") for number in range(max(by_id) + 1)]
        if {UNK, CLS, SEP, MASK} <= ids.keys() and found[:2] == (MASK, UNK) and found.pad in (PAD, None):
            standard = cls.of(listable(tokens), *casing)
            if _rules(standard.tokenizer(), name) == _rules(tokenizer, name):
                return standard
        _template(tokenizer, name)
        filled = (token or placeholder for token, placeholder in zip(tokens, listable(tokens), strict=True))
        return cls(tuple(filled), *casing, tokenizer.to_str(), found)

    def __len__(self) -> int:
        return len(self.tokens)

    def tokenizer(self) -> Tokenizer:
        """Returns a new tokenizer as `transformers` sets it up."""
        tokenizer = Tokenizer.from_str(self.own) if self.own else self._standard_tokenizer()
        tokenizer.encode_special_tokens = self.options.split_special_tokens
        return tokenizer

    def _standard_tokenizer(self) -> Tokenizer:
        tokenizer = bert_tokenizer(models.WordPiece(self.ids, unk_token=UNK), **self.casing)
        tokenizer.add_special_tokens([token for token in SPECIAL_TOKENS if token in self.ids])
        tokenizer.post_processor = processors.BertProcessing((SEP, self.ids[SEP]), (CLS, self.ids[CLS]))
        tokenizer.decoder = decoders.WordPiece()
        return tokenizer

    @cached_property
    def _backend(self) -> Tokenizer:
        return self.tokenizer()

    @property
    def has_fixed_casing(self) -> bool:
        """Says whether the tokenizer's own rules leave no choice of casing."""
        return bool(self.own) and not isinstance(self._backend.normalizer, normalizers.BertNormalizer)

    def with_casing(self, lower_case: bool | None, strip_accents: bool | None) -> "Vocabulary":
        """Returns it with the casing that the user asks for. Accents follow the case unless they are given."""
        if lower_case is None:
            lower_case, strip_accents = self.lower_case, self.strip_accents if strip_accents is None else strip_accents
        elif self.own and lower_case == self.lower_case and strip_accents is None:
            return self
        asked = replace(Vocabulary.of(self.tokens, lower_case, strip_accents), options=self.options)
        if not self.own or asked.casing == self.casing:
            return self if self.own else asked
        if self.has_fixed_casing:
            raise UserError("this tokenizer.json fixes its casing. Leave out --do_lower_case and --strip_accents.")
        tokenizer = self.tokenizer()
        tokenizer.normalizer.lowercase, tokenizer.normalizer.strip_accents = asked.casing.values()
        return self.with_rules(tokenizer)

    def lower_casing(self) -> "Vocabulary":
        """Returns it with each text lower-cased before its own rules apply."""
        if self.lower_case:
            return self
        tokenizer = self.tokenizer()
        steps = [normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        return self.with_rules(tokenizer)

    def lower_cased(self, text: str) -> str:
        """Returns a text as `lower_casing` would read it: special tokens are found first, and keep their case."""
        parts = self._special_token.split(text)
        parts[::2] = map(str.lower, parts[::2])
        return "".join(parts)

    @cached_property
    def _special_token(self) -> re.Pattern[str]:
        added = [each.content for each in self._backend.get_added_tokens_decoder().values() if not each.normalized]
        return re.compile(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True))) or '(?!)'})")

    def with_rules(self, tokenizer: Tokenizer) -> "Vocabulary":
        """Returns the vocabulary of a changed copy of its tokenizer."""
        return replace(Vocabulary.wrapping(tokenizer, self.roles._asdict(), "the tokenizer"), options=self.options)

    def is_listed_by(self, other: "Vocabulary") -> bool:
        """Says whether `other` is this vocabulary, or the plain list that a vocab.txt beside its tokenizer holds."""
        if not self.own or other.own:
            return self == other
        has_all = len(other) >= self._backend.get_vocab_size(with_added_tokens=False)
        return has_all and other.casing == self.casing and other.tokens == tuple(listable(self.tokens)[: len(other)])

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    @cached_property
    def template(self) -> Template:
        if self.own:
            template = _template(self._backend, "the tokenizer")
        else:
            template = Template((self.ids[CLS],), (self.ids[SEP],), (self.ids[SEP],))
        return template if self.options.token_types else template._replace(second_type=0)

    def framing(self, name: str = "this tokenizer") -> tuple[int, int, int]:
        """Returns the ids of `cls` and `sep`, and how many of the second part a pair. Pre-training needs them."""
        if not self.template.is_berts:
            raise UserError(
                f"{name} does not put one special token before a text and one after it, which pre-training needs. "
                "Use a tokenizer.json whose post_processor does."
            )
        return self.template.before[0], self.template.after[0], len(self.template.between)

    @property
    def is_word_piece(self) -> bool:
        return not self.own or isinstance(self._backend.model, models.WordPiece)

    @cached_property
    def word_prefix(self) -> str:
        """What to put before a word that comes alone, so that it gets the tokens that it has inside a sentence."""
        if self.is_word_piece or self._is_byte_level:
            return " " if self._is_byte_level else ""
        alone, spaced, both = (self._backend.encode(x, add_special_tokens=False).ids for x in ("a", " a", "a a"))
        return " " if both != alone + alone and both == alone + spaced else ""

    @cached_property
    def added_words(self) -> tuple[str, ...]:
        """The tokens that are matched before a text is split, and are more than letters or spaces."""
        added = (token.content for token in self._backend.get_added_tokens_decoder().values())
        return tuple(text for text in added if text == text.strip() and not (text.isascii() and text.isalnum()))

    @cached_property
    def _is_byte_level(self) -> bool:
        """Whether a space is written as Ġ. The decoder does not tell, since a tokenizer need not have one."""
        steps = None if self.is_word_piece else self._backend.pre_tokenizer
        return steps is not None and any("Ġ" in word for word, _ in steps.pre_tokenize_str("a a"))

    @property
    def mask_id(self) -> int:
        if self.roles.mask is None:
            raise UserError(
                f"this tokenizer has no mask token. Add {MASK} or <mask> to its tokenizer.json, or, in a model's "
                "folder, name one as mask_token in tokenizer_config.json."
            )
        return self.ids[self.roles.mask]

    @property
    def unknown_id(self) -> int | None:
        return self.ids.get(self.roles.unk or "")

    @property
    def pad_id(self) -> int:
        return self.ids.get(self.roles.pad or "", 0)  # padding is masked, so any id will do

    @property
    def special_ids(self) -> list[int]:
        if not self.own:
            return [self.ids[token] for token in SPECIAL_TOKENS if token in self.ids]
        declared = [number for number, token in self._backend.get_added_tokens_decoder().items() if token.special]
        return sorted({*declared, *self.template.ids, *(self.ids[token] for token in self.roles if token)})

    @property
    def ordinary_ids(self) -> list[int]:
        """The ids of the tokens that ordinary text can give."""
        special = {self.tokens[number] for number in self.special_ids}
        return [n for n, token in enumerate(self.tokens) if token not in special and not _RESERVED.fullmatch(token)]

    @cached_property
    def starts_word(self) -> list[bool]:
        """For each id, whether its token begins a word. A mark of punctuation is a word."""
        model = self._backend.model if self.own else None
        if prefix := getattr(model, "continuing_subword_prefix", None) if self.own else CONTINUATION:
            return [not token.startswith(prefix) for token in self.tokens]
        if not (self._is_byte_level or any(token.startswith("▁") for token in self.tokens)):
            return [True] * len(self)  # nothing marks a word's start, and a whole sentence must not pass for one word
        start = _BYTE_LEVEL_WORD_START if self._is_byte_level else _WORD_START
        return [bool(start.match(token)) for token in self.tokens]

    def text_of(self, number: int) -> str:
        """Returns a token as people read it. A WordPiece keeps its mark of continuation, as in `transformers`."""
        return self.tokens[number] if self.is_word_piece else self._backend.decode([number], False)

    def spell(self, other: "Vocabulary", number: int) -> list[int]:
        """Returns the ids that stand here for a token of an `other` vocabulary."""
        if other.tokens[number] in self.ids:
            return [self.ids[other.tokens[number]]]
        text = other.text_of(number).removeprefix(CONTINUATION)
        return self._backend.encode(text, add_special_tokens=False).ids or [self.unknown_id or self.pad_id]

    @property
    def casing(self) -> dict[str, bool]:
        return {"lower_case": self.lower_case, "strip_accents": self.strip_accents}

    def to_text(self) -> str:
        return "".join(f"{token}\n" for token in (listable(self.tokens) if self.own else self.tokens))

    def digest(self) -> str:
        return hashlib.sha256(self.to_text().encode()).hexdigest()


def bert_tokenizer(model: Any, lower_case: bool, strip_accents: bool) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lower_case, strip_accents=strip_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def listable(tokens: Sequence[str]) -> list[str]:
    """Returns the tokens with a placeholder for each that is empty or holds a space, which no vocab.txt can list."""
    taken = set(tokens)

    def placeholder(number: str) -> str:
        return placeholder(f"0{number}") if f"[unused{number}]" in taken else f"[unused{number}]"

    return [token if _LISTABLE.fullmatch(token) else placeholder(str(n)) for n, token in enumerate(tokens)]


def looks_cased(tokens: Sequence[str]) -> bool:
    capitalised = sum(token != token.lower() and token[0] not in "[<" for token in tokens if token)
    return capitalised > len(tokens) / 100


def looks_accented(tokens: Sequence[str]) -> bool:
    """Says whether stripping accents would put many tokens out of reach. It also takes Korean syllables apart."""

    def is_changed(token: str) -> bool:
        return unicodedata.normalize("NFD", token) != token or "Mn" in map(unicodedata.category, token)

    return sum(is_changed(token) for token in tokens if not token.isascii()) > len(tokens) / 100


def _template(tokenizer: Tokenizer, name: str) -> Template:
    def specials(encoding: Encoding) -> list[tuple[int, ...]]:
        """Returns the ids before, between and after the texts."""
        runs: list[tuple[int, ...]] = [()]
        for text, group in itertools.groupby(zip(encoding.sequence_ids, encoding.ids, strict=True), itemgetter(0)):
            if text is None:
                runs[-1] = tuple(number for _, number in group)
            else:
                runs.append(())
        return runs

    pair = tokenizer.encode("a", "a")
    of_one, of_two = specials(tokenizer.encode("a")), specials(pair)
    if len(of_two) != 3 or of_one != of_two[::2]:
        raise UserError(
            f"{name} puts other special tokens at the ends of a pair than at those of one text, or drops a text. "
            "Correct the post_processor of its tokenizer.json."
        )
    before, between, after = of_two
    second = pair.sequence_ids.index(1)
    return Template(before, between, after, pair.type_ids[-1], sum(map(bool, pair.type_ids[:second])))


def _rules(tokenizer: Tokenizer, name: str) -> list[Any]:
    """Returns all that decides a text's ids, apart from the list of tokens and the casing."""
    described = json.loads(tokenizer.to_str())
    model, normalizer = described["model"] | {"vocab": None}, described["normalizer"] or {}
    normalizer |= {"lowercase": None, "strip_accents": None}
    return [model, normalizer, described["pre_tokenizer"], described["added_tokens"], _template(tokenizer, name)]
