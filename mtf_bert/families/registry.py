"""The model families, by their model_type in `transformers`."""

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.families.distilbert import DistilBert
from mtf_bert.families.electra import Electra
from mtf_bert.families.family import Family
from mtf_bert.families.megatron_bert import MegatronBert
from mtf_bert.messages import UserError, quote

FAMILIES = [Family(), MegatronBert(), DistilBert(), Electra()]


def family_named(model_type: object, source: str) -> Family:
    known = {each.model_type: each for each in FAMILIES}
    if not isinstance(model_type, str) or model_type not in known:
        raise UserError(f"{source} is a {quote(model_type)} model. mtf-bert reads {', '.join(known)}.")
    return known[model_type]


def family_for(config: BertConfig, has_discriminator: bool = False) -> Family:
    """Returns the family that a model names, or else the first that claims it, or else BERT."""
    if config.family:
        return family_named(config.family, "this")
    return next((each for each in FAMILIES if each.claims(config, has_discriminator)), FAMILIES[0])
