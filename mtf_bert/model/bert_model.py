"""The encoder."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.bert_config import BertConfig, check_length
from mtf_bert.config.lora import Lora
from mtf_bert.config.target import Target
from mtf_bert.config.variable_names import MAIN_ENCODER
from mtf_bert.config.weight_record import Part, Place
from mtf_bert.layout.packing import Packing
from mtf_bert.messages import UserError
from mtf_bert.model import pretraining_heads as heads
from mtf_bert.model.attention import AttentionInputs
from mtf_bert.model.dims import Dims
from mtf_bert.model.embeddings import embed
from mtf_bert.model.layers import Layers
from mtf_bert.model.packed import Packer
from mtf_bert.model.stack import Stack
from mtf_bert.plain.weights import check_size

HeadOutput = tuple[mtf.Tensor, mtf.Tensor, mtf.Tensor]
Pool = Callable[[mtf.Tensor, mtf.Tensor], mtf.Tensor]
"""From float32 states of [batch, sequence, hidden], and weights of [batch, ..., sequence], to [batch, ..., hidden]."""
_TOKENS_A_ROW = 65537  # more than the longest sequence


@dataclass(frozen=True)
class Setup:
    """What only the trainer knows."""

    first_row: mtf.Tensor | None = None
    """Where this micro-batch starts in the step's batch."""
    packing: Packing | None = None
    tables_of: str | None = None
    heads_scope: str = ""
    target: Target = field(default_factory=Target)
    lora: Lora | None = None


_PLAIN = Setup()


