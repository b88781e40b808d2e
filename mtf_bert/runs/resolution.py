"""Resolves a run's weights, vocabulary and model from its flags, source and data, which must agree."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mtf_bert.config.bert_config import BertConfig, check_length
from mtf_bert.config.derived import generator_config, teacher_config
from mtf_bert.config.heads import Head
from mtf_bert.config.shapes import weight_shapes
from mtf_bert.layout.hardware import plan_for
from mtf_bert.layout.plan import Plan
from mtf_bert.messages import UserError, warn
from mtf_bert.runs.request import Request
from mtf_bert.storage import files
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.tokenization.vocabulary_files import read_vocabulary
from mtf_bert.weights.finding import open_source, with_vocabulary
from mtf_bert.weights.resizing import with_more_positions, with_new_vocabulary
from mtf_bert.weights.source import Source
from mtf_bert.weights.tensorflow_formats import run_source

# These change no weight's shape or meaning.
_FREE_TO_CHANGE = ("dropout_prob", "initializer_range", "moe_capacity_factor", "moe_loss_coef", "family")


class Model(NamedTuple):
    source: Source | None
    """This start begins with these weights."""
    config: BertConfig
    vocabulary: Vocabulary | None
    max_seq_length: int


def _with_optimizer_state(source: Source, optimizer: str) -> Source:
    folder = RunFolder(source.name.rpartition("/")[0])
    described = folder.description() if files.exists(f"{source.name}.index") else None
    if described is None:
        raise UserError(f"--init_optimizer needs a run of mtf-bert, and {source.name} is none. Leave the flag out.")
    theirs = described["settings"]["optimizer"]
    if theirs != optimizer and {theirs, optimizer} != {"adam", "lamb"}:
        raise UserError(f"--init_optimizer: {source.name} has the state of {theirs}. Use that --optimizer.")
    return run_source(folder, source.name, with_state=True)


def open_weights(run: Request[Any]) -> Source | None:
    """Returns the run's own checkpoint, or else --init_checkpoint. It may download, so quick checks come before it."""
    settings = run.settings
    if run.saved_step:
        return run_source(run.folder, run.folder.checkpoint(run.saved_step))
    if not settings.init_checkpoint:
        return None
    source = open_source(settings.init_checkpoint, run.asked_config)
    if settings.init_optimizer:
        source = _with_optimizer_state(source, settings.optimizer)
    return with_vocabulary(source, None, settings.do_lower_case, settings.strip_accents)


def _may_resize(run: Request[Any]) -> bool:
    return run.settings.resize and not run.saved_step


def resolve_vocabulary(
    run: Request[Any], source: Source | None, *others: tuple[str, Vocabulary]
) -> tuple[Source | None, Vocabulary | None]:
    """Returns the source, perhaps resized, and the vocabulary that it, --vocab_file and the named `others` share."""
    settings = run.settings
    known = [*([(source.name, source.vocabulary)] if source and source.vocabulary else []), *others]
    flags = {"do_lower_case": settings.do_lower_case, "strip_accents": settings.strip_accents}
    if settings.vocab_file:
        follows = others or (known and not _may_resize(run))
        lower_case, strip_accents = known[-1][1].casing.values() if follows else flags.values()
        known.append(
            (settings.vocab_file, read_vocabulary(settings.vocab_file, lower_case, strip_accents, bool(follows)))
        )
    if not known:
        return source, None
    if (
        source
        and source.vocabulary
        and _may_resize(run)
        and known[1:]
        and not source.vocabulary.is_listed_by(known[1][1])
    ):
        known = known[1:]
        source = with_new_vocabulary(source, known[0][1])
    first_name, first = known[0]
    for name, other in known[1:]:
        if not first.is_listed_by(other):
            how = "casing" if other.casing != first.casing else "rules"
            how = how if other.tokens == first.tokens else f"tokens ({len(first):,} and {len(other):,})"
            raise UserError(
                f"the vocabularies of {first_name} and {name} differ in their {how}.\n"
                "Use the same one, or pass --resize to carry a source's weights over."
            )
    for (flag, asked), actual in zip(flags.items(), first.casing.values(), strict=True):
        if asked is not None and asked != actual:
            raise UserError(f"--{flag} is {asked}, but {first_name} was made with {actual}. Leave the flag out.")
    return source, first


