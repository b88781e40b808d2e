"""Named layouts: those we ship, those in a user's file, and those registered by a call."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mtf_bert.layout.notation import NAME, Mesh, Rules, parse_rules, spell
from mtf_bert.messages import UserError, quote, suggest
from mtf_bert.storage import files
from mtf_bert.storage.structured import read_toml

PATH_VARIABLE = "MTF_BERT_LAYOUTS"
AUTO = "auto"
_FILE_KEYS = ("description", "axes", "rules")


@dataclass(frozen=True)
class NamedLayout:
    """Rules over axes of its own, which stand for the axes of whatever mesh it is used on."""

    name: str
    rules: Rules
    axes: tuple[str, ...]
    description: str

    def on(self, mesh: Mesh) -> Rules:
        """Match its axes to the mesh's by name, or failing that in order."""
        if set(self.axes) <= set(mesh):
            return dict(self.rules)
        if len(self.axes) != len(mesh):
            example = spell(dict.fromkeys(self.axes, 2))
            raise UserError(f"layout '{self.name}' needs a mesh like {example}, and the mesh is {spell(mesh)}.")
        shared = [axis for axis in self.axes if axis in mesh]
        others = iter(axis for axis in mesh if axis not in shared)
        mesh_axis = {axis: axis if axis in shared else next(others) for axis in self.axes}
        return {dimension: mesh_axis[axis] for dimension, axis in self.rules.items()}


REGISTERED_LAYOUTS: dict[str, NamedLayout] = {}
"""Those that calls have added, which a job's other processes need too."""


def _make(name: str, rules: object, axes: object, description: object) -> NamedLayout:
    if isinstance(rules, Mapping) and all(isinstance(axis, str) for axis in rules.values()):
        rules = spell(dict(rules))
    if not isinstance(rules, str):
        raise UserError(f"layout '{name}' needs rules from dimensions to axes, such as: [rules] num_heads = \"model\".")
    parsed = parse_rules(rules)
    used = tuple(dict.fromkeys(parsed.values()))
    axes = used if axes is None else axes
    if not isinstance(axes, list | tuple) or sorted(map(str, axes)) != sorted(used):
        raise UserError(
            f"layout '{name}': axes must list, in the mesh's order, those that its rules use: {list(used)}."
        )
    return NamedLayout(name, parsed, tuple(map(str, axes)), " ".join(str(description).split()))


def register_layout(
    name: str, rules: str | Mapping[str, str], *, axes: Sequence[str] | None = None, description: str = ""
) -> None:
    """Registers a named layout, which can then be given wherever a layout can.

    `rules` maps dimensions to mesh axes, as in `"batch:data,num_heads:model"`. `axes` gives the order of those axes; by
    default it is the order of their first use.
    """
    if not NAME.fullmatch(name):
        raise UserError(f"a layout's name is made of letters, digits and underscores, unlike {quote(name)}.")
    layout = _make(name, rules, axes, description)
    if name == AUTO or named_layouts().get(name, layout) != layout:
        raise UserError(f"the layout name '{name}' is taken. Choose another.")
    REGISTERED_LAYOUTS[name] = layout


def read_layout(path: str) -> NamedLayout:
    content = read_toml(path)
    for key in content:
        if key not in _FILE_KEYS:
            raise UserError(f"{path}: unknown key {quote(key)}.{suggest(key, _FILE_KEYS)} Rules go under [rules].")
    try:
        return _make(Path(path).stem, content.get("rules"), content.get("axes"), content.get("description", ""))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _shipped_folder() -> Path:
    in_wheel = Path(__file__).with_name("named")
    return in_wheel if in_wheel.is_dir() else Path(__file__).parents[2] / "layouts"


def named_layouts() -> dict[str, NamedLayout]:
    folders = [_shipped_folder(), *map(Path, filter(None, os.environ.get(PATH_VARIABLE, "").split(os.pathsep)))]
    found = [read_layout(str(path)) for folder in folders for path in sorted(folder.glob("*.toml"))]
    return {layout.name: layout for layout in found} | REGISTERED_LAYOUTS


def find_layout(text: str) -> NamedLayout | Rules:
    """What `--layout` means: a name, a file, or rules."""
    if text.lower().endswith(".toml"):
        return read_layout(files.absolute(text))
    if ":" in text or not text.strip():
        return parse_rules(text)
    if text.strip().lower() == AUTO:
        raise UserError(
            "a program that lowers its own graph can't use layout 'auto'. `mtf-bert plan` prints the rules."
        )
    known = named_layouts()
    for name, layout in known.items():
        if name.lower().replace("-", "_") == text.strip().lower().replace("-", "_"):
            return layout
    raise UserError(
        f"there is no layout named {quote(text)}.{suggest(text, [*known, AUTO])}\n"
        f"Give rules such as num_heads:all, a TOML file, auto, or one of: {', '.join(known)}."
    )
