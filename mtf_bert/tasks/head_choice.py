"""Chooses a task's head: the one that its data asks for, or the source's. No TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mtf_bert.config.finetuning import TaskSettings
from mtf_bert.config.heads import Head
from mtf_bert.config.variable_names import head_scope
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError, warn
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.registry import head_kinds
from mtf_bert.weights.source import Source


def _order_asked(head: Head, asked: Sequence[str]) -> list[int]:
    """Returns, for each output, the source's output of that name. A name never moves to another output's weights."""
    places = {label.casefold(): place for place, label in enumerate(head.labels)}
    found = [places.get(label.casefold()) for label in asked]
    if len(asked) != len(head.labels) or all(place in (None, own) for own, place in enumerate(found)):
        return []
    if None in found or len(set(found)) < len(found):
        raise UserError(
            f"--labels moves some of the source's labels ({', '.join(head.labels[:20])}) and renames others. "
            "Give its own names in any order, or new names in its order."
        )
    return [places[label.casefold()] for label in asked]


def _with_real_names(head: Head, wanted: Head | None, settings: TaskSettings) -> Head:
    """Names the head's outputs from --labels or the data, since some formats only number a head's outputs."""
    count = len(head.labels)
    if settings.labels:
        return replace(head, labels=settings.labels) if len(settings.labels) == count else head
    is_numbered = [label.removeprefix("LABEL_") for label in head.labels] == list(map(str, range(count)))
    if not (is_numbered and wanted and len(wanted.labels) == count > 1 and wanted.labels != head.labels):
        return head
    if wanted.labels[0] != "0":
        if count > 2 and head.labels[0] != "0":  # only Google's scripts, which use bare numbers, share our order
            raise UserError(f"the source does not name its {count} labels. Give them in its order, with --labels.")
        warn(f"the source does not name its labels. Taking them as {', '.join(wanted.labels)}; --labels changes that.")
    return replace(head, labels=wanted.labels)


def _is_marked(wanted: Head, settings: TaskSettings) -> bool:
    """Says whether the data marks its labels by position, and --labels names each."""
    return wanted.labels == tuple(f"LABEL_{number}" for number in range(len(settings.labels)))


def with_head(kind: TaskKind, problem: Problem, source: Source | None, is_resumed: bool) -> tuple[Problem, Head]:
    """Keeps the source's head, with its order of labels, where it predicts the same thing."""
    wanted, order = kind.head_for(problem), list[int]()
    declared = tuple(problem.label_names)
    if wanted and set(wanted.labels) <= set(declared) and len({x.casefold() for x in declared}) == len(declared) > 1:
        wanted = replace(wanted, labels=declared)
    kinds = (wanted.kind,) if wanted else head_kinds(kind)
    stored = {
        name: head for name, head in (kind.heads.heads_in(source) if source else {}).items() if head.kind in kinds
    }
    name = problem.name if problem.name in stored or len(stored) != 1 else next(iter(stored))
    head = stored.get(name)
    if is_resumed and (head is None or (name != problem.name and problem.train)):
        raise UserError(
            f"the run has no {kinds[0]} head named '{problem.name}'. Choose another --output_dir, and pass this one "
            "as --init_checkpoint."
        )
    if head is None and not problem.train:
        raise UserError(f"there is no trained {kinds[0]} head to use. Train one, or give one with --init_checkpoint.")
    if head and not is_resumed:
        order = _order_asked(head, problem.settings.labels)
        head = _with_real_names(head, wanted, problem.settings)
        if head.threshold and problem.train:  # it suited the source's weights
            head = replace(head, threshold=None)
        elif head.threshold and order and head.kind == "classification":
            head = replace(head, threshold=1 - head.threshold)
    if wanted and problem.settings.labels and (not head or _is_marked(wanted, problem.settings)):
        wanted = replace(wanted, labels=problem.settings.labels)
    if head and wanted:
        head = kind.heads.reuse(head, wanted, bool(problem.train)) or (head if is_resumed else None)
    chosen = head or wanted
    assert chosen
    chosen, own_name = kind.heads.as_asked(chosen, problem.settings), name if is_resumed else problem.name
    return replace(
        problem, name=own_name, head=chosen, head_in_source=name if head else None, order_in_source=order
    ), chosen


def _reordered(stored: Stored, order: Sequence[int]) -> Stored:
    return (
        stored.changed(stored.shape, lambda x: x[..., order])
        if order and stored.shape[-1:] == (len(order),)
        else stored
    )


def with_heads_of(source: Source, problems: Sequence[Problem]) -> Source:
    """Returns the source with its heads renamed for the tasks that keep them. Its other heads go unused."""

    def tensors() -> Mapping[str, Stored]:
        stored = source.tensors()
        kept = {
            head_scope(problem.name) + name.removeprefix(head_scope(problem.head_in_source)): (name, problem)
            for problem in problems
            for name in stored
            if problem.head_in_source and name.startswith(f"{head_scope(problem.head_in_source)}/")
        }
        taken = tuple(f"{head_scope(problem.name)}/" for problem in problems if problem.head)
        others = {name: each for name, each in stored.items() if name not in {old for old, _ in kept.values()}}
        return {
            **{f"earlier_{name}" if name.startswith(taken) else name: each for name, each in others.items()},
            **{new: _reordered(stored[old], problem.order_in_source) for new, (old, problem) in kept.items()},
        }

    return replace(source, tensors=tensors)