def resolve_config(
    run: Request[Any], source: Source | None, vocabulary_size: int | None
) -> tuple[Source | None, BertConfig]:
    """Returns the source, perhaps with more positions, and the config."""
    config = run.asked_config
    if source and _may_resize(run):
        asked = filter(None, (run.settings.max_seq_length, config.max_position_embeddings if config else None))
        source = with_more_positions(source, max(asked, default=1))
    if config is None:
        config = source.config if source else BertConfig.preset("starter")
    if not run.config_fixes_vocabulary:
        config = config.replace(vocab_size=source.config.vocab_size if source else vocabulary_size)
    if source:
        # A config file can't tell which GELU and epsilon the weights were trained with; their format can.
        inherited = ["layer_norm_eps", *["hidden_act"] * config.hidden_act.startswith(source.config.hidden_act[:4])]
        if run.saved_step and "init_checkpoint" not in run.remembered:
            inherited = []  # here a config file did tell
        inherited += ["pooler_activation"] * (config.pooler_activation == "tanh")
        _warn_of_overruled(config, source, inherited)
        inherited += ["family"] * (not config.family)
        inherited += ["vocab_size", "max_position_embeddings"] * run.settings.resize
        config = config.replace(**{key: getattr(source.config, key) for key in inherited})
        _check_same_model(run, config, source)
    if vocabulary_size and vocabulary_size > config.vocab_size:
        raise UserError(
            f"the vocabulary has {vocabulary_size} tokens, but the model's vocab_size is {config.vocab_size}. "
            "Raise vocab_size in the config, or use the model's own vocabulary."
        )
    return source, config


def _warn_of_overruled(config: BertConfig, source: Source, keys: Sequence[str]) -> None:
    """Warns of config values that the source overrides. Only a value other than the default was the user's choice."""
    for key in keys:
        asked, trained = getattr(config, key), getattr(source.config, key)
        if asked not in (trained, getattr(BertConfig(), key)):
            warn(f"the config's {key} of {asked} is not used, since {source.name} was trained with {trained}.")


def _check_same_model(run: Request[Any], config: BertConfig, source: Source) -> None:
    ours, theirs = (
        dataclasses.asdict(each) | each.to_dict() | {"attention_head_size": each.head_size}
        for each in (config, source.config)
    )
    compared = [key for key in ours if not key.endswith(_FREE_TO_CHANGE) and (config.has_experts or "moe_" not in key)]
    changed = [key for key in compared if ours[key] != theirs[key]]
    if changed:
        differences = ", ".join(f"{key} is {ours[key]} here and {theirs[key]} there" for key in changed)
        fix = "choose another --output_dir" if run.saved_step else "use other weights"
        raise UserError(
            f"the model differs from that of {source.name}: {differences}.\nLeave out --bert_config_file, or {fix}."
        )


def check_model(run: Request[Any], model: Model, plan: Plan | None = None) -> None:
    source, config, _, length = model
    fix = "pass --resize" if source else "raise it in the config"
    check_length(config, length, f"Use a shorter --max_seq_length, or {fix}")
    plan = plan or plan_for(run.settings)
    run.check_batch_sizes(plan)
    plan.check_model(config, length)
    if getattr(run.settings, "objective", None) == "electra":
        generator = generator_config(config, run.settings.generator_hidden_size)
        plan.check_model(
            generator, whose=f"at --generator_hidden_size {run.settings.generator_hidden_size}, the generator's"
        )
    if getattr(run.settings, "has_teacher", False):
        teacher = teacher_config(config, run.settings.teacher_hidden_size)
        plan.check_model(teacher, whose=f"at --teacher_hidden_size {run.settings.teacher_hidden_size}, the teacher's")


def check_frozen(run: Request[Any], config: BertConfig, heads: Mapping[str, Head]) -> None:
    """Checks --freeze against the weights' names. The optimizer checks again, against the graph's own variables."""
    names = weight_shapes(config, heads)
    run.settings.check_frozen([*names, *(f"{scope}/{name}" for scope in ("generator", "teacher") for name in names)])
