"""Starts a model from a source's weights."""

import re
from collections.abc import Callable, Iterable, Sequence

from mtf_bert.compat import tf
from mtf_bert.messages import UserError, say
from mtf_bert.weights.source import Source


def _summarise(names: Iterable[str]) -> str:
    """Variables by the layer that they belong to, with all blocks as one."""
    layers = list(dict.fromkeys(re.sub(r"(?<=[_.])\d+(?=[/.])", "*", re.sub(r"[/.]\w+$", "", name)) for name in names))
    return ", ".join(layers[:12]) + (", ..." if len(layers) > 12 else "") if layers else "none"


def weight_loader(source: Source, variables: Sequence[tf.Variable]) -> Callable[[tf.Session], None]:
    """Check `source` against the master `variables` now; the result loads it into a session."""
    stored = source.tensors()
    by_name = {var.op.name: var for var in variables}
    loaded = [name for name in by_name if name in stored]
    if not any("/encoder/" in name for name in loaded):
        raise UserError(f"nothing in {source.name} matches this model's encoder. It holds {_summarise(stored)}.")
    for name in loaded:
        if list(stored[name].shape) != by_name[name].shape.as_list():
            raise UserError(
                f"{name} has shape {list(stored[name].shape)} in {source.name} and {by_name[name].shape.as_list()} "
                "in this model. Use the source's own config."
            )

    def load(session: tf.Session) -> None:
        for name in loaded:  # fed, since a constant in the graph would count against its 2 GB limit
            initializer = by_name[name].initializer
            session.run(initializer, {initializer.inputs[1]: stored[name].read()})
        new, unused = [name for name in by_name if name not in stored], sorted(set(stored) - set(by_name))
        say(f"Loaded {len(loaded)} variables from {source.name}.")
        say(f"  {len(new)} new: {_summarise(new)}\n  {len(unused)} unused: {_summarise(unused)}")

    return load
