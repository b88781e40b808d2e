"""Plots a run's learning curves."""

import io
import logging
import math

from mtf_bert.storage import files, logs, run_folder
from mtf_bert.storage.run_folder import RunFolder

_SIGNATURE = "mtf-bert"
_MOST_PANELS, _COLUMNS, _MOST_POINTS = 12, 4, 2000
_ALSO_DRAWN = ("learning_rate", "grad_norm", "update_norm")

Curve = list[tuple[int, float]]


def _curves(path: str) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for entry in logs.entries(path, _MOST_POINTS):
        for name, value in entry.items():
            if name != "step" and value is not None:
                curves.setdefault(name, []).append((entry["step"], value))
    return curves


def draw_curves(folder: RunFolder) -> None:
    path = folder.file(run_folder.CURVES)
    training, evaluation = (_curves(folder.file(name)) for name in (run_folder.METRICS, run_folder.EVALUATIONS))
    if not training or (files.exists(path) and _SIGNATURE.encode() not in files.read(path)[:200]):
        return
    logger = logging.getLogger("matplotlib")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it talks of its font cache as it loads
    try:
        from matplotlib.figure import Figure
    finally:
        logger.setLevel(level)

    names = [*dict.fromkeys([*(name for name in training if name.endswith("loss")), *evaluation])]
    names = [*names[: _MOST_PANELS - len(_ALSO_DRAWN)], *_ALSO_DRAWN]
    rows = math.ceil(len(names) / _COLUMNS)
    figure = Figure((3.4 * _COLUMNS, 2.6 * rows))
    figure.subplots_adjust(0.06, 0.18 / rows, 0.98, 1 - 0.12 / rows, 0.3, 0.45)
    for place, name in enumerate(names, 1):
        panel = figure.add_subplot(rows, _COLUMNS, place, xlabel="step")
        panel.set_title(name, parse_math=False, y=1)
        for label, curves, style in (("training", training, "C0-"), ("evaluation", evaluation, "C1o-")):
            if name in curves:
                panel.plot(*zip(*curves[name], strict=True), style, label=label, linewidth=1, markersize=3)
        panel.locator_params(nbins=4)
        if name in training and name in evaluation:
            panel.legend(loc="upper right")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=90, metadata={"Software": _SIGNATURE})
    files.write(path, picture.getvalue())
