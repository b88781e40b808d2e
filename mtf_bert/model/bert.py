"""The encoder."""

from typing import Any

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.bert import BertConfig
from mtf_bert.messages import UserError
from mtf_bert.model import heads
from mtf_bert.model.attention import attention, attention_biases
from mtf_bert.model.dims import Dims
from mtf_bert.model.embeddings import embed
from mtf_bert.model.feedforward import feedforward
from mtf_bert.model.layers import Layers

HeadOutput = tuple[mtf.Tensor, mtf.Tensor, mtf.Tensor]


class BertModel:
    """BERT, from mtf tensors to mtf tensors.

    Args:
        is_training: whether dropout is on.
        input_ids: integers of shape [batch, sequence]. The two dimensions may have any names.
        input_mask: 1 for tokens and 0 for padding. Default: all tokens.
        token_type_ids: each token's segment. Default: 0.
        scope: prefix of the variables' names. Default: `bert`.
        mesh_shape, layout: those that the graph will be lowered with. They are needed only where the mesh does not
            divide the vocabulary, the heads or the intermediate size, which are then padded.
        position_ids, example_ids: for rows that pack several examples. Tokens attend only to their own example.
        seed: decides the first weights and, with the global step, dropout. Default: the graph's seed, or 0.
        dtype: of the activations. Weights are always float32.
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
    ) -> None:
        if not isinstance(input_ids, mtf.Tensor) or input_ids.shape.ndims != 2:
            raise UserError("input_ids must be an mtf tensor of [batch, sequence]. Make one with mtf.import_tf_tensor.")
        self.config = config.replace()
        self._mesh = mesh = input_ids.mesh
        self._dims = dims = Dims.of(self.config, input_ids.shape, mesh_shape, layout)
        seed = (tf.get_default_graph().seed or 0) if seed is None else seed
        random = ops.RandomStream.of_global_step(mesh, seed) if is_training else None
        self._layers = layers = Layers(self.config, dims, seed, random, dtype)
        self._blocks: list[mtf.Tensor] = []

        with tf.variable_scope(scope, default_name="bert"):
            with tf.variable_scope("embeddings"):
                self._embeddings = embed(layers, input_ids, token_type_ids, position_ids)
            x = self._embeddings.output
            with tf.variable_scope("encoder"):
                biases = attention_biases(layers, mesh, input_mask, example_ids)
                for number in range(self.config.num_blocks):
                    with tf.variable_scope(f"block_{number}"):
                        x = self._block(x, biases)
                    self._blocks.append(x)
            self._sequence = layers.normalize(x) if self.config.residual_structure == "direct" else x
            first = ops.lookup(self._sequence, mtf.zeros(mesh, [dims.batch], tf.int32), dims.seq)
            pooled = layers.dense(first, [dims.hidden], [dims.hidden], "pooler")
            self._pooled = ops.activation(pooled, self.config.pooler_activation)

    def _block(self, x: mtf.Tensor, biases: list[mtf.Tensor]) -> mtf.Tensor:
        layers = self._layers
        normalize_first = self.config.residual_structure == "direct"
        for scope, kind in self.config.layer_scopes():
            with tf.variable_scope(scope):
                y = layers.normalize(x) if normalize_first else x
                y = attention(layers, y, biases) if kind == "attention" else feedforward(layers, y)
                x += layers.dropout(y)
                x = x if normalize_first else layers.normalize(x)
        return x

    def get_sequence_output(self) -> mtf.Tensor:
        """[batch, sequence, hidden]"""
        return self._sequence

    def get_pooled_output(self) -> mtf.Tensor:
        """[batch, hidden], from the first token."""
        return self._pooled

    def get_all_encoder_layers(self) -> list[mtf.Tensor]:
        """The output of each block."""
        return list(self._blocks)

    def get_embedding_table(self) -> mtf.Tensor:
        """[vocab, hidden]"""
        return self._embeddings.table

    def get_word_embedding_output(self) -> mtf.Tensor:
        """Rows of the table, before positions and types are added."""
        return self._embeddings.words

    def get_embedding_output(self) -> mtf.Tensor:
        """The input of the first block."""
        return self._embeddings.output

    def get_extra_loss(self) -> mtf.Tensor:
        """A scalar to add to the training loss: what the layers themselves ask for."""
        return mtf.constant(self._mesh, 0.0, dtype=tf.float32)

    def get_masked_lm_output(
        self, positions: mtf.Tensor, label_ids: mtf.Tensor, label_weights: mtf.Tensor
    ) -> HeadOutput:
        """Weighted mean cross-entropy, that of each position, and the logits. Arguments are [batch, predictions]."""
        logits = heads.masked_lm_logits(self._layers, self._sequence, self._embeddings.table, positions)
        labels = ops.check_ids(label_ids, self.config.vocab_size, "a masked label", "vocab_size", allow_negative=True)
        losses, weights = ops.cross_entropy(logits, labels, self.vocab_dim), mtf.to_float(label_weights)
        return weighted_mean(mtf.reduce_sum(losses * weights), mtf.reduce_sum(weights)), losses, logits

    def get_next_sentence_output(self, labels: mtf.Tensor) -> HeadOutput:
        """Mean cross-entropy, that of each example, and the logits. Label 0: the second segment follows the first."""
        logits = heads.next_sentence_logits(self._layers, self._pooled)
        labels = ops.check_ids(labels, heads.CLASSES.size, "a next-sentence label", "the number of classes")
        losses = ops.cross_entropy(logits, labels, heads.CLASSES)
        return mtf.reduce_mean(losses), losses, logits

    @property
    def model_dim(self) -> mtf.Dimension:
        return self._dims.hidden

    @property
    def vocab_dim(self) -> mtf.Dimension:
        """Padded, if the mesh does not divide it. Logits of padding are too low to matter."""
        return self._dims.vocab

    @property
    def seq_dim(self) -> mtf.Dimension:
        return self._dims.seq

    @property
    def dense_initializer(self) -> Any:
        """For a head of the caller's own, so that its weights too are the same on every layout."""
        return self._layers.initializer([self._dims.hidden])


def weighted_mean(total: mtf.Tensor, weight: mtf.Tensor) -> mtf.Tensor:
    """Zero, not NaN, where nothing has weight."""
    weight = mtf.stop_gradient(weight)
    return total / (weight + mtf.to_float(mtf.equal(weight, 0.0)))
