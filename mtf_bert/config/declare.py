"""A setting is declared once, as a dataclass field. Its flag, YAML key, checks and line in the docs follow."""

import dataclasses
import functools
import inspect
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from mtf_bert.config.effects import Change, FixedIf, Need
from mtf_bert.config.transformers_flags import suggest_setting
from mtf_bert.messages import KEYWORDS, UserError, quote, suggest
from mtf_bert.storage import files
from mtf_bert.storage.structured import read_yaml

T = TypeVar("T")

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
# No path can hold these. The other surrogates stand for the bytes of a file name that is not UTF-8.
_NOT_TEXT = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


@dataclasses.dataclass(frozen=True)
class Setting:
    help: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    choices: Sequence[str] = ()
    aliases: Sequence[str] = ()
    is_path: bool = False
    # Whether Python's numbers may stand for its text, and a mapping for a list of `name=number`.
    takes_numbers: bool = False
    # What another value does to a training run. One that does not say is taken as FIXED.
    change: Change | None = None
    fixed_if: FixedIf | None = None
    # Without any one of these it has no effect, and is refused.
    needs: Sequence[Need] = ()
    # A value that asks for nothing, and so is never refused as idle. Default: the default.
    neutral: Any = None
    # False where the run folder keeps a copy of the file, and not its path.
    stored: bool = True
    # Where a run keeps what the default came to: in a head, or under a key of the model's config.
    of_head: Callable[[Any], Any] | None = None
    of_config: str = ""
    name: str = ""
    kind: Any = str
    default: Any = None
    # The name of the class that declares it, by which --help groups it.
    owner: str = dataclasses.field(default="", compare=False)

    @property
    def remembered(self) -> bool:
        """Whether a run folder's value is the default when the run goes on."""
        return self.stored and self.change is not Change.LAUNCH

    def asks_for_nothing(self, value: Any) -> bool:
        return value == (self.default if self.neutral is None else self.neutral)

    def parse(self, value: Any, label: str) -> Any:
        """`value`, given as text or as itself, checked and in this setting's type."""
        if self.kind is tuple:
            return self._parse_list(value, label)
        value = str(value) if self.takes_numbers and isinstance(value, numbers.Real) else value
        parsed = _PARSERS[self.kind](os.fspath(value) if isinstance(value, os.PathLike) else value)
        if parsed is None or (self.is_path and not parsed):
            raise UserError(
                f"{label} must be {'a path' if self.is_path else _KIND_NAMES[self.kind]}, not {quote(value)}."
            )
        if self.choices:
            parsed = parsed.strip().lower().replace("-", "_")
            if parsed not in self.choices:
                raise UserError(
                    f"{label} must be one of {', '.join(self.choices)}, not {quote(value)}."
                    f"{suggest(parsed, self.choices)}"
                )
        for words, bound, holds in (
            ("at least", self.at_least, lambda bound: parsed >= bound),
            ("above", self.above, lambda bound: parsed > bound),
            ("at most", self.at_most, lambda bound: parsed <= bound),
            ("below", self.below, lambda bound: parsed < bound),
        ):
            if bound is not None and not holds(bound):
                raise UserError(f"{label} must be {words} {bound:,}, not {quote(value)}.")
        return files.absolute(parsed) if self.is_path else parsed

    def _parse_list(self, value: Any, label: str) -> tuple[str, ...]:
        one = dataclasses.replace(self, kind=str)
        items: list[Any] = []
        if self.takes_numbers and isinstance(value, Mapping):
            value = [f"{name}={'/'.join(self._parse_list(numbers, label))}" for name, numbers in value.items()]
        value = value.tolist() if self.takes_numbers and hasattr(value, "tolist") else value
        for item in value if isinstance(value, list | tuple) else [value]:
            is_several = isinstance(item, str) and not (self.is_path and os.path.exists(item))
            items += [part.strip() for part in item.split(",") if part.strip()] if is_several else [item]
        if not items:
            raise UserError(f"{label} is empty. Give it a value, or leave it out.")
        return tuple(one.parse(item, label) for item in items)


