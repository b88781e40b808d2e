"""Resolves a run's weights, vocabulary and model from its flags, source and data, which must agree."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from mtf_bert.config.bert_config import BertConfig, check_length
from mtf_bert.config.extra_encoder import ExtraEncoder
from mtf_bert.config.variable_names import MAIN_ENCODER
from mtf_bert.layout.backend_choice import plan_for
from mtf_bert.layout.plan import Plan
from mtf_bert.messages import UserError, quote, warn
from mtf_bert.run_setup.request import Request
from mtf_bert.storage import files
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.tokenization.vocabulary_files import read_vocabulary
from mtf_bert.weights.finding import open_run, open_source, with_vocabulary
from mtf_bert.weights.resizing import with_more_positions, with_new_vocabulary
from mtf_bert.weights.source import Source

# These change no weight's shape or meaning.
_FREE_TO_CHANGE = ("dropout_prob", "initializer_range", "moe_capacity_factor", "moe_loss_coef", "family")


class Model(NamedTuple):
    source: Source | None
    """The weights that this launch begins with."""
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
    return open_run(folder, source.name, with_state=True)


def open_weights(run: Request[Any]) -> Source | None:
    """Returns the run's own checkpoint, or else --init_checkpoint. It may download, so quick checks come before it."""
    settings = run.settings
    if run.saved_step:
        return open_run(run.folder, run.folder.checkpoint(run.saved_step))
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
        inherited = []
        if not run.saved_step or "init_checkpoint" in run.remembered:  # otherwise a config file did tell
            inherited.append("layer_norm_eps")
            if config.hidden_act.startswith(source.config.hidden_act[:4]):
                inherited.append("hidden_act")
        if config.pooler_activation == "tanh":
            inherited.append("pooler_activation")
        _warn_of_overruled(config, source, inherited)
        if not config.family:
            inherited.append("family")
        if run.settings.resize:
            inherited += ["vocab_size", "max_position_embeddings"]
        config = config.replace(**{key: getattr(source.config, key) for key in inherited})
        other_fix = "choose another --output_dir" if run.saved_step else "use other weights"
        _check_same_model(config, source, f"Leave out --bert_config_file, or {other_fix}")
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


def _check_same_model(config: BertConfig, source: Source, fix: str) -> None:
    ours, theirs = (
        dataclasses.asdict(each) | each.to_dict() | {"attention_head_size": each.head_size}
        for each in (config, source.config)
    )
    compared = [key for key in ours if not key.endswith(_FREE_TO_CHANGE) and (config.has_experts or "moe_" not in key)]
    changed = [key for key in compared if ours[key] != theirs[key]]
    if changed:
        differences = ", ".join(f"{key} is {ours[key]} here and {theirs[key]} there" for key in changed)
        raise UserError(f"the model differs from that of {source.name}: {differences}.\n{fix}.")


def check_model(
    run: Request[Any], model: Model, extra_encoders: Sequence[ExtraEncoder] = (), plan: Plan | None = None
) -> None:
    source, config, _, length = model
    fix = "pass --resize" if source else "raise it in the config"
    check_length(config, length, f"Use a shorter --max_seq_length, or {fix}")
    plan = plan or plan_for(run.settings)
    run.check_batch_sizes(plan)
    plan.check_model(config, length)
    scopes = [MAIN_ENCODER]
    for each in extra_encoders:
        if each.scope in scopes or not re.fullmatch(r"[A-Za-z]\w*", each.scope, re.ASCII):
            raise UserError(f"an extra encoder can't have the scope {quote(each.scope)}. Give each a word of its own.")
        scopes.append(each.scope)
        plan.check_model(each.config, whose=f"with this {each.size_flag or 'config'}, the {each.scope}'s")
        if each.source and not run.saved_step:
            _check_same_model(each.config, open_source(each.source, each.config), "Use the source's own config")
