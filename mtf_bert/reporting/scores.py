"""An evaluation's scores, as a run prints them."""

import textwrap
from collections.abc import Container, Mapping

from mtf_bert.messages import aligned

_MOST_IN_A_LINE = 6
_ON = "_on_"


def on_source(metric: str, source: str) -> str:
    """Returns the name of a metric on one source of a mixture."""
    return f"{metric}{_ON}{source}"


def metric_and_source(name: str, names: Container[str]) -> tuple[str, str]:
    """Undoes `on_source`. The source is empty unless the metric of the whole mixture is among the `names`."""
    metric, _, source = name.partition(_ON)
    return (metric, source) if source and metric in names else (name, "")


def shown_scores(values: Mapping[str, float]) -> str:
    """Returns what follows a colon: the rest of a line, or a table with a column for each task or data set."""
    if len(values) <= _MOST_IN_A_LINE:
        return " " + (", ".join(f"{name} {x:.4f}" for name, x in sorted(values.items())) or "the task gives no scores")
    cells: dict[str, dict[str, str]] = {}
    for name, value in sorted(values.items()):
        prefix, mark, metric = name.rpartition("eval_")
        whole, source = metric_and_source(name, values)
        if source:
            prefix, mark, metric = source, "", whole
        cells.setdefault(mark + metric, {})[prefix.rstrip("_")] = f"{value:.4f}"
    sets = sorted({prefix for row in cells.values() for prefix in row})
    rows = [[metric, *(cells[metric].get(prefix, "") for prefix in sets)] for metric in sorted(cells)]
    return "\n" + textwrap.indent(aligned([["", *sets], *rows] if any(sets) else rows), "  ")
