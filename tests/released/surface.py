"""Describes the public surface of whichever mtf-bert is imported."""

import dataclasses
import inspect
import re

import mtf_bert
from mtf_bert.cli.definitions import SCRIPTS, SUBCOMMANDS
from mtf_bert.config.declare import spellings
from mtf_bert.config.presets import PRESETS
from mtf_bert.config.using import LoadSettings
from mtf_bert.layout.registry import named_layouts
from mtf_bert.objectives.registry import ALL_PRETRAIN_SETTINGS
from mtf_bert.serving.encoder import Encoded, Encoder
from tests.support.settings import FinetuneSettings, PredictionOptions


def _parameters(function):
    """As in a signature: `name=` is optional, and those after a star are named only."""
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "")


def signatures():
    public = {name: getattr(mtf_bert, name) for name in mtf_bert.__all__} | {"Encoder": Encoder, "Encoded": Encoded}
    found = {}
    for name, value in public.items():
        is_called = value not in (Encoder, mtf_bert.UserError)
        found[name] = _parameters(value) if is_called else ""
        fields = {field.name: None for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else {}
        for member, each in (fields | dict(inspect.getmembers(value)) if inspect.isclass(value) else {}).items():
            is_pythons = hasattr(ValueError, member) or hasattr(tuple, member)
            if not member.startswith("_") and not is_pythons:
                found[f"{name}.{member}"] = _parameters(each) if inspect.isroutine(each) else ""
    return found


def _settings(cls):
    """`name`, and `name=choice` for each of its choices."""
    known = spellings(cls)
    return sorted([*known, *(f"{name}={choice}" for name, each in known.items() for choice in each.choices)])


def names():
    commands = SCRIPTS | {f"mtf-bert {name}": command for name, command in SUBCOMMANDS.items()}
    called = {"pretrain": ALL_PRETRAIN_SETTINGS, "finetune": FinetuneSettings, "load": LoadSettings}
    called |= {"Encoder.predict": PredictionOptions, "BertConfig": mtf_bert.BertConfig}
    return {
        **{name: _settings(command.settings) for name, command in commands.items()},
        **{f"{name}()": _settings(cls) for name, cls in called.items()},
        "presets": sorted(PRESETS),
        "layouts": sorted(named_layouts()),
    }


def shown_in(pages, surface):
    """Returns the part of a surface that users' docs show. `pages` has the text of each, by its file's name."""
    words = set(re.findall(r"\w+", " ".join(text for name, text in pages.items() if name != "architecture.md")))

    def is_shown(name):
        return words.issuperset(re.findall(r"\w+", name))

    return {
        "signatures": {name: each for name, each in surface["signatures"].items() if is_shown(name)},
        "names": {group: " ".join(filter(is_shown, each.split())) for group, each in surface["names"].items()},
    }


def listed_breaks(changelog):
    """Returns the names that begin an item under "Removed or renamed". A flag counts for every command."""
    sections = re.findall(r"^### Removed or renamed\n(.*?)(?=^#|\Z)", changelog, re.M | re.S)
    items = re.findall(r"^- ((?:`[^`]+`(?:, | and )?)+)", "".join(sections), re.M)
    names = re.findall(r"`([^`]+)`", " ".join(items))
    return {name.removeprefix("--").removeprefix("mtf_bert.") for name in names}
