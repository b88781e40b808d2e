"""A folder of sentence-transformers, as a source's embedder or its cross-encoder's head, and back."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from mtf_bert.config.heads import TEXT_KINDS, Head, head_modules
from mtf_bert.config.variable_names import head_scope
from mtf_bert.messages import UserError
from mtf_bert.plain.weights import embedder_weights
from mtf_bert.tokenization.pretrained import Finder
from mtf_bert.weights.hugging_face.finder import below
from mtf_bert.weights.hugging_face.head_keys import text_head
from mtf_bert.weights.hugging_face.sentence_modules import (
    MODULES,
    SCORES,
    VECTOR,
    Module,
    check_order,
    list_modules,
    read_modules,
    read_tensors,
    write_list,
    write_modules,
)
from mtf_bert.weights.hugging_face.sentence_settings import (
    CROSS_ENCODER,
    ENCODER,
    LOGITS,
    ROLES,
    STATES,
    SentenceSettings,
    is_cross_encoder,
    read_settings,
    write_settings,
)
from mtf_bert.weights.length import SHORTEST, max_length
from mtf_bert.weights.source import Source


class SentenceFolder(NamedTuple):
    """What its files say, as far as they could be read."""

    find: Finder
    modules: list[Module]
    """Empty for a folder that only `transformers` wrote."""
    settings: SentenceSettings = SentenceSettings()
    is_cross_encoder: bool = False
    fault: str = ""

    @property
    def find_in_encoder(self) -> Finder:
        is_listed = self.modules and self.modules[0].kind == "Transformer"
        return below(self.find, self.modules[0].folder) if is_listed else self.find


def open_folder(name: str, find: Finder) -> SentenceFolder:
    folder = SentenceFolder(find, [])
    try:
        if path := find(MODULES):
            folder = folder._replace(is_cross_encoder=is_cross_encoder(find))
            folder = folder._replace(modules=list_modules(path))
            check_order(folder.modules, name)
            folder = folder._replace(settings=read_settings(find, folder.find_in_encoder))
    except UserError as error:
        return folder._replace(fault=str(error))
    return folder


def _lengths(source: Source, settings: SentenceSettings) -> dict[str, int]:
    """Returns the most tokens of each role."""
    if settings.truncation is None:
        return dict.fromkeys(ROLES, max_length(source.config, None))
    return {role: settings.lengths.get(role) or max_length(source.config, source) for role in ROLES}


def _with_embedder(source: Source, folder: SentenceFolder) -> Source:
    settings, modules = folder.settings, folder.modules[1:]
    if settings.task != STATES:
        raise UserError(f"{source.name} has the transformer_task {settings.task}, which gives no vectors.")
    # GTE's embedders name a tagger with one label, which is for sparse vectors, and would be exported in their place.
    source = replace(
        source, heads={x: head for x, head in source.heads.items() if head.kind != "tagging" or head.labels[1:]}
    )
    lengths = _lengths(source, settings)
    longest = max(*lengths.values(), SHORTEST)
    if source.heads:  # the head goes on reading as much as it does in `transformers`
        longest = max(longest, max_length(source.config, source))
    embedder = replace(
        read_modules(modules, folder.find, source.name, VECTOR),
        prompts=settings.prompts,
        default_prompt_name=settings.default_prompt_name,
        lower_case=settings.lower_case,
        lengths={role: length for role, length in lengths.items() if length < longest},
        special_tokens=settings.special_tokens,
        dimensions=settings.dimensions,
        similarity=settings.similarity,
    )
    own = read_tensors(embedder, source.config.d_model, modules[1:], folder.find, source.name)
    return replace(source, embedder=embedder, max_seq_length=longest, tensors=lambda: {**source.tensors(), **own})


def _with_modular_head(source: Source, folder: SentenceFolder, config_keys: Mapping[str, Any]) -> Source:
    modules = read_modules(folder.modules[1:], folder.find, source.name, SCORES)
    if modules.layers[-1].kind != "dense":
        raise UserError(f"{source.name} has a module after its last Dense, which mtf-bert does not allow in a head.")
    if not modules.include_prompt and any(folder.settings.prompts.values()):
        raise UserError(f"{source.name} turns include_prompt off, which mtf-bert can do only for embeddings.")
    head = replace(text_head(config_keys, modules.layers[-1].width, source.name), modules=modules)
    scoped = replace(modules, scope=head_scope(head.kind))
    own = read_tensors(scoped, source.config.d_model, folder.modules[2:], folder.find, source.name)
    return replace(source, heads={head.kind: head}, head_fault="", tensors=lambda: {**source.tensors(), **own})


def _with_cross_encoder(source: Source, folder: SentenceFolder, config_keys: Mapping[str, Any]) -> Source:
    settings = folder.settings
    if not settings.special_tokens:
        raise UserError(f"{source.name} turns add_special_tokens off, which mtf-bert can do only for embeddings.")
    if settings.task == STATES:
        source = _with_modular_head(source, folder, config_keys)
    elif folder.modules[1:] or not source.heads.keys() & set(TEXT_KINDS):
        if source.head_fault:
            return source
        raise UserError(f"{source.name} has the transformer_task {LOGITS} in {ENCODER}, but not just such a head.")
    ((name, head),) = source.heads.items()
    head = replace(
        head,
        prompts=settings.prompts,
        default_prompt_name=settings.default_prompt_name,
        activation=settings.activation or head.activation,
    )
    if vocabulary := source.vocabulary:
        vocabulary = vocabulary.lower_casing() if settings.lower_case else vocabulary
        options = vocabulary.options._replace(truncation=settings.truncation or vocabulary.options.truncation)
        source = replace(source, vocabulary=replace(vocabulary, options=options))
    if "text" in settings.lengths or settings.truncation is None:
        source = replace(source, max_seq_length=max(_lengths(source, settings)["text"], SHORTEST))
    return replace(source, heads={name: head})


def with_sentence_model(source: Source, folder: SentenceFolder, config_keys: Mapping[str, Any]) -> Source:
    """Returns the source with what its modules make of it. A fault waits for their use, since the encoder is sound."""
    fault = folder.fault
    if folder.modules and not fault:
        try:
            if folder.is_cross_encoder:
                return _with_cross_encoder(source, folder, config_keys)
            return _with_embedder(source, folder)
        except UserError as error:
            fault = str(error)
    if not fault:
        return source
    fault += f"\nUse sentence-transformers for this model, or remove its {MODULES} to use only the encoder."
    if folder.is_cross_encoder:
        return replace(source, heads={}, head_fault=fault)
    return replace(source, embedder_fault=fault)


def _write_cross_encoder(source: Source, name: str, head: Head, folder: str) -> list[str]:
    truncation = source.vocabulary.options.truncation if source.vocabulary else SentenceSettings.truncation
    modules = head_modules(name, head)
    if not (modules or head.prompts or truncation != SentenceSettings.truncation):
        return []  # `CrossEncoder` finds all else in the files of `transformers`
    settings = SentenceSettings(
        model_type=CROSS_ENCODER,
        task=STATES if modules else LOGITS,
        lengths={"text": max_length(source.config, source)},
        truncation=truncation,
        prompts=head.prompts,
        default_prompt_name=head.default_prompt_name,
        activation=head.activation,
    )
    write_settings(settings, folder)
    if modules is None:
        write_list([], folder)
        return []
    write_modules(modules, source.config.d_model, source.tensors(), folder, SCORES)
    return list(embedder_weights(modules, source.config.d_model))


def write_sentence_model(source: Source, folder: str) -> list[str]:
    """Adds what `SentenceTransformer` or `CrossEncoder` needs to an encoder's folder. Returns the weights written."""
    if embedder := source.embedder:
        longest = max_length(source.config, source)
        settings = SentenceSettings(
            lengths={role: min(embedder.lengths.get(role, longest), longest) for role in ROLES},
            special_tokens=embedder.special_tokens,
            lower_case=embedder.lower_case,
            prompts=embedder.prompts,
            default_prompt_name=embedder.default_prompt_name,
            similarity=embedder.similarity,
            dimensions=embedder.dimensions,
        )
        write_settings(settings, folder)
        write_modules(embedder, source.config.d_model, source.tensors(), folder, VECTOR)
        return list(embedder_weights(embedder, source.config.d_model))
    for name, head in source.heads.items():
        if head.kind in (*TEXT_KINDS, "reranking"):
            return _write_cross_encoder(source, name, head, folder)
    return []
