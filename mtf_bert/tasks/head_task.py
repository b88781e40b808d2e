"""The `Task` of a head that runs store by name, and so can be loaded and exported without the user's code.

Such tasks import TensorFlow only inside the methods that build graphs, since an ONNX export is served without it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mtf_bert.config.heads import Head, head_modules
from mtf_bert.graph.task import Outputs, Task
from mtf_bert.plain.heads import head_logits
from mtf_bert.plain.trace import Trace
from mtf_bert.tasks.breakdown import Breakdown
from mtf_bert.tasks.unit_scores import UnitScores, by_example

if TYPE_CHECKING:
    from mtf_bert.compat import mtf
    from mtf_bert.graph.context import Context, Inputs


@dataclass
class HeadTask(Task):
    name: str
    head: Head
    settings: Any = None
    """The settings of fine-tuning, or the options of `predict`."""
    max_seq_length: int = 0
    extras: Any = None
    """What its kind's `read_extras` found, unless the weights are about to change."""
    metric_outputs = ("loss", "weight")
    reads_tokens: ClassVar[bool] = False
    """Whether its dense layer reads every token's state, or the pooled one."""

    def text_logits(self, inputs: "Inputs", context: "Context", outputs: "mtf.Dimension") -> "mtf.Tensor":
        """Runs the encoder and a head over whole texts, and returns float32 logits."""
        from mtf_bert.compat import mtf, tf
        from mtf_bert.model.pooling import WIDTH, text_vectors

        model = context.encoder(inputs)
        if not (modules := head_modules(self.name, self.head)):
            return context.head(model, model.get_pooled_output(), outputs, self.name)
        mask = mtf.to_int32(inputs["input_mask"])
        ranks = mask * (mtf.range(mask.mesh, model.seq_dim, tf.int32) + 1)
        return mtf.rename_dimension(text_vectors(model, modules, ranks), WIDTH, outputs.name)

    def outline(self, trace: Trace) -> None:
        """Runs the encoder and the dense layer in their plain form, for the planner."""
        model = trace.encoder()
        states = model.states if self.reads_tokens else model.pooled
        trace.loss(head_logits(model, states, len(self.head.labels), self.name))

    def breakdown(self, examples: Sequence[Any]) -> Breakdown | None:
        """Returns what gathers an evaluation of these examples by class, if the head predicts classes."""
        return None

    def unit_scores(self, examples: Sequence[Any], verdicts: Sequence[Any]) -> UnitScores:
        """Returns `score` in the form that a bootstrap needs. Built-in tasks define their `score` by it."""
        return by_example(self, examples, verdicts)

    def reordered(self, outputs: Outputs, order: Sequence[int]) -> Outputs:
        """Returns what `decode` reads of a row, where the weights have the head's labels at the places in `order`."""
        return {"logits": outputs["logits"][..., order]}

    def exported(self, logits: Any, input_mask: Any) -> dict[str, Any]:
        """Returns the outputs of its signature in an export. These are plain TensorFlow tensors."""
        return {"logits": logits}

    @property
    def export_name(self) -> str:
        """Returns the name of its graph in an ONNX export."""
        return f"head_{self.name}"

    def from_export(self, outputs: Outputs) -> Outputs:
        """Returns what `decode` reads of a batch, from that graph's outputs."""
        return outputs


def probabilities(logits: np.ndarray) -> np.ndarray:
    scaled = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return scaled / scaled.sum(-1, keepdims=True)


def log_odds(probability: float) -> float:
    """Exports compare logits, since float32 can't tell probabilities near 1 apart."""
    return float(np.log(probability) - np.log1p(-probability))


def labelled_outputs(logits: Any, labels: Sequence[str], threshold: float | None = None) -> dict[str, Any]:
    """Returns an export's outputs for a head that picks one label."""
    from mtf_bert.compat import tf2

    best = tf2.argmax(logits, -1)
    if threshold:
        best = tf2.cast(logits[..., 1] - logits[..., 0] > log_odds(threshold), best.dtype)
    return {"logits": logits, "probabilities": tf2.nn.softmax(logits), "labels": tf2.gather(list(labels), best)}


def correlations(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    from scipy import stats

    if np.ptp(truth) == 0 or np.ptp(predicted) == 0:  # a correlation with a constant is undefined
        return {"eval_pearson": 0.0, "eval_spearman": 0.0}
    return {"eval_pearson": stats.pearsonr(truth, predicted)[0], "eval_spearman": stats.spearmanr(truth, predicted)[0]}
