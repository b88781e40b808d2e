"""What we tell the user: errors, warnings and notes."""

import contextlib
import difflib
import io
import logging
import math
import re
import signal
import sys
import unicodedata
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

OUT_OF_MEMORY_FIX = "Try a smaller batch, --num_accumulation_steps or --recompute, or split the model further."
RESUME_FIX = "Run the same command again, on every machine: it resumes from the last checkpoint."
COMMAND_LINE: ContextVar[Sequence[str]] = ContextVar("command_line", default=())
"""The command that is running, for messages that repeat it. Empty in a user's own program."""
LOGGER = logging.getLogger("mtf_bert")
KEYWORDS: dict[str, Any] = {}
"""The choices, or else the type, of each setting that has been declared."""
_FLAG = re.compile(
    r"`[^`\n]*`|\bmtf-bert [a-z-]+ [A-Z-][^\n]*|(?<!\w)'[^'\n]*'"
    r"|(?<![^\s(])--(?P<name>[a-z][a-z0-9_]*)(?P<value> \w+(?:[.-]\d+)*)?"
)
_DIRECTION_OVERRIDES = "\u202a\u202b\u202d\u202e\u2066\u2067\u2068"


@dataclass
class _Audience:
    is_command: bool = False
    forward: Callable[[int, str, bool], None] | None = None


_audience = _Audience()
_warned = ContextVar[Sequence[tuple[set[str], Callable[[str], str]]]]("warned", default=())


class UserError(ValueError):
    """Reports a mistake that the user can fix.

    The message names the cause and the fix. Commands print it without a traceback.
    """

    exit_code = 1

    def __init__(self, message: str) -> None:
        super().__init__(_for_its_reader(message))


class DeviceLost(UserError):
    """A process or a TPU is gone. Running the same command again resumes, so a scheduler may do just that."""

    exit_code = 75  # EX_TEMPFAIL


class ExchangeFailed(DeviceLost):
    """A collective failed, which it does when a process has gone, or could never be reached."""

    def __init__(self, cause: str, is_first: bool = False) -> None:
        super().__init__(f"an exchange between the devices failed ({cause}).")
        self.is_first = is_first


class Stopped(KeyboardInterrupt):
    """Ctrl-C, once the run has been saved."""


def stop_by(number: int) -> BaseException:
    """Returns the exception that ends a command with that signal's usual exit code."""
    return Stopped() if number == signal.SIGINT else SystemExit(128 + number)


def error_with_code(message: str, exit_code: int) -> UserError:
    """Rebuilds the error of another process."""
    error = DeviceLost(message) if exit_code == DeviceLost.exit_code else UserError(message)
    error.exit_code = exit_code
    return error


def is_command() -> bool:
    return _audience.is_command


@contextlib.contextmanager
def as_command(value: bool = True) -> Iterator[None]:
    """A command's messages name flags, and are printed. In a user's program they name keywords, and are logged."""
    before, _audience.is_command = _audience.is_command, value
    try:
        yield
    finally:
        _audience.is_command = before


def _as_keyword(found: re.Match[str]) -> str:
    name, value = found["name"], found["value"]
    if name not in KEYWORDS and KEYWORDS.get(name.removeprefix("no")) is bool:
        return f"{name.removeprefix('no')}=False{value or ''}"
    if name not in KEYWORDS:
        return found[0]
    values = KEYWORDS[name]
    if value and values in (int, float) and re.fullmatch(r" [0-9][0-9.e-]*", value):
        return f"{name}={value.strip()}"
    if value and isinstance(values, tuple) and value.strip() in values:
        return f"{name}={value.strip()!r}"
    return name + (value or "")


def _for_its_reader(message: str) -> str:
    """Returns the message with each flag as Python's keyword, but for those in commands and in quoted text."""
    if _audience.is_command:
        return message
    return _FLAG.sub(lambda found: _as_keyword(found) if found["name"] else found[0], message)


def _print(level: int, message: str, is_result: bool) -> None:
    from tqdm import tqdm  # late, since the runtime is used where only JAX and NumPy are installed

    if is_result:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # which may lack the letters of a label or a path
        tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding), file=sys.stdout)
        sys.stdout.flush()
    else:
        tqdm.write(f"{'warning' if level >= logging.WARNING else 'note'}: {message}", file=sys.stderr)


