"""Refuses the settings that a launch gives and that can have no effect. Each setting declares what it needs."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mtf_bert.config.declare import Setting, declared
from mtf_bert.config.effects import Facts, Need
from mtf_bert.messages import UserError, warn
from mtf_bert.run_setup.request import Request
from mtf_bert.storage import files

NeedsOf = Callable[[Setting], Sequence[Need]]


def _declared_needs(setting: Setting) -> Sequence[Need]:
    return setting.needs


def unmet_needs(values: Mapping[str, Any], tasks: Sequence[Facts], needs_of: NeedsOf) -> dict[str, list[Need]]:
    """Returns what each value lacks, if it has an effect in none of the tasks."""
    found = {}
    for name, value in values.items():
        setting = declared(type(tasks[0].settings))[name]
        lacking = [[need for need in needs_of(setting) if not need.holds(facts)] for facts in tasks]
        if all(lacking) and not setting.asks_for_nothing(value):
            found[name] = min(lacking, key=len)
    return found


def check_needs(run: Request[Any], *tasks: Facts, needs_of: NeedsOf = _declared_needs, warns: bool = True) -> None:
    """Call it before slow work with what is known, and again with all the facts, when it also `warns`.

    What the run already has is never refused, so that the same command always resumes it.
    """
    flags = run.chosen.keys() - run.from_file

    def is_tolerated(name: str, need: Need) -> bool:
        is_overruled = name in run.from_file and flags.intersection(need.decided_by)
        return bool(need.only_warns or is_overruled or run.chosen.keys() & need.switches)

    tolerated: dict[str, list[str]] = {}
    for name, needs in unmet_needs(run.new_values, tasks, needs_of).items():
        for need in needs:
            if not is_tolerated(name, need):
                raise UserError(f"--{name} has no effect here: it needs {need.words}. Leave it out.")
        tolerated.setdefault(needs[0].words, []).append(name)
    if warns:
        for words, names in tolerated.items():
            warn(f"--{', --'.join(names)}: no effect without {words}.")


def warn_of_repeats(run: Request[Any], *names: str) -> None:
    """Warns of a file that one of these settings lists twice, as if to give it more weight."""
    for name in run.chosen.keys() & names:
        with contextlib.suppress(UserError):  # a missing file is reported where it is needed
            counts = Counter(path for each in run.chosen[name] for path in files.match([each], name))
            if repeated := [path for path, count in counts.items() if count > 1]:
                warn(f"--{name} names {repeated[0]} more than once, and it is read once.")
