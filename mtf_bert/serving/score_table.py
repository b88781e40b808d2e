"""Shows several models' evaluations side by side, each compared with the first."""

from collections.abc import Sequence
from typing import Any

from mtf_bert.messages import aligned, printable
from mtf_bert.serving import bootstrap
from mtf_bert.serving.bootstrap import Difference, Evaluation

FORMAT, FORMAT_VERSION = "mtf-bert evaluation", 1
_LONGEST_NAME, _FEW_UNITS = 24, 50


def _span(interval: tuple[float, float] | None, sign: str = "") -> str:
    return f"{interval[0]:{sign}.4f} to {interval[1]:{sign}.4f}" if interval else ""


def _compared(difference: Difference | None) -> list[str]:
    if not difference:
        return ["", "", ""]
    verdict = {True: "higher" if difference.value > 0 else "lower", False: "within noise", None: ""}
    return [f"{difference.value:+.4f}", _span(difference.interval, "+"), verdict[difference.is_beyond_noise]]


def _method(first: Evaluation, is_paired: bool) -> str:
    count, unit = min((each.count, each.unit) for each in first.sets.values())
    if count < bootstrap.FEWEST_UNITS:
        return f"There are too few {unit} for intervals, which need {bootstrap.FEWEST_UNITS}."
    how = f"Intervals are from {bootstrap.SAMPLES:,} bootstrap samples of the {unit}"
    how += ", the same for each source." if is_paired else "."
    return how + (f" With only {count}, they tend to be too narrow." if count < _FEW_UNITS else "")


def score_table(names: Sequence[str], evaluations: Sequence[Evaluation]) -> str:
    first, is_paired = evaluations[0], len(evaluations) > 1
    lines, names = [f"{first.scored.data}: {first.size}"], [printable(name, 1000) for name in names]
    if is_paired and max(map(len, names)) > _LONGEST_NAME:
        lines += [f"  {number}: {name}" for number, name in enumerate(names, 1)]
        names = [str(number) for number in range(1, len(names) + 1)]
    intervals = [each.intervals() for each in evaluations]
    differences = [{}, *(each.differences(first) for each in evaluations[1:])]
    rows = [["metric", "source", "score", "95% interval", "difference", "95% interval", ""]]
    for metric in dict.fromkeys(metric for each in evaluations for metric in each):
        title = metric
        for name, scores, spans, compared in zip(names, evaluations, intervals, differences, strict=True):
            if metric in scores:
                own = [f"{scores[metric]:.4f}", _span(spans.get(metric))]
                rows.append([title, name, *own, *_compared(compared.get(metric))])
                title = ""
    table = aligned(rows, (0, 1, 6)) if is_paired else aligned([[row[0], *row[2:4]] for row in rows])
    return "\n".join([*lines, "", table, "", *first.notes, _method(first, is_paired)])


def scores_as_json(names: Sequence[str], evaluations: Sequence[Evaluation]) -> dict[str, Any]:
    first, sources = evaluations[0], []
    for name, each in zip(names, evaluations, strict=True):
        compared = {} if each is first else each.differences(first)
        differences = {metric: difference._asdict() for metric, difference in compared.items()}
        sources.append(
            {"source": name, "metrics": dict(each), "intervals": each.intervals(), "differences": differences}
        )
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "data": first.scored.data,
        "size": first.size,
        "count": first.count,
        "unit": next(iter(first.sets.values())).unit,
        "bootstrap": {"samples": bootstrap.SAMPLES, "seed": bootstrap.SEED, "level": bootstrap.LEVEL},
        "sources": sources,
    }
