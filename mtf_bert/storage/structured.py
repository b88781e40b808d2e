"""Reads JSON, YAML and TOML: configs, settings, layouts and our own descriptions.

`json`, PyYAML and `tomllib` parse. This module adds the limits that they lack, and turns their errors into messages.
"""

import json
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import yaml

from mtf_bert.messages import UserError, quote
from mtf_bert.storage import files
from mtf_bert.storage.decoding import read_text

MAX_JSON_CHARACTERS = 64 << 20
MAX_SETTINGS_CHARACTERS = 1 << 20
MAX_JSON_DEPTH = 100
MAX_SETTINGS_DEPTH = 20
# Scraped text holds bare tabs, and Python writes an empty cell of a data frame as NaN.
_LENIENT_JSON = json.JSONDecoder(strict=False, parse_constant=lambda name: None if name == "NaN" else float(name))
_LONG_DOTTED_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_SETTINGS_DEPTH}}}"""
)


def _too_deep(limit: int) -> ValueError:
    return ValueError(f"it is nested too deeply, past the limit of {limit} levels")


def _parse(parser: Callable[[str], Any], text: str, limit: int) -> Any:
    """Parses to a fixed limit of nesting, since Python's own varies with its version and the caller's stack."""
    try:
        value = parser(text)
    except RecursionError:
        raise _too_deep(limit) from None
    level: list[Any] = [[value]]
    for _ in range(limit + 1):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inside for item in items if isinstance(item, (dict, list))]
        if not level:
            return value
    raise _too_deep(limit)


def _json_fault(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[max(error.pos - 200, 0) : error.pos].rstrip(), error.doc[error.pos : error.pos + 30]
    if rest.startswith(("//", "/*", "#")):
        return "it has a comment, which JSON does not allow"
    if before.endswith(",") and rest.startswith(("}", "]")):
        return f"it has a comma before {rest[0]}, which JSON does not allow"
    return f"{error.msg.removesuffix(' at')} at {quote(rest.splitlines()[0]) if rest.strip() else 'its end'}"


def parse_json(text: str, path: str, line: int) -> Any:
    """Parses a line of JSON Lines, or a list of records, that starts at `line`."""
    try:
        return _parse(_LENIENT_JSON.decode, text, MAX_JSON_DEPTH)
    except ValueError as error:
        cause = _json_fault(error) if isinstance(error, json.JSONDecodeError) else error
        place = f"{path}, line {line + getattr(error, 'lineno', 1) - 1},"
        raise UserError(f"{place} is not valid JSON: {cause}. JSON Lines has one whole object a line.") from None


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            raise ValueError(f"the key {quote(key)} appears twice")
        mapping[key] = value
    return mapping


def _require_mapping(value: Any, path: str, example: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold names and values, such as {example}.")
    return value


def read_json(path: str, limit: int = MAX_JSON_CHARACTERS) -> dict[str, Any]:
    return parse_json_object(read_text(path, limit), path)


def parse_json_object(text: str, path: str) -> dict[str, Any]:
    if not text or text.isspace():
        raise UserError(f"{path} is empty. Copy or write it again.")
    try:
        value = _parse(json.JSONDecoder(object_pairs_hook=_without_repeats).decode, text, MAX_JSON_DEPTH)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, is not valid JSON: {_json_fault(error)}.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    return _require_mapping(value, path, '{"name": 1}')


def typed(keys: Mapping[str, Any], key: str, kind: Any, file: str) -> Any:
    """Returns a value that another library wrote in a file, or None if it is absent."""
    if not isinstance(keys.get(key), kind | None):
        raise UserError(f"{file} has {quote(keys[key])} for {key}, which `transformers` does not write. Correct it.")
    return keys.get(key)


def write_json(path: str, value: Any) -> None:
    files.write(path, json.dumps(value, indent=2) + "\n")


def _settings_text(path: str) -> str:
    """Reads no-break spaces as spaces, since text pasted from a page often has them."""
    return read_text(path, MAX_SETTINGS_CHARACTERS).replace("\xa0", " ")


def read_toml(path: str) -> dict[str, Any]:
    text = _settings_text(path)
    try:
        if _LONG_DOTTED_KEY.search(text):  # tomllib's memory grows with the square of a key's parts
            raise _too_deep(MAX_SETTINGS_DEPTH)
        return _parse(tomllib.loads, text, MAX_SETTINGS_DEPTH)
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None


class _TextLoader(yaml.BaseLoader):
    """Builds only strings, lists and mappings. A setting's own type then decides what `1e-4` or `no` means."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = self.size = 0
        self.sizes: dict[Any, int] = {}  # of each node, in characters, with its aliases written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_SETTINGS_DEPTH:
            raise _too_deep(MAX_SETTINGS_DEPTH)
        before, is_alias = self.size, self.check_event(yaml.AliasEvent)
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if is_alias:
            self.size += self.sizes.get(node, MAX_SETTINGS_CHARACTERS)  # one inside its own anchor has no end
            if self.size >= MAX_SETTINGS_CHARACTERS:
                raise ValueError(f"its aliases expand past the limit of {MAX_SETTINGS_CHARACTERS:,} characters")
        else:
            self.size += 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self.sizes[node] = self.size - before
        return node

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("", "~", "null", "Null", "NULL")
        return None if is_null else super().construct_scalar(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        super().construct_mapping(node, deep)  # which refuses a list as a key
        return _without_repeats(self.construct_pairs(node, deep))


def read_yaml(path: str) -> dict[str, Any]:
    text = _settings_text(path)
    try:
        value = yaml.load(text, _TextLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}," if mark else ""
        raise UserError(f"{path}{place} is not valid YAML: {getattr(error, 'problem', None) or error}.") from None
    return _require_mapping({} if value is None else value, path, "'learning_rate: 1e-4'")


def read_versioned(path: str, kind: str, newest: int) -> dict[str, Any]:
    """Reads one of our own descriptions, and refuses someone else's file or one from a later release."""
    description = read_json(path)
    if description.get("format") != kind or not isinstance(description.get("format_version"), int):
        raise UserError(f"{path} was not written by mtf-bert. Use another folder.")
    if description["format_version"] > newest:
        raise UserError(
            f"{path} has format version {description['format_version']}, and this release reads up to {newest}. "
            "Upgrade mtf-bert."
        )
    return description
