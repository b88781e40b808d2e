"""Tasks that only look: at the encoder's states, or at what it would put in place of a mask."""

from collections.abc import Mapping
from dataclasses import dataclass

from mtf_bert.compat import mtf
from mtf_bert.training.task import Context, Inputs, Task, TaskOutput


@dataclass
class States(Task):
    has_pooler: bool

    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        model = context.encoder(inputs)
        pooled = {"pooled": mtf.to_float(model.get_pooled_output())} if self.has_pooler else {}
        return TaskOutput({}, {"sequence": mtf.to_float(model.get_sequence_output()), **pooled})


class MaskLogits(Task):
    def features(self) -> Mapping[str, tuple[str, ...]]:
        return {"position": ("predictions",)}

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        position = inputs["position"]
        _, _, logits = context.encoder(inputs).get_masked_lm_output(position, mtf.zeros_like(position), position)
        return TaskOutput({}, {"logits": mtf.to_float(logits)})