class BertModel:
    """Builds BERT in the mtf graph of `input_ids`. Its inputs and outputs are mtf tensors.

    Args:
        is_training: whether dropout is on.
        input_ids: integers of shape [batch, sequence]. The two dimensions may have any names.
        input_mask: 1 for tokens and 0 for padding. Default: all tokens.
        token_type_ids: each token's segment. Default: 0.
        scope: prefix of the variables' names. Default: `bert`.
        mesh_shape, layout: those that the graph will be lowered with. They are needed only where the mesh does not
            divide the vocabulary, the heads, the intermediate size or the experts, which are then padded.
        position_ids, example_ids: for rows that pack several examples. Tokens attend only to their own example.
        seed: decides the initialization and, with the global step, dropout. Default: the graph's seed, or 0.
        dtype: the type of the activations. Weights are always float32.
        recompute: keep only each block's input for the backward pass, and compute the block again there.
    """

    def __init__(
        self,
        config: BertConfig,
        is_training: bool,
        input_ids: mtf.Tensor,
        input_mask: mtf.Tensor | None = None,
        token_type_ids: mtf.Tensor | None = None,
        scope: str | None = None,
        mesh_shape: Any = None,
        layout: Any = None,
        *,
        position_ids: mtf.Tensor | None = None,
        example_ids: mtf.Tensor | None = None,
        seed: int | None = None,
        dtype: tf.DType = tf.float32,
        recompute: bool = False,
        _setup: Setup = _PLAIN,
    ) -> None:
        if not isinstance(input_ids, mtf.Tensor) or input_ids.shape.ndims != 2:
            raise UserError("input_ids must be an mtf tensor of [batch, sequence]. Make one with mtf.import_tf_tensor.")
        self.config, self._mesh = config.replace(), input_ids.mesh
        check_size(self.config, "BertConfig")
        mesh, (batch, seq) = self._mesh, input_ids.shape.dims
        if position_ids is None:
            check_length(config, seq.size)
        seed = (tf.get_default_graph().seed or 0) if seed is None else seed
        random = ops.RandomStream.of_global_step(mesh, seed) if is_training else None
        rows, places = mtf.range(mesh, batch, tf.int32), mtf.range(mesh, seq, tf.int32)
        rows = rows if _setup.first_row is None else rows + _setup.first_row
        tokens = mtf.add(rows * _TOKENS_A_ROW, places, input_ids.shape)
        positions = places if position_ids is None else mtf.to_int32(position_ids)
        self._dims = Dims.of(self.config, input_ids.shape, mesh_shape, layout, _setup.target)
        place = Place(scope or MAIN_ENCODER)
        layers = Layers(
            self.config,
            self._dims,
            seed,
            random,
            dtype,
            rows,
            tokens,
            positions,
            place,
            _setup.heads_scope,
            _setup.lora,
        )
        self._layers = layers
        mask = mtf.ones(mesh, input_ids.shape, tf.int32) if input_mask is None else input_mask

        pooled_tokens = _pooled_tokens(config, input_ids, mask)
        self._packer = packer = Packer(_setup.packing, input_ids.shape) if _setup.packing else None
        if packer:
            input_ids, mask, tokens, positions, example_ids = map(packer.pack, (input_ids, mask, tokens, places, rows))
            token_type_ids = packer.pack(token_type_ids) if token_type_ids else None
            dims = Dims.of(self.config, input_ids.shape, mesh_shape, layout, _setup.target)
            layers = replace(layers, dims=dims, tokens=tokens, positions=positions)

        with tf.variable_scope(scope, default_name=MAIN_ENCODER):
            with tf.variable_scope("embeddings"):
                self._embeddings = embed(layers.at(Part.EMBEDDINGS), input_ids, token_type_ids, _setup.tables_of)
            with tf.variable_scope("encoder"):
                attention = AttentionInputs.of(layers.at(Part.EMBEDDINGS), mask, example_ids)
            self._stack = stack = Stack(
                layers, self._embeddings.output, mask, example_ids, attention, recompute and is_training
            )
            self._sequence = self._unpacked(stack.output)
            if config.pooling in ("first", "last"):
                whole = self._one_token(pooled_tokens)
            else:
                is_late = config.pooling == "late" and config.has_pooler
                states = heads.pool(layers, stack.output) if is_late else stack.output
                whole = ops.cast(self._pool(pooled_tokens, _mean, states), dtype)
            self._pooled = heads.pool(self._layers, whole) if config.has_pooler and config.pooling != "late" else whole

    def _unpacked(self, states: mtf.Tensor) -> mtf.Tensor:
        return self._packer.unpack(states) if self._packer else states

    def _one_token(self, is_last: mtf.Tensor) -> mtf.Tensor:
        """Returns the state of each text's first token, or of its last. The last layers run only there."""
        packer, batch, reads_first = self._packer, is_last.shape.dims[0], self.config.pooling == "first"
        if packer and reads_first:
            return packer.by_example(self._stack.output_at(packer.first_positions(self._mesh)))
        if packer:
            places = _place_of(packer.members(self._mesh) * packer.pack(is_last))
            return packer.by_example(self._stack.output_at(places))
        one = [batch, mtf.Dimension("first", 1)]
        places = mtf.zeros(self._mesh, one, tf.int32) if reads_first else mtf.reshape(_place_of(is_last), one)
        return mtf.reshape(self._stack.output_at(places), [batch, self.model_dim])

    def _pool(self, weights: mtf.Tensor, pool: Pool, states: mtf.Tensor | None = None) -> mtf.Tensor:
        """Pools packed rows as they are. Unpacked, every absent text would take a whole row of states."""
        states = ops.cast(states or self._stack.output, tf.float32)
        if not self._packer:
            return pool(states, weights)
        return self._packer.by_example(pool(states, self._packer.members(self._mesh) * self._packer.pack(weights)))

    def get_sequence_output(self) -> mtf.Tensor:
        """Returns the final hidden states, of shape [batch, sequence, hidden]."""
        return self._sequence

    def get_pooled_output(self) -> mtf.Tensor:
        """Returns each text's state, of shape [batch, hidden]. In BERT, that is the pooler's for the first token."""
        return self._pooled

    def get_all_encoder_layers(self) -> list[mtf.Tensor]:
        """Returns the output of each block, of shape [batch, sequence, hidden]."""
        return list(map(self._unpacked, self._stack.blocks))

    def get_embedding_table(self) -> mtf.Tensor:
        """Returns the word embedding table, of shape [vocab, embedding width]."""
        return self._embeddings.table

    def get_word_embedding_output(self) -> mtf.Tensor:
        """Returns the word embeddings of the input, before position and token type embeddings are added."""
        return self._unpacked(self._embeddings.words)

    def get_embedding_output(self) -> mtf.Tensor:
        """Returns the input of the first block."""
        return self._unpacked(self._embeddings.output)

    def get_extra_loss(self) -> mtf.Tensor:
        """Returns the experts' load-balancing loss, a scalar to add to the training loss. It is 0 without experts."""
        return mtf.add_n(self._stack.extra_losses or [mtf.constant(self._mesh, 0.0, dtype=tf.float32)])

    def get_masked_lm_output(
        self, positions: mtf.Tensor, label_ids: mtf.Tensor, label_weights: mtf.Tensor
    ) -> HeadOutput:
        """Returns the weighted mean cross-entropy, the cross-entropy at each position, and the logits.

        The arguments have the shape [batch, predictions].
        """
        positions = ops.check_ids(positions, self.seq_dim.size, "a masked position", "the length")
        labels = ops.check_ids(label_ids, self.config.vocab_size, "a masked label", "vocab_size", allow_negative=True)
        weights = mtf.to_float(label_weights)
        if self._dims.has_seq_axis and positions.shape.ndims == 2:
            losses, logits = self._masked_lm_over_seq_axis(positions, labels)
        else:
            states = (
                ops.lookup(self._sequence, positions, self.seq_dim)
                if self._packer
                else self._stack.output_at(positions)
            )
            logits = heads.masked_lm_logits(self._layers, states, self._embeddings.table)
            losses = ops.cross_entropy(logits, labels, self.vocab_dim)
        return weighted_mean(mtf.reduce_sum(losses * weights), mtf.reduce_sum(weights)), losses, logits

    def _masked_lm_over_seq_axis(self, positions: mtf.Tensor, labels: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
        """Shares out the predictions, which every processor of the sequence's axis would otherwise repeat."""
        few, seq = positions.shape.dims[-1], self.seq_dim.name
        positions, labels = (mtf.pad(x, [0, -few.size % self._dims.parts(seq)], few.name) for x in (positions, labels))
        logits = heads.masked_lm_logits(self._layers, self._stack.output_at(positions, True), self._embeddings.table)
        losses = ops.cross_entropy(logits, mtf.rename_dimension(labels, few.name, seq), self.vocab_dim)
        losses, logits = (
            mtf.slice(mtf.rename_dimension(x, seq, few.name), 0, few.size, few.name) for x in (losses, logits)
        )
        return losses, logits

    def get_next_sentence_output(self, labels: mtf.Tensor) -> HeadOutput:
        """Returns the mean cross-entropy, the cross-entropy of each example, and the logits.

        A label of 0 means that the second segment follows the first.
        """
        logits = heads.next_sentence_logits(self._layers, self._pooled)
        labels = ops.check_ids(labels, heads.CLASSES.size, "a next-sentence label", "the number of classes")
        losses = ops.cross_entropy(logits, labels, heads.CLASSES)
        return mtf.reduce_mean(losses), losses, logits

    @property
    def model_dim(self) -> mtf.Dimension:
        """Returns the hidden dimension."""
        return self._dims.hidden

    @property
    def vocab_dim(self) -> mtf.Dimension:
        """Returns the vocabulary dimension, which is padded if the mesh does not divide it.

        The logits of the padding are too low to affect a softmax.
        """
        return self._dims.vocab

    @property
    def seq_dim(self) -> mtf.Dimension:
        """Returns the sequence dimension."""
        return self._dims.seq

    @property
    def dense_initializer(self) -> Any:
        """Returns an initializer for a head of your own, which gives it the same weights on every layout."""
        return self._layers.initializer([self._dims.hidden])


def layers_of(model: BertModel) -> Layers:
    """Returns what makes more layers with a model's seed, precision and padding. It is no part of the public class."""
    return model._layers  # noqa: SLF001


def pooled(model: BertModel, weights: mtf.Tensor, pool: Pool) -> mtf.Tensor:
    """Returns `pool` of the final states. It is no part of the public class."""
    return model._pool(weights, pool)  # noqa: SLF001


def _pooled_tokens(config: BertConfig, ids: mtf.Tensor, mask: mtf.Tensor) -> mtf.Tensor:
    """Returns 1 for each token whose state goes into that of the whole text. Padding may stand on either side."""
    seq, is_token = ids.shape.dims[1], mtf.to_float(mask)
    if config.pooling != "last":
        return is_token
    if config.pooling_skips_id is not None:
        is_token *= mtf.to_float(mtf.not_equal(mtf.to_int32(ids), config.pooling_skips_id))
    return mtf.to_float(mtf.equal(_place_of(is_token), mtf.range(ids.mesh, seq, tf.int32), ids.shape))


def _place_of(is_chosen: mtf.Tensor) -> mtf.Tensor:
    """Returns where the last 1 stands along the last dimension, or 0 if there is none."""
    seq = is_chosen.shape.dims[-1]
    places = mtf.to_float(mtf.range(is_chosen.mesh, seq, tf.int32))
    return mtf.to_int32(mtf.reduce_max(is_chosen * places, reduced_dim=seq))


def _mean(states: mtf.Tensor, is_token: mtf.Tensor) -> mtf.Tensor:
    _, seq, hidden = states.shape.dims
    shares = is_token / mtf.maximum(mtf.reduce_sum(is_token, reduced_dim=seq), 1.0)
    return mtf.einsum([shares, states], shares.shape - seq + hidden)


def weighted_mean(total: mtf.Tensor, weight: mtf.Tensor) -> mtf.Tensor:
    """Zero, not NaN, where nothing has weight."""
    weight = mtf.stop_gradient(weight)
    return total / (weight + mtf.to_float(mtf.equal(weight, 0.0)))
