"""Entry points."""

import atexit
import errno
import gc
import os
import sys
from collections.abc import Callable, Sequence

from mtf_bert import __version__, process
from mtf_bert.cli.definitions import SCRIPTS, SUBCOMMANDS, Command
from mtf_bert.cli.flags import parse_flags
from mtf_bert.cli.help import help_text
from mtf_bert.cli.streams import checked_output, outliving_its_reader
from mtf_bert.messages import COMMAND_LINE, DeviceLost, Stopped, UserError, as_command, quote, suggest

_INTERRUPTED = 130


def _invoke(name: str, command: Command, arguments: Sequence[str]) -> None:
    usage = " ".join([name, *command.words, "[flags]"])
    if {"-h", "--help"} & set(arguments):
        print(help_text(usage, command.summary, command.example, command.settings, command.first.split()))
        return
    given, words = parse_flags(command.settings, arguments)
    required = sum(not word.startswith("[") for word in command.words)
    if len(words) < required or len(words) > required == len(command.words):
        problem = f"unexpected {quote(words[required])}" if words[required:] else "too few arguments"
        raise UserError(f"{problem}. Usage: {usage}, where each flag is --name value.")
    if str(given.get("verbose_logging")).lower() == "true":
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0")
    token = COMMAND_LINE.set([*name.split(), *arguments])
    try:
        command.run(*words, **given)
    finally:
        COMMAND_LINE.reset(token)


def overview() -> str:
    lines = ["usage: mtf-bert COMMAND [flags]", "", "Example:", f"  {SUBCOMMANDS['finetune'].example}"]
    for topic in dict.fromkeys(command.topic for command in SUBCOMMANDS.values()):
        own = (f"  {name:<16}{command.summary}" for name, command in SUBCOMMANDS.items() if command.topic == topic)
        lines += ["", f"{topic}:", *own]
    lines += ["", "Commands of their own:", *(f"  {name:<27}{command.summary}" for name, command in SCRIPTS.items())]
    return "\n".join([*lines, "", "Each has its own --help."])


def _dispatch(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(overview())
    elif arguments[0] == "--version":
        print(f"mtf-bert {__version__}")
    elif command := (SUBCOMMANDS | SCRIPTS).get(arguments[0]):
        _invoke(f"mtf-bert {arguments[0]}", command, arguments[1:])
    else:
        raise UserError(f"unknown command {quote(arguments[0])}.{suggest(arguments[0], SUBCOMMANDS)} See --help.")


def _with_notes(message: str, error: Exception) -> str:
    return "\n".join([message, *getattr(error, "__notes__", ())])


def _exit_code(action: Callable[[], None]) -> int:
    try:
        with as_command(), checked_output():
            action()
    except UserError as error:
        message, code = _with_notes(str(error), error), error.exit_code
    except BrokenPipeError:  # as after `| head`
        return 1
    except OSError as error:
        message, code = f"{error.filename}: {error.strerror}." if error.filename else f"{error}.", 1
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message += " Free some disk space"
            message += "." if hasattr(error, "__notes__") else ", and run the same command again."
        message = _with_notes(message, error)
    except Stopped:
        message, code = "", _INTERRUPTED
    except KeyboardInterrupt:
        message, code = "interrupted.", _INTERRUPTED
    else:
        return 0
    if message:
        with outliving_its_reader():
            print("error: " + message.replace("\n", "\n       "), file=sys.stderr, flush=True)
    if code == DeviceLost.exit_code and "tensorflow" in sys.modules:
        os._exit(code)  # calls to a frozen TPU never return, and TensorFlow would wait for them at exit
    return code


def _as_whole_process(action: Callable[[], None]) -> int:
    """Takes shortcuts that a program which calls the library might mind."""
    gc.set_threshold(process.ALLOCATIONS_A_COLLECTION)
    atexit.register(gc.freeze)  # or the interpreter would take a graph apart, object by object, as it exits
    process.UNNEEDED_IMPORTS.extend(["jax", "pandas", "scipy"])
    return _exit_code(action)


def mtf_bert(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        return _as_whole_process(lambda: _dispatch(sys.argv[1:]))
    return _exit_code(lambda: _dispatch(arguments))


def _script(name: str) -> Callable[[], int]:
    return lambda: _as_whole_process(lambda: _invoke(name, SCRIPTS[name], sys.argv[1:]))


run_classifier = _script("run_classifier")
run_squad = _script("run_squad")
run_pretraining = _script("run_pretraining")
build_pretraining_dataset = _script("build_pretraining_dataset")

if __name__ == "__main__":
    sys.exit(mtf_bert())
