"""Starts a model from a source's weights."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mtf_bert.compat import tf
from mtf_bert.config.shapes import POOLER
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError
from mtf_bert.weights.source import Source, summarise

_FEWEST_VALUES_A_PORTION, _PORTIONS = 1 << 23, 16


def in_portions(shapes: Mapping[str, Sequence[int]]) -> list[list[str]]:
    """Returns groups that are small enough to hold twice, and few: each call to a session walks the whole graph."""
    portions: list[list[str]] = []
    room, size = 0, max(_FEWEST_VALUES_A_PORTION, sum(map(math.prod, shapes.values())) // _PORTIONS)
    for name, shape in shapes.items():
        if math.prod(shape) > room or not portions:
            portions.append([])
            room = size
        portions[-1].append(name)
        room -= math.prod(shape)
    return portions


class Wanted(NamedTuple):
    """A model's master variables, each under its name in a source."""

    variables: Mapping[str, tf.Variable]
    required: Collection[str]
    state: Mapping[str, tf.Variable]

    def without_graph(self) -> "Wanted":
        """Keeps only the variables' shapes, which is enough for all but `WarmStart.load`."""
        variables, state = (
            {name: tf.TensorSpec(var.shape) for name, var in each.items()} for each in (self.variables, self.state)
        )
        return Wanted(variables, self.required, state)


@dataclass(frozen=True)
class WarmStart:
    name: str
    stored: Mapping[str, Stored]
    variables: Mapping[str, tf.Variable]

    @classmethod
    def checked(
        cls,
        source: Source,
        variables: Mapping[str, tf.Variable],
        required: Collection[str],
        state: Mapping[str, tf.Variable] | None = None,
    ) -> "WarmStart":
        """The source must have the `required` master variables, and the whole encoder. It may have the `state`."""
        by_name = dict(variables)
        stored = source.tensors()
        if not any("/encoder/" in name for name in stored.keys() & by_name):
            raise UserError(f"nothing in {source.name} matches this model's encoder. It holds {summarise(stored)}.")
        new = [name for name in by_name if name not in stored]
        if missing := [name for name in new if name in required or re.match(f"(?!{POOLER})bert/", name)]:
            hint = " Pass --nonext_sentence." if "seq_relationship" in missing[-1] else ""
            raise UserError(f"{source.name} has no weights for {summarise(missing)}, which would be random.{hint}")
        if state and source.has_training_state:
            by_name |= state
        for name in stored.keys() & by_name:
            if list(stored[name].shape) != by_name[name].shape.as_list():
                scope = name.partition("/")[0]
                what = f"--{scope}_hidden_size" if scope in ("generator", "teacher") else "config"
                raise UserError(
                    f"{name} has shape {list(stored[name].shape)} in {source.name} and "
                    f"{by_name[name].shape.as_list()} in this model. Use the source's own {what}."
                )
        return cls(source.name, stored, by_name)

    @property
    def loaded(self) -> dict[str, Stored]:
        """Those of the source's tensors that the model takes."""
        return {name: self.stored[name] for name in self.variables if name in self.stored}

    def load(self, session: tf.Session) -> None:
        """By feeding: a constant would count against the graph's limit of 2 GB."""
        for portion in in_portions({name: each.shape for name, each in self.loaded.items()}):
            initializers = {name: self.variables[name].initializer for name in portion}
            values = {each.inputs[1]: self.stored[name].read() for name, each in initializers.items()}
            session.run(list(initializers.values()), values)

    def report(self) -> str:
        new = [name for name in self.variables if name not in self.stored]
        unused = sorted(self.stored.keys() - self.variables)
        return (
            f"Loaded {len(self.variables) - len(new)} variables from {self.name}.\n"
            f"  {len(new)} new: {summarise(new)}\n  {len(unused)} unused: {summarise(unused)}"
        )
