"""The blocks of an encoder."""

from dataclasses import replace

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.architecture import LayerSpec, blocks, last_layers
from mtf_bert.config.weight_record import Part
from mtf_bert.model.attention import AttentionInputs, KeysValues, attend, project_keys_values
from mtf_bert.model.convolution import convolution
from mtf_bert.model.experts import mixture_of_experts
from mtf_bert.model.feedforward import FEEDFORWARDS
from mtf_bert.model.layers import Layers
from mtf_bert.ops.graphs import made_again, recomputed
from mtf_bert.ops.kernel import with_gradient


class Stack:
    def __init__(
        self,
        layers: Layers,
        x: mtf.Tensor,
        mask: mtf.Tensor,
        example_ids: mtf.Tensor | None,
        inputs: AttentionInputs,
        recompute: bool,
    ) -> None:
        self._layers, self._mask, self._attention_inputs, self._scope = layers, mask, inputs, tf.get_variable_scope()
        self._embeddings, self._example_ids, self._last_layers = x, example_ids, last_layers(layers.config)
        self._last_keys_values: KeysValues | None = None
        self._inputs: dict[LayerSpec, mtf.Tensor] = {}
        self.blocks: list[mtf.Tensor] = []
        self.extra_losses: list[mtf.Tensor] = []
        for block in blocks(layers.config):
            block_input, operations_before = x, len(x.graph.operations)
            for spec in block:
                self._inputs[spec] = x
                x = self._layer(x, spec, layers, inputs)
            x = recomputed(x, block_input, x.graph.operations[operations_before:]) if recompute else x
            self.blocks.append(x)
        self.output = _final_norm(x, layers)

    def _layer(self, x: mtf.Tensor, spec: LayerSpec, layers: Layers, inputs: AttentionInputs) -> mtf.Tensor:
        """Adds one residual branch. Splitting its heads, or its intermediate width, costs one all-reduce."""
        layers = layers.at(Part.BLOCK, spec.block)
        with tf.variable_scope(spec.scope):
            y = layers.normalize(x) if spec.norm_before else _with_gradients_added_first(x)
            x += layers.dropout(self._branch(y, spec, layers, inputs), "output")
            return layers.normalize(x) if spec.norm_after else x

    def _branch(self, x: mtf.Tensor, spec: LayerSpec, layers: Layers, inputs: AttentionInputs) -> mtf.Tensor:
        if spec.kind == "moe":
            y, loss = mixture_of_experts(layers, x, self._mask)
            self.extra_losses.append(loss)
            return y
        if spec.kind == "convolution":
            return convolution(layers, self._embeddings, self._mask, self._example_ids)
        if spec.kind in FEEDFORWARDS:
            whole = layers.gathered(x, layers.dims.intermediate)
            y = FEEDFORWARDS[spec.kind](layers, whole)
        else:
            whole = layers.gathered(x, layers.dims.num_heads)
            if spec in self._last_layers and not self._last_keys_values:
                # `output_at` comes again, with fewer queries.
                self._last_keys_values = project_keys_values(layers, whole, spec, inputs)
            y = attend(layers, whole, self._last_keys_values, spec, inputs)
        return y if whole is x else made_again(whole, y)

    def output_at(self, positions: mtf.Tensor, are_split: bool = False) -> mtf.Tensor:
        """Returns `output` at [batch, few] positions. The last layers run only there.

        With `are_split`, the few take the sequence's name, and so each processor computes only its share of them.
        """
        dims, last, few = self._layers.dims, self._last_layers, positions.shape.dims[-1]

        def picked(x: mtf.Tensor) -> mtf.Tensor:
            x = ops.lookup(x, positions, dims.whole_seq if dims.whole_seq in x.shape.dims else dims.seq)
            return mtf.rename_dimension(x, few.name, dims.seq.name) if are_split else x

        if not last or positions.shape.ndims != 2 or 2 * few.size > dims.seq.size:
            return picked(self.output)
        layers = replace(self._layers, tokens=picked(self._layers.tokens))
        x, inputs = picked(self._inputs[last[0]]), self._attention_inputs.for_queries(picked)
        with tf.variable_scope(self._scope, auxiliary_name_scope=False):
            for spec in last:
                x = self._layer(x, spec, layers, inputs)
            return _final_norm(x, layers)


def _final_norm(x: mtf.Tensor, layers: Layers) -> mtf.Tensor:
    return layers.at(Part.FINAL_NORM).normalize(x) if layers.config.residual_structure == "direct" else x


def _with_gradients_added_first(x: mtf.Tensor) -> mtf.Tensor:
    """Returns `x` as a tensor of its own, so that a branch's gradients are added before they are all-reduced."""
    return with_gradient(x, [x], lambda dy: [dy])
