"""Reports an evaluation by class: on the screen, and as two tables and a picture in the run folder."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mtf_bert.messages import printable, quote, say, warn
from mtf_bert.reporting.pictures import PLAIN_TEXT, can_draw, is_someone_elses, new_figure, save_figure
from mtf_bert.storage import files, run_folder
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tasks.breakdown import Breakdown, Confusion
from mtf_bert.tasks.class_weights import balanced, balanced_weights
from mtf_bert.tasks.problem import Problem
from mtf_bert.text.spreadsheets import as_text

_MOST_SHOWN, _MOST_NAMED, _LONGEST_CELL, _LONGEST_NAME = 12, 5, 10_000, 28
_RARELY = 0.1  # of a class's support
_WEIGHT_OF_A_RARE_CLASS = 1.5


def _csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> Any:
        return as_text(printable(" ".join(value.split()), _LONGEST_CELL)) if isinstance(value, str) else round(value, 6)

    text = io.StringIO()
    # Every text is quoted, since some spreadsheets split lines at semicolons.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return ",".join(header) + "\n" + text.getvalue()


def draw_confusion(confusion: Confusion, names: Sequence[str], title: str) -> Any:
    """A name that the font lacks letters for is drawn as its number among the `names`, from 1."""

    def shown(name: str) -> str:
        text = printable(name, _LONGEST_NAME)
        return text if can_draw(text) else f"label {names.index(name) + 1}"

    height, width = confusion.counts.shape
    cell = 0.2 + 0.1 * max(len(f"{confusion.counts.max():,}"), 3)
    figure = new_figure(max(cell * width, 3), max(0.4 * height, 2.4))
    panel = figure.add_axes((0, 0, 1, 1), ylabel=confusion.axes[0], xlabel=confusion.axes[1])
    image = panel.imshow(confusion.shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    panel.set_title(title, **PLAIN_TEXT)
    panel.set_yticks(range(height), map(shown, confusion.rows), **PLAIN_TEXT)
    columns = list(map(shown, confusion.columns))
    slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if max(map(len, columns)) > 4 else {}
    panel.set_xticks(range(width), columns, **slant, **PLAIN_TEXT)
    for (row, column), count in np.ndenumerate(confusion.counts):
        if count or width < 6:
            colour = "white" if confusion.shares[row, column] > 0.55 else "black"
            panel.text(column, row, f"{count:,}", ha="center", va="center", color=colour)
    bar = figure.add_axes((1 + 0.15 / figure.get_figwidth(), 0, 0.15 / figure.get_figwidth(), 1))
    figure.colorbar(image, bar, label="share of the true label")
    return figure


def _write_files(breakdown: Breakdown, folder: RunFolder, prefix: str, title: str) -> list[str]:
    scores = breakdown.by_class()
    tables = {
        run_folder.CLASS_SCORES: _csv(
            ["label", *scores], zip(breakdown.names, *(each.tolist() for each in scores.values()), strict=True)
        ),
        run_folder.MISTAKES: _csv(["confidence", *breakdown.mistake_columns], breakdown.mistakes()),
    }
    written = []
    for name in (*tables, run_folder.CONFUSION):
        path, header = folder.file(prefix + name), tables.get(name, "").partition("\n")[0].encode() + b"\n"
        is_other_table = name in tables and files.exists(path) and not files.read(path).startswith(header)
        if is_other_table or (name not in tables and is_someone_elses(path)):
            warn(f"{path} is not as mtf-bert writes it, so it stays as it is. Move it away to get a new one.")
            continue
        if name in tables:
            files.write(path, tables[name])
        else:
            save_figure(draw_confusion(breakdown.confusion(), breakdown.names, title), path, bbox_inches="tight")
        written.append(prefix + name)
    if written:
        say(f"Wrote {', '.join(written)} in {folder.path}")
    return written


def _show(breakdown: Breakdown, prefix: str, when: str) -> None:
    scores, count = breakdown.by_class(), len(breakdown.names)
    shown = np.sort(np.argsort(-breakdown.real, kind="stable")[:_MOST_SHOWN])
    names = [printable(breakdown.names[number], _LONGEST_NAME) for number in shown]
    width = max(map(len, names), default=0)
    which = f", for the commonest {len(shown)} of {count:,}" if count > len(shown) else ""
    say(f"{prefix}eval_f1 is {breakdown.f1_meaning}. By label{when}{which}:")
    say(" " * (width + 2) + "".join(f"{column:>11}" for column in scores))
    for name, number in zip(names, shown, strict=True):
        cells = (format(each[number], ">11.4f" if each.dtype.kind == "f" else ">11,") for each in scores.values())
        say(f"  {name:<{width}}{''.join(cells)}")


def fix_for_ignored(problem: Problem, breakdown: Breakdown, ignored: Sequence[int]) -> str:
    """Class weights help only a class that is rare in the training data."""
    assert problem.head
    settings, weights = problem.settings, None
    if problem.train:
        weights = balanced_weights(problem)
    elif problem.head.kind == "classification":
        weights = balanced(breakdown.real)
    if weights is not None and tuple(breakdown.names) == tuple(problem.head.labels):
        weights = weights[list(ignored)]
    if weights is not None and weights.max() >= _WEIGHT_OF_A_RARE_CLASS and not settings.class_weights:
        fixes = ["a new run with --class_weights balanced"]
    else:
        fixes = ["training for longer"]
    if problem.head.can_have_threshold and not settings.decision_threshold:
        fixes.append(f"--decision_threshold {'mcc' if problem.head.kind == 'classification' else 'f1'}")
    return f"Try {', or '.join(fixes)}."


def _warn_of_ignored_classes(breakdown: Breakdown, problem: Problem) -> None:
    real, found = breakdown.real, breakdown.found
    for how, is_ignored in (
        ("never", (found == 0) & (real > 0)),
        ("almost never", (found > 0) & (found < _RARELY * real)),
    ):
        if ignored := sorted(np.flatnonzero(is_ignored).tolist(), key=lambda number: -real[number]):
            named = ", ".join(quote(breakdown.names[number], _LONGEST_NAME) for number in ignored[:_MOST_NAMED])
            more = f" or {len(ignored) - _MOST_NAMED:,} more" if ignored[_MOST_NAMED:] else ""
            share = f"{real[ignored].sum():,} {breakdown.unit} of the evaluation"
            fix = fix_for_ignored(problem, breakdown, ignored)
            warn(f"the model {how} predicts {named}{more}, the true label of {share}. {fix}")


def report(breakdown: Breakdown, problem: Problem, folder: RunFolder, prefix: str, step: int) -> list[str]:
    """Returns the names of the files that it wrote."""
    when = f" at step {step:,}" if step else ""
    _show(breakdown, prefix, when)
    _warn_of_ignored_classes(breakdown, problem)
    return _write_files(breakdown, folder, prefix, f"{prefix.replace('_', ' ')}evaluation{when}")
