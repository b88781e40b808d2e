"""Makes and saves a run's pictures, without pyplot's global state."""

import io
import logging
import warnings
from typing import Any

from mtf_bert.storage import files

PLAIN_TEXT = {"parse_math": False, "usetex": False}
"""Matplotlib would otherwise read what stands between two dollar signs as mathematics."""
_SIGNATURE = "mtf-bert"


def is_someone_elses(path: str) -> bool:
    return files.exists(path) and _SIGNATURE.encode() not in files.read(path)[:200]


def new_figure(width: float, height: float) -> Any:
    logger = logging.getLogger("matplotlib")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it talks of its font cache as it loads
    try:
        from matplotlib.figure import Figure
    finally:
        logger.setLevel(level)
    return Figure((width, height))


def can_draw(text: str) -> bool:
    """Says whether the font has all these letters. It is for after `new_figure`."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return all(font.get_char_index(ord(letter)) for letter in text)


def save_figure(figure: Any, path: str, **options: Any) -> None:
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(picture, format="png", dpi=90, metadata={"Software": _SIGNATURE}, **options)
    files.write(path, picture.getvalue())
