"""What we tell the user: errors, warnings and notes."""

import contextlib
import difflib
import signal
import sys
import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TextIO

OUT_OF_MEMORY_FIX = "Try a smaller batch, --num_accumulation_steps or --recompute, or split the model further."
RESUME_FIX = "Run the same command again, on every machine: it resumes from the last checkpoint."
COMMAND_LINE: ContextVar[Sequence[str]] = ContextVar("command_line", default=())
"""The command that is running, for messages that repeat it. Empty in a user's own program."""
_DIRECTION_OVERRIDES = "\u202a\u202b\u202d\u202e\u2066\u2067\u2068"


class UserError(ValueError):
    """Reports a mistake that the user can fix.

    The message names the cause and the fix. Commands print it without a traceback.
    """

    exit_code = 1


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


def _write(line: str, file: TextIO) -> None:
    from tqdm import tqdm  # late, since the runtime is used where only JAX and NumPy are installed

    tqdm.write(line, file=file)


def say(message: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # which may lack the letters of a label or a path
    _write(message.encode(encoding, "backslashreplace").decode(encoding), sys.stdout)
    sys.stdout.flush()


_warned: list[set[str]] = []


def _write_once(line: str) -> None:
    if not (_warned and line in _warned[-1]):
        _write(line, sys.stderr)
    for given in _warned:
        given.add(line)


def warn(message: str) -> None:
    _write_once(f"warning: {message}")


def note(message: str) -> None:
    """Tells of something that needs no action. It goes to standard error, since standard output may hold results."""
    _write_once(f"note: {message}")


@contextlib.contextmanager
def each_warning_once() -> Iterator[None]:
    """Drops repeated warnings, for a job that reads its input twice."""
    _warned.append(set())
    try:
        yield
    finally:
        _warned.pop()


class _PlainLines:
    """Writes each redraw of a progress bar as a line of its own."""

    def __init__(self) -> None:
        self._last = ""

    def write(self, text: str) -> None:
        if (line := text.strip()) and line != self._last:
            self._last = line
            print(line, file=sys.stderr, flush=True)


def progress_bar(description: str, total: int, **options: Any) -> Any:
    """Returns a `tqdm` bar on standard error. In a pipe or a file, it writes a plain line every ten seconds."""
    from tqdm import tqdm

    if sys.stderr.isatty():
        return tqdm(desc=description, total=total, file=sys.stderr, mininterval=0.5, **options)
    line = "{desc} {n_fmt}/{total_fmt}, {elapsed}, {remaining} left{postfix}"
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
