"""Flags, from the declared settings. They are spelt as absl and argparse users both expect."""

from collections.abc import Sequence
from typing import Any

from mtf_bert.config.declare import BOOLEANS, Setting, declared, spellings
from mtf_bert.config.transformers_flags import suggest_setting
from mtf_bert.messages import UserError, quote, warn

CONFIG = Setting("A YAML file of these same settings. Flags win.", name="config")


def parse_flags(cls: Any, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The settings given, as text, and the words that belong to no flag."""
    known = spellings(cls) | ({"config": CONFIG} if declared(cls) else {})
    given: dict[str, Any] = {}
    words: list[str] = []
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        if not argument.startswith("--"):
            words.append(argument)
            continue
        flag, has_value, value = argument[2:].partition("=")
        name = flag.replace("-", "_").lower()
        negated = known.get(name.removeprefix("no").removeprefix("_")) if name.startswith("no") else None
        if name not in known and negated and negated.kind is bool and not has_value:
            given[negated.name] = False
            continue
        if name not in known:
            raise UserError(f"unknown flag {quote('--' + flag)}.{suggest_setting(name, known, '--')} See --help.")
        each = known[name]
        values = [value] if has_value else []
        if each.kind is bool and not values:
            values = [rest.pop(0) if rest and rest[0].lower() in BOOLEANS else "true"]
        # A list takes all the words that follow, since that is how a shell expands a pattern.
        while rest and not rest[0].startswith("--") and (not values or each.kind is tuple):
            values.append(rest.pop(0))
        if not values:
            raise UserError(f"--{flag} needs a value.")
        if each.kind is not tuple and given.get(each.name, values[0]) != values[0]:
            warn(f"--{each.name} is given twice. {quote(values[0])} is used, and not {quote(given[each.name])}.")
        given[each.name] = given.get(each.name, []) + values if each.kind is tuple else values[0]
    return given, words


def describe(each: Setting) -> str:
    choices = f" One of: {', '.join(each.choices)}." if len(each.choices) > 1 else ""
    default = ",".join(each.default) if isinstance(each.default, tuple) else each.default
    aliases = f" Also `{'`, `'.join(each.aliases)}`." if each.aliases else ""
    return each.help + choices + ("" if default in (None, "") else f" Default: {default}.") + aliases
