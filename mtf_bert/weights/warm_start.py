"""Starts a model from the weights of its sources."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtf_bert.compat import tf
from mtf_bert.config.extra_encoder import ExtraEncoder
from mtf_bert.config.variable_names import MAIN_ENCODER
from mtf_bert.config.weight_record import Part, Weight
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError
from mtf_bert.weights.finding import open_source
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


def feed(
    session: tf.Session, variables: Mapping[str, tf.Variable], readers: Mapping[str, Callable[[], np.ndarray]]
) -> None:
    """Sets variables by feeding: a constant would count against the graph's limit of 2 GB."""
    for portion in in_portions({name: variables[name].shape.as_list() for name in readers}):
        initializers = {name: variables[name].initializer for name in portion}
        session.run(
            list(initializers.values()), {each.inputs[1]: readers[name]() for name, each in initializers.items()}
        )


class WantedWeights(NamedTuple):
    """A model's master variables, each under its name in a source."""

    variables: Mapping[str, tf.Variable]
    required: Collection[str]
    state: Mapping[str, tf.Variable] = {}
    """The optimizer's, which a source may have."""
    extra_encoders: Sequence[tuple[ExtraEncoder, Sequence[Weight]]] = ()
    is_for_training: bool = False
    frozen: Collection[str] = ()
    """Those that always come from LoRA's base, and that no checkpoint holds."""

    def without_graph(self) -> "WantedWeights":
        """Keeps only the variables' shapes, which is enough for all but `feed`."""
        variables, state = (
            {name: tf.TensorSpec(var.shape) for name, var in each.items()} for each in (self.variables, self.state)
        )
        return self._replace(variables=variables, state=state)


def _check_shapes(
    source: str, stored: Mapping[str, Stored], variables: Mapping[str, tf.Variable], sized_by: str
) -> None:
    for name in stored.keys() & variables:
        if list(stored[name].shape) != variables[name].shape.as_list():
            raise UserError(
                f"{name} has shape {list(stored[name].shape)} in {source} and "
                f"{variables[name].shape.as_list()} in this model. Use the source's own {sized_by}."
            )


def _from_own_source(encoder: ExtraEncoder, weights: Sequence[Weight]) -> dict[str, Stored]:
    """Returns its source's weights under its own scope. A frozen encoder needs them all, with its heads'."""
    assert encoder.source
    tensors = open_source(encoder.source, encoder.config).tensors()
    stored = {f"{encoder.scope}/{name.removeprefix(f'{MAIN_ENCODER}/')}": each for name, each in tensors.items()}
    needed = [x.name for x in weights if x.place.is_in_encoder or (encoder.is_frozen and x.place.part is Part.HEAD)]
    if missing := [name for name in needed if name not in stored]:
        raise UserError(f"{encoder.source} has no weights for {summarise(missing)}, which would be random.")
    return stored


@dataclass(frozen=True)
class WarmStart:
    name: str
    stored: Mapping[str, Stored]
    variables: Mapping[str, tf.Variable]

    @classmethod
    def checked(cls, source: Source | None, wanted: WantedWeights) -> "WarmStart":
        """Training takes an extra encoder from its own source. Later, the run's checkpoint has it."""
        variables, stored = dict(wanted.variables), dict(source.tensors()) if source else {}
        names = [source.name] if source else []
        if source and stored.keys().isdisjoint(variables):
            raise UserError(f"nothing in {source.name} matches this model's encoder. It holds {summarise(stored)}.")
        for encoder, weights in wanted.extra_encoders:
            own, where = {each.name: variables[each.name] for each in weights}, source.name if source else ""
            if encoder.source and own and (wanted.is_for_training or stored.keys().isdisjoint(own)):
                stored = {name: each for name, each in stored.items() if name not in own}
                stored |= _from_own_source(encoder, weights)
                names.append(where := encoder.source)
            _check_shapes(where, stored, own, encoder.size_flag or "config")
        if source:
            if missing := [name for name in variables if name in wanted.required and name not in stored]:
                hint = " Pass --nonext_sentence." if "seq_relationship" in missing[-1] else ""
                raise UserError(f"{source.name} has no weights for {summarise(missing)}, which would be random.{hint}")
            if source.has_training_state:
                variables |= wanted.state
            _check_shapes(source.name, stored, variables, "config")
        return cls(" and ".join(names), stored, variables)

    @property
    def loaded(self) -> dict[str, Stored]:
        """Those of the source's tensors that the model takes."""
        return {name: self.stored[name] for name in self.variables if name in self.stored}

    def report(self) -> str:
        new = [name for name in self.variables if name not in self.stored]
        unused = sorted(self.stored.keys() - self.variables)
        return (
            f"Loaded {len(self.variables) - len(new)} variables from {self.name}.\n"
            f"  {len(new)} new: {summarise(new)}\n  {len(unused)} unused: {summarise(unused)}"
        )
