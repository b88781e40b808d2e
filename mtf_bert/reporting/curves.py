"""Plots a run's learning curves."""

import math
from collections.abc import Mapping

import numpy as np

from mtf_bert.messages import printable
from mtf_bert.reporting.pictures import PLAIN_TEXT, is_someone_elses, new_figure, save_figure
from mtf_bert.reporting.scores import metric_and_source
from mtf_bert.storage import logs, run_folder
from mtf_bert.storage.run_folder import RunFolder

_MOST_PANELS, _COLUMNS, _MOST_POINTS = 16, 4, 2000
_ALSO_DRAWN = ("learning_rate", "grad_norm", "update_norm")
_SMOOTHING = 0.03  # the share of a curve's points on each side that are averaged
TRAINING, EVALUATION = "training", "evaluation"

Curve = tuple[tuple[int, float], ...]


def _curves(path: str) -> dict[str, Curve]:
    curves: dict[str, list[tuple[int, float]]] = {}
    for entry in logs.entries(path, _MOST_POINTS):
        for name, value in entry.items():
            if name != "step" and isinstance(value, int | float):
                curves.setdefault(name, []).append((entry["step"], value))
    return {name: tuple(points) for name, points in curves.items()}


def smoothed(curve: Curve) -> Curve:
    """Returns a moving average. Its window is centred, and narrows at the ends, so that the curve does not lag."""
    values, reach = np.array([value for _, value in curve]), round(_SMOOTHING * len(curve))
    sides = (min(reach, at, max(len(curve) - 1 - at, reach // 2)) for at in range(len(curve)))
    return tuple((curve[at][0], values[at - side : at + side + 1].mean()) for at, side in enumerate(sides))


def panels_of(training: Mapping[str, Curve], evaluation: Mapping[str, Curve]) -> dict[str, dict[str, Curve]]:
    """Returns each panel's curves by their labels. A curve that was logged under two names is there once."""
    first_names: dict[Curve, str] = {}
    titles = {name: first_names.setdefault(curve, name) for name, curve in training.items() if name.endswith("loss")}
    panels = {title: {TRAINING: smoothed(training[title])} for title in titles.values()}
    for name, curve in evaluation.items():
        prefix, _, score = name.rpartition("eval_")
        whole, source = metric_and_source(name, evaluation)
        if source:
            if whole.endswith("loss"):
                panels.setdefault(f"{whole} by source", {})[source] = curve
        elif name.endswith("loss"):
            own = titles.get(prefix + score)
            title = own or ("loss" if len(first_names) == 1 and "loss" in panels and prefix else name)
            panels.setdefault(title, {})[EVALUATION if own or title == name else name] = curve
        elif name in training:
            panels[name] = {TRAINING: smoothed(training[name]), EVALUATION: curve}
        elif all(abs(value) <= 1 for _, value in curve) and "threshold" not in name:
            scores = panels.setdefault(f"{prefix.replace('_', ' ')}evaluation scores", {})
            if same := next((label for label, other in scores.items() if other == curve), None):
                del scores[same]
            scores[f"{same}, {score}" if same else score] = curve
        else:
            panels[name] = {EVALUATION: curve}
    panels = dict(list(panels.items())[: _MOST_PANELS - len(_ALSO_DRAWN)])
    for name in filter(training.__contains__, _ALSO_DRAWN):
        panels[name] = {TRAINING: training[name] if name == "learning_rate" else smoothed(training[name])}
    return panels


def draw_curves(folder: RunFolder) -> None:
    path = folder.file(run_folder.CURVES)
    training, evaluation = (_curves(folder.file(name)) for name in (run_folder.METRICS, run_folder.EVALUATIONS))
    if not training or is_someone_elses(path):
        return
    panels = panels_of(training, evaluation)
    rows = math.ceil(len(panels) / _COLUMNS)
    columns = math.ceil(len(panels) / rows)
    figure = new_figure(4 * columns, 3 * rows)
    figure.subplots_adjust(0.2 / columns, 0.18 / rows, 0.98, 1 - 0.12 / rows, 0.28, 0.45)
    last_step = max(curve[-1][0] for curve in (*training.values(), *evaluation.values()))
    for place, (title, curves) in enumerate(panels.items(), 1):
        panel = figure.add_subplot(rows, columns, place, xlabel="step", xlim=(-0.03 * last_step, 1.03 * last_step))
        panel.set_title(printable(title), y=1, **PLAIN_TEXT)
        lines = []
        for number, (label, curve) in enumerate(curves.items(), TRAINING not in curves):
            marker = "o" if label != TRAINING or len(curve) == 1 else ""
            lines += panel.plot(*zip(*curve, strict=True), f"C{number % 10}-{marker}", linewidth=1.2, markersize=3)
        panel.locator_params(nbins=4)
        panel.grid(alpha=0.3)
        if list(curves) != [TRAINING]:
            for text in panel.legend(lines, list(map(printable, curves)), loc="best", fontsize=8).get_texts():
                text.set(**PLAIN_TEXT)
    save_figure(figure, path)
