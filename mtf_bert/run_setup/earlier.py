"""What a run folder says of its earlier launches, against which a new launch's settings are compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from mtf_bert.config.declare import Setting, declared, parse_values
from mtf_bert.config.effects import Change
from mtf_bert.config.heads import Head, heads_from_json
from mtf_bert.storage import logs, run_folder
from mtf_bert.storage.run_folder import RunFolder


class Difference(NamedTuple):
    setting: Setting
    was: Any
    now: Any
    task: str = ""
    """Name of the task whose file gives the setting."""

    @property
    def label(self) -> str:
        return f"{self.setting.name} of the task {self.task}" if self.task else f"--{self.setting.name}"


def from_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


@dataclass(frozen=True)
class Earlier:
    values: Mapping[str, Any] = field(default_factory=dict)
    """The values that the run last trained with, chosen or not."""
    launches: Sequence[Mapping[str, Any]] = ()
    """The settings that each launch gave."""
    heads: Mapping[str, Head] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, settings_class: type, folder: RunFolder, description: Mapping[str, Any]) -> Self:
        stored = description.get("mesh_defaults", {}) | description.get("settings", {})
        values = parse_values(settings_class, stored, source=folder.file(run_folder.DESCRIPTION))
        values.setdefault("pack", False)  # runs of format version 1 knew no packing
        launches = [from_json(each["settings"]) for each in logs.entries(folder.file(run_folder.STARTS))]
        return cls(values, launches, heads_from_json(description.get("heads", {})), description.get("model", {}))

    def was_given(self, name: str) -> bool:
        """Says whether a user ever gave this setting. Without a log of the launches, any stored value counts."""
        return not self.launches or any(name in each for each in self.launches)

    def _forms_of(self, setting: Setting) -> list[Any]:
        """Returns the values that mean no change: what was stored, what was given, and what the model shows."""
        name = setting.name
        forms = [self.values[name]] if name in self.values else []
        if not setting.remembered or setting.change is Change.FIXED:
            forms += [each[name] for each in self.launches if name in each][-1:]
        elif setting.change is not Change.FREE:  # a launch that takes no step may have stored a free one
            forms += [each[name] for each in self.launches[-1:] if name in each]
        if setting.of_head:
            forms += [form for head in self.heads.values() if (form := setting.of_head(head)) is not None]
        if setting.of_config in self.config:
            forms.append(self.config[setting.of_config])
        return forms or [setting.default]

    def differences(self, settings_class: type, values: Mapping[str, Any], task: str = "") -> list[Difference]:
        found = []
        for name, now in values.items():
            setting = declared(settings_class)[name]
            if now not in (forms := self._forms_of(setting)):
                found.append(Difference(setting, forms[0], now, task))
        return found