class _Console(logging.Handler):
    """Prints a message, unless a handler of the user's already does."""

    def emit(self, record: logging.LogRecord) -> None:
        others = [*LOGGER.handlers, *(logging.root.handlers if LOGGER.propagate else ())]
        consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        if not any(getattr(each, "stream", each) in consoles for each in others):
            _print(record.levelno, record.getMessage(), getattr(record, "is_result", False))


LOGGER.addHandler(_Console())
LOGGER.setLevel(LOGGER.level or logging.INFO)


def emit(level: int, message: str, is_result: bool = False) -> None:
    if _audience.forward:
        _audience.forward(level, message, is_result)
    elif _audience.is_command:
        _print(level, message, is_result)
    else:
        LOGGER.log(level, "%s", _for_its_reader(message), extra={"is_result": is_result})


def send_to(forward: Callable[[int, str, bool], None], shows_progress: bool) -> None:
    """Has another process `emit` this one's messages."""
    _audience.forward = forward
    LOGGER.setLevel(logging.INFO if shows_progress else logging.WARNING)


def shows_progress() -> bool:
    return _audience.is_command or LOGGER.isEnabledFor(logging.INFO)


def say(message: str) -> None:
    emit(logging.INFO, message, True)


def _emit_once(level: int, message: str) -> None:
    scopes = _warned.get()
    if not any(key(message) in given for given, key in scopes):
        emit(level, message)
    for given, key in scopes:
        given.add(key(message))


def warn(message: str) -> None:
    _emit_once(logging.WARNING, message)


def note(message: str) -> None:
    """Tells of something that needs no action. It goes to standard error, since standard output may hold results."""
    _emit_once(logging.INFO, message)


@contextlib.contextmanager
def each_warning_once(given: set[str] | None = None, key: Callable[[str], str] = str) -> Iterator[None]:
    """Drops repeated warnings. `given` has the `key` of each one so far, if they are to be kept for longer."""
    token = _warned.set((*_warned.get(), (set() if given is None else given, key)))
    try:
        yield
    finally:
        _warned.reset(token)


class _PlainLines:
    """Writes each redraw of a progress bar as a line of its own."""

    def __init__(self) -> None:
        self._last = ""

    def write(self, text: str) -> None:
        if (line := text.strip()) and line != self._last:
            self._last = line
            print(line, file=sys.stderr, flush=True)


def progress_bar(description: str, total: int | None, **options: Any) -> Any:
    """Returns a `tqdm` bar on standard error. In a pipe or a file, it writes a plain line every ten seconds."""
    from tqdm import tqdm

    if not shows_progress():
        return tqdm(desc=description, total=total, file=io.StringIO(), mininterval=math.inf, **options)
    if sys.stderr.isatty():
        return tqdm(desc=description, total=total, file=sys.stderr, mininterval=0.5, **options)
    line = "{desc} {n_fmt}/{total_fmt}, {elapsed}, {remaining} left{postfix}"
    if total is None:
        line = "{desc} {n_fmt}, {elapsed}"
    options |= {"bar_format": line, "file": _PlainLines(), "mininterval": 10, "miniters": 1, "position": 0}
    return tqdm(desc=description, total=total, **options)


def printable(text: str, limit: int = 40) -> str:
    """Returns the user's text cut short, with escapes for the characters that would control a terminal."""

    def shown(letter: str) -> str:
        is_control = unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") or letter in _DIRECTION_OVERRIDES
        return ascii(letter)[1:-1] if is_control else letter

    return "".join(map(shown, text[:limit])) + ("..." if len(text) > limit else "")


def aligned(rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> str:
    """Returns a table, with the columns whose numbers are in `left` flush left and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(cell.ljust(widths[n]) if n in left else cell.rjust(widths[n]) for n, cell in enumerate(row))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the closest choice, with a leading space, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower()[:100], by_lower_case, n=1)
    return f" Did you mean '{prefix}{printable(by_lower_case[close[0]], 200)}'?" if close else ""


def quote(value: object, limit: int = 80) -> str:
    """The user's own value, escaped and cut short, for use in a message."""
    if isinstance(value, list | dict):  # YAML aliases can make these vast
        return "a list" if isinstance(value, list) else "a mapping"
    text = repr(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit + 2 else text[:limit] + "..."
