"""Writes a model that `transformers` loads, with its tokenizer and its head."""

from collections.abc import Collection
from typing import Any

from mtf_bert.config.heads import Head
from mtf_bert.config.variable_names import DECODER, POOLER, WORD_BIAS
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.families.family import Family
from mtf_bert.families.registry import family_for
from mtf_bert.messages import UserError
from mtf_bert.plain.weights import weight_records
from mtf_bert.storage import files
from mtf_bert.storage.structured import write_json
from mtf_bert.tokenization.pretrained import write_pretrained
from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.tokenization.word_cutting import with_cutting
from mtf_bert.weights.hugging_face.head_keys import TRAINED_LENGTH, head_keys
from mtf_bert.weights.hugging_face.sentence_model import write_sentence_model
from mtf_bert.weights.hugging_face.server_keys import server_keys
from mtf_bert.weights.hugging_face.tensor_files import write_weights
from mtf_bert.weights.length import max_length
from mtf_bert.weights.source import Source

_DISCRIMINATOR = "discriminator/dense/kernel"


def checked_family(source: Source) -> Family:
    """Returns the family that holds this model. It raises, naming the variant, if none does."""
    config = source.config
    family = family_for(config)
    if family.model_type == "bert" and not source.heads and _DISCRIMINATOR in source.tensors():
        family = family_for(config, has_discriminator=True)
        config = config.replace(**family.implied)  # its pooler is untrained, and is left out
    family.check(config, f"Hugging Face's {family.model_type}")
    for head in source.heads.values():
        if (
            head.kind in ARCHITECTURES
            and not head.modules
            and not family.holds_head(ARCHITECTURES[head.kind].ending, config)
        ):
            raise UserError(
                f"Hugging Face's {family.model_type} can't hold this {head.kind} head. `mtf-bert export` can."
            )
    return family


def _architecture(family: Family, head: Head | None, names: Collection[str]) -> tuple[str, tuple[str, ...]]:
    """Returns the ending of its class's name, and the scopes of weights that the class does not have."""
    if head:
        own = ARCHITECTURES[head.kind]
        masked_lm = (WORD_BIAS, DECODER) if family.implied.get("head_transform") else ("cls/",)
        unread = () if own.problem_type else (POOLER,)
        return own.ending, (*masked_lm, "discriminator/", *unread)
    no_pooler = (POOLER,) if POOLER in family.outside else ()
    if _DISCRIMINATOR in names:
        return "ForPreTraining", ("cls/", POOLER)
    if "cls/seq_relationship/kernel" in names:
        return "ForPreTraining", ()
    return ("ForMaskedLM", no_pooler) if WORD_BIAS in names else ("Model", no_pooler)


def write_tokenizer(source: Source, head: Head | None, folder: str) -> Vocabulary:
    """Returns the vocabulary as it was written. A tagger's also cuts a text into words."""
    vocabulary = source.required_vocabulary()
    if head and head.kind == "tagging" and head.whole_words is not None:
        vocabulary = with_cutting(vocabulary, head.whole_words)
    write_pretrained(vocabulary, folder, bool(source.config.type_vocab_size), max_length(source.config, source))
    return vocabulary


def config_keys(source: Source, family: Family, head: Head | None) -> dict[str, Any]:
    config, length = source.config, max_length(source.config, source)
    if length > config.max_position_embeddings:  # no table limits it, but sentence-transformers goes by this key
        config = config.replace(max_position_embeddings=length)
    keys = {"model_type": family.model_type, **family.to_keys(config), **(head_keys(head) if head else {})}
    for key, value in source.carried_keys.items():
        if keys.get(key) is None or key == "classifier_dropout":
            keys[key] = value
    if source.vocabulary and keys.get("pad_token_id") is None:
        keys["pad_token_id"] = source.vocabulary.pad_id
    for key, value in server_keys(family.model_type, source.vocabulary, head).items():
        if keys.get(key) is None:
            keys[key] = value
    return keys | {TRAINED_LENGTH: length if source.max_seq_length else None}


def write_hugging_face(source: Source, folder: str) -> list[str]:
    """Writes a source with at most one head. Returns the names of the weights that were left out."""
    config, tensors = source.config, source.tensors()
    family, head = checked_family(source), next(iter(source.heads.values()), None)
    in_class = {name: each for name, each in source.heads.items() if not each.modules}
    naming = family.naming(in_class)
    named = [name for name in tensors if naming.their_name(name)]
    ending, unwanted = _architecture(family, head if in_class else None, named)
    kept = {name: tensors[name] for name in named if not name.startswith(unwanted)}
    naming = family.naming(in_class, has_prefix=ending != "Model")  # as `transformers` saves it, and servers expect
    theirs = naming.to_theirs(kept, weight_records(config, in_class))
    if DECODER in kept and WORD_BIAS in kept:  # untied, the decoder has a bias of its own too
        theirs[f"{family.decoder}.bias"] = theirs[family.word_bias]
    write_weights(family.as_stored(theirs, config), folder)
    if source.vocabulary:
        write_tokenizer(source, head, folder)
    keys = {"architectures": [family.class_name + ending], **config_keys(source, family, head)}
    write_json(files.join(folder, "config.json"), keys)
    written = {*kept, *write_sentence_model(source, folder)}
    return [name for name in tensors if name not in written]
