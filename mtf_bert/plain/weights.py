"""The weights that a model has, found by tracing its plain form."""

from collections.abc import Mapping, Sequence

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.embedder import Embedder
from mtf_bert.config.heads import Head, dense_heads, head_modules
from mtf_bert.config.weight_record import Weight
from mtf_bert.messages import UserError
from mtf_bert.plain import heads as plain_heads
from mtf_bert.plain.encoder import PlainEncoder
from mtf_bert.plain.trace import Trace, Traced

_MOST_PARAMETERS = 2 * 10**12


def embedder_weights(embedder: Embedder, hidden_size: int) -> dict[str, Weight]:
    trace = Trace(BertConfig())
    plain_heads.vector_layers(trace, Traced(trace, (("width", hidden_size),)), embedder, hidden_size)
    return trace.weights


def _traced(config: BertConfig, heads: Mapping[str, Head], fills_masks: bool) -> tuple[Trace, PlainEncoder]:
    trace = Trace(config)
    encoder = trace.encoder()
    if fills_masks:
        plain_heads.masked_lm_logits(encoder, encoder.states)
    for name, head in dense_heads(heads).items():
        if modules := head_modules(name, head):
            plain_heads.vector_layers(trace, encoder.pooled, modules, config.d_model)
        else:
            plain_heads.head_logits(encoder, encoder.pooled, len(head.labels), name)
    return trace, encoder


def served_weights(config: BertConfig, heads: Mapping[str, Head], fills_masks: bool = False) -> dict[str, Weight]:
    """Returns the weights of the encoder, its pooler and the fine-tuned `heads`, and perhaps the masked-LM head's."""
    return _traced(config, heads, fills_masks)[0].weights


def weight_records(config: BertConfig, heads: Mapping[str, Head]) -> dict[str, Weight]:
    """Returns every weight that other formats have a name for: those that are served, and the pre-training heads'."""
    trace, encoder = _traced(config, heads, fills_masks=True)
    plain_heads.next_sentence_logits(encoder)
    plain_heads.replaced_token_logits(encoder)
    return trace.weights


def encoder_weights(config: BertConfig) -> Sequence[Weight]:
    """Returns the weights that the hidden states depend on."""
    return [weight for weight in served_weights(config, {}).values() if weight.place.is_in_encoder]


def check_size(config: BertConfig, source: str) -> None:
    trace = Trace(config, skips_repeats=True)
    PlainEncoder(trace, config)
    size = sum(each.size * (node.block.copies if node.block else 1) for node in trace.nodes for each in node.weights)
    if size > _MOST_PARAMETERS:
        raise UserError(f"{source}: about {size:.0e} parameters is past the limit of 2e+12. Check the sizes.")