@dataclasses.dataclass(frozen=True)
class NoSettings:
    pass


def _parse_float(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and not isinstance(value, bool) else None


def _parse_int(value: Any) -> int | None:
    number = _parse_float(value)
    return int(number) if number is not None and number.is_integer() and abs(number) < 2**53 else None


def _parse_bool(value: Any) -> bool | None:
    return BOOLEANS.get(str(value).strip().lower()) if isinstance(value, str | int) else None


_PARSERS: dict[type, Any] = {
    int: _parse_int,
    float: _parse_float,
    bool: _parse_bool,
    str: lambda value: value if isinstance(value, str) and not _NOT_TEXT.search(value) else None,
}
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def setting(default: Any, help: str, **rules: Any) -> Any:
    return dataclasses.field(default=default, metadata={"setting": Setting(help, **rules)})


def declared(cls: Any) -> dict[str, Setting]:
    """Returns the settings of a dataclass, by name."""
    return _declared(cls)


@functools.cache
def _declared(cls: Any) -> dict[str, Setting]:
    hints = typing.get_type_hints(cls)
    found = {}
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        hint = typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint
        owner = next(each.__name__ for each in cls.__mro__ if field.name in inspect.get_annotations(each))
        found[field.name] = dataclasses.replace(
            field.metadata["setting"],
            name=field.name,
            kind=typing.get_origin(hint) or hint,
            default=field.default,
            owner=owner,
        )
    KEYWORDS.update({name: tuple(each.choices) or each.kind for name, each in found.items()})
    return found


def spellings(cls: Any) -> dict[str, Setting]:
    """The settings of a dataclass, under their names and their aliases."""
    return {name: each for each in declared(cls).values() for name in (each.name, *each.aliases)}


def plain_key(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


def parse_values(cls: Any, given: Mapping[str, Any], *, source: str | None = None) -> dict[str, Any]:
    """Checked values under their proper names. `source` names the file or the object that they came from."""
    known = spellings(cls)
    values: dict[str, Any] = {}
    spelt: dict[str, str] = {}
    for key, value in given.items():
        each = known.get(plain_key(key))
        if each is None:
            place = f"{source}: " if source else ""
            raise UserError(f"{place}unknown key {quote(key)}.{suggest_setting(str(key), known)}")
        if value is None:
            continue
        parsed = each.parse(value, f"{source}: {key}" if source else f"--{key}")
        if values.setdefault(each.name, parsed) != parsed:
            raise UserError(
                f"{source or 'settings'}: {spelt[each.name]} is {values[each.name]} and {key} is {parsed}, "
                "but they are the same setting. Keep one."
            )
        spelt[each.name] = key
    return values


def parsed_apart(cls: Any, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the values of the YAML file that `config` names or holds, and the other values."""
    given = dict(given)
    config = given.pop("config", None) or {}
    if isinstance(config, Mapping):
        return parse_values(cls, config, source="config"), parse_values(cls, given)
    path = os.fspath(config)
    return parse_values(cls, read_yaml(path), source=path), parse_values(cls, given)


def chosen_values(cls: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """What the user chose: `given`, over the YAML file that its `config` names."""
    from_file, flags = parsed_apart(cls, given)
    return from_file | flags


def make_settings(cls: type[T], given: Mapping[str, Any]) -> T:
    return cls(**chosen_values(cls, given))


@functools.cache
def combined(*classes: Any) -> Any:
    """Returns a dataclass with the settings of all these. Those of the last come first."""
    bases = tuple(each for each in dict.fromkeys(classes) if not any(each in other.__mro__[1:] for other in classes))
    return dataclasses.make_dataclass(
        "Settings", [], bases=bases, namespace={"is_combined": True}, frozen=True, kw_only=True
    )
