"""TensorFlow's errors about the user's files and machine, as short messages."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from mtf_bert.compat import tf
from mtf_bert.data.remote_records import UNREADABLE
from mtf_bert.data.tfrecord import first_damage
from mtf_bert.messages import OUT_OF_MEMORY_FIX, UserError
from mtf_bert.ops.lookup import BAD_INPUT, BAD_INPUT_FIX


def not_in_checkpoint(name: str) -> UserError:
    return UserError(
        f"the run's checkpoint has no {name}, so it was made for another task. "
        "Choose another --output_dir, and pass this one as --init_checkpoint."
    )


@contextlib.contextmanager
def plain_errors(record_paths: Sequence[str] = ()) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if found := re.search(f"{BAD_INPUT}(.*?\\.)\\]", error.message):
            raise UserError(f"{found[1]} {BAD_INPUT_FIX}") from None
        if found := re.search(f"{UNREADABLE}(.*)", error.message):
            raise UserError(found[1]) from None
        lines = re.sub(r"\{\{.*?\}\}|Error in user-defined function.*?: ", "", error.message).strip().splitlines()
        cause = next((line for line in reversed(lines) if "Restoring" not in line and line[:1].isalnum()), "")
        cause = lines[0].strip() if lines and "Restoring" not in lines[0] else cause
        if full := re.search("No space left|quota exceeded|File too large", error.message):
            raise UserError(
                f"can't write to the run folder ({full[0].lower()}). Free some disk space, and run the same command "
                "again: the last checkpoint is whole."
            ) from None
        if isinstance(error, tf.errors.DataLossError):
            damage = first_damage(record_paths) if "record" in error.message else None
            raise UserError(damage or f"a checkpoint or a record file is damaged ({cause}). Copy it again.") from None
        if isinstance(error, tf.errors.ResourceExhaustedError):
            raise UserError(f"out of memory ({cause}). {OUT_OF_MEMORY_FIX}") from None
        if missing := re.search(r"Key (\S+) not found in checkpoint", error.message):
            raise not_in_checkpoint(missing[1]) from None
        if isinstance(error, tf.errors.NotFoundError | tf.errors.PermissionDeniedError):
            raise UserError(f"can't use a file ({cause}). Every machine must be able to reach it.") from None
        if "Key:" in error.message or "Could not parse example" in error.message:
            raise UserError(f"a record is not like the others ({cause}). Build all records the same way.") from None
        raise
