"""The student's first weights: some of the teacher's blocks, or another source."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.distillation.teacher import Teacher
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError, say
from mtf_bert.run_setup.request import Request
from mtf_bert.run_setup.resolution import open_weights
from mtf_bert.weights.finding import with_vocabulary
from mtf_bert.weights.length import with_asked_length
from mtf_bert.weights.source import Source

_BLOCK = re.compile(r"(?<=/block_)\d+(?=/)")


def kept_blocks(teacher: Teacher, count: int) -> list[int]:
    """Returns the last block of each of `count` equal groups, or else blocks evenly spaced from the first.

    A head's student learns more from the later blocks, and an embedder's from the first. With norms before the layers,
    nothing brings the embeddings to the later states' scale, so the first block stays. So does one with a convolution.
    """
    config, total = teacher.source.config, teacher.source.config.num_blocks
    if teacher.head.kind == "embedding" or config.residual_structure == "direct" or config.convolution_size:
        return np.linspace(0, total - 1, count).astype(int).tolist()
    return [(group + 1) * total // count - 1 for group in range(count)]


def with_blocks(source: Source, kept: list[int]) -> Source:
    """Returns the model with only these blocks. Each keeps its kind of attention."""

    def tensors() -> dict[str, Stored]:
        found = {}
        for name, stored in source.tensors().items():
            block = _BLOCK.search(name)
            if not block:
                found[name] = stored
            elif int(block[0]) in kept:
                found[_BLOCK.sub(str(kept.index(int(block[0]))), name)] = stored
        return found

    pattern = source.config.attention_pattern
    if pattern[1:]:
        pattern = tuple(pattern[block % len(pattern)] for block in kept)
    config = source.config.replace(num_blocks=len(kept), attention_pattern=pattern)
    return replace(source, config=config, tensors=tensors, adapter=None)


def _cut_teacher(teacher: Teacher, settings: Any) -> Source:
    if settings.lora:
        raise UserError("a run with LoRA stores only adapters, so its student must exist. Give --init_checkpoint.")
    total = teacher.source.config.num_blocks
    if (count := settings.keep_blocks or max(total // 2, 1)) >= total:
        raise UserError(
            f"the teacher has {total} block{'s' if total > 1 else ''}, so a student with {count} is no smaller. "
            "Lower --keep_blocks, or give a student with --init_checkpoint."
        )
    kept = kept_blocks(teacher, count)
    say(f"The student starts from {count} of the teacher's {total} blocks: {', '.join(map(str, kept))}.")
    return with_vocabulary(with_blocks(teacher.source, kept), None, settings.do_lower_case, settings.strip_accents)


def _is_cut(settings: Any) -> bool:
    return not (settings.init_checkpoint or (settings.bert_config_file and not settings.keep_blocks))


def with_word_table_frozen(run: Request[Any], teacher: Teacher | None) -> Request[Any]:
    """A head's student that is cut from its teacher comes nearer to it so, and its steps are quicker."""
    if run.saved_step or not teacher or teacher.head.kind == "embedding" or not _is_cut(run.settings):
        return run
    if "freeze" not in run.given:
        say("The student keeps the teacher's word embeddings as they are. --freeze none trains them too.")
    return run.with_defaults(freeze=("word_embeddings",))


def open_student(run: Request[Any], teacher: Teacher | None) -> Source | None:
    """Returns None for a student that has only a config and a vocabulary."""
    settings = run.settings
    if run.saved_step:
        return open_weights(run)
    source = _cut_teacher(teacher, settings) if teacher and _is_cut(settings) else open_weights(run)
    return with_asked_length(source, settings.max_seq_length) if source else None
