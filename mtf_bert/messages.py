"""What we tell the user: errors, warnings and notes."""

import difflib
import sys
from collections.abc import Iterable

from tqdm import tqdm


class UserError(ValueError):
    """A mistake that the user can fix. The message names the cause and the fix; commands print it bare."""

    exit_code = 1


class DeviceLost(UserError):
    """A worker or a TPU is gone. Running the same command again resumes, so a scheduler may do just that."""

    exit_code = 75  # EX_TEMPFAIL


class Stopped(KeyboardInterrupt):
    """Ctrl-C, once the run has been saved."""


def say(message: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # which may lack the letters of a label or a path
    tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding), file=sys.stdout)
    sys.stdout.flush()


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the closest choice, with a leading space, or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower()[:100], by_lower_case, n=1)
    return f" Did you mean '{prefix}{by_lower_case[close[0]]}'?" if close else ""


def quote(value: object, limit: int = 80) -> str:
    """The user's own value, escaped and cut short, for use in a message."""
    if isinstance(value, list | dict):  # YAML aliases can make these vast
        return "a list" if isinstance(value, list) else "a mapping"
    text = repr(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit + 2 else text[:limit] + "..."
