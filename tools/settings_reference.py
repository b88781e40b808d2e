"""Writes docs/settings.md from the declared settings: `make docs`."""

from typing import Any

from mtf_bert.cli.definitions import SCRIPTS, SUBCOMMANDS
from mtf_bert.cli.flags import describe
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import Setting, declared
from mtf_bert.config.effects import Change
from mtf_bert.config.presets import PRESETS
from mtf_bert.config.run import RunSettings

_INTRODUCTION = """# Settings

Generated from the code by `make docs`.

Flags take dashes or underscores, and `--flag value` or `--flag=value`. Booleans take `--flag`, `--flag=False` and
`--noflag`. Lists take commas or several words. `--config run.yaml` gives the same settings as `name: value` lines,
and flags win. In Python, they are keyword arguments.

A training command refuses a setting that lacks what it needs. The last column says what another value does to a run
that has a checkpoint: see [Resuming](runs.md#resuming).
"""


def _row(each: Setting, trains: bool) -> str:
    if not trains:
        return f"| `{each.name}` | {describe(each)} |"
    needs = "; ".join(dict.fromkeys(need.words.partition(". ")[0] for need in each.needs))
    change = (each.change or Change.FIXED).value
    if each.fixed_if:
        change += f"; refused {each.fixed_if.words}"
    return f"| `{each.name}` | {describe(each)} | {needs} | {change} |"


def _table(title: str, summary: str, settings: list[Setting], trains: bool = False) -> str:
    lines = [f"## {title}", "", summary]
    if settings:
        columns = ["Name", "Meaning", "Needs", "A change"] if trains else ["Name", "Meaning"]
        lines += ["", f"| {' | '.join(columns)} |", "|" + " --- |" * len(columns)]
    return "\n".join([*lines, *(_row(each, trains) for each in settings), ""])


def reference() -> str:
    shared = list(declared(RunSettings).values())
    sections = [
        _INTRODUCTION,
        _table("Every training command", "Commands that train share these.", shared, trains=True),
    ]
    commands: dict[str, Any] = SCRIPTS | {f"mtf-bert {name}": command for name, command in SUBCOMMANDS.items()}
    for name, command in commands.items():
        left_out = shared if issubclass(command.settings, RunSettings) else []
        summary = command.summary
        if name == "mtf-bert finetune":
            left_out = [
                x for other in ("run_classifier", "run_squad") for x in declared(SCRIPTS[other].settings).values()
            ]
            summary += " It takes the settings of `run_classifier` and `run_squad`, and these."
        if name == "mtf-bert distill":
            left_out = list(declared(SUBCOMMANDS["finetune"].settings).values())
            summary += " It takes the settings of `mtf-bert finetune`, but for `tasks`, and these."
        own = [each for each in declared(command.settings).values() if each not in left_out]
        sections.append(
            _table(" ".join([name, *command.words]), summary, own, issubclass(command.settings, RunSettings))
        )
    sections.append(_table("Model config", "Keys of `--bert_config_file`.", list(declared(BertConfig).values())))
    presets = ["## Presets", "", "| Name | Blocks | Hidden | Heads | Residual |", "| --- | --- | --- | --- | --- |"]
    for name in PRESETS:
        c = BertConfig.preset(name)
        presets.append(
            f"| `{name}` | {c.num_blocks} | {c.d_model} | {c.attention_num_heads} | {c.residual_structure} |"
        )
    return "\n".join(sections + presets)


if __name__ == "__main__":
    print(reference())
