"""Several heads on one encoder. Their examples are shuffled together, and each head sees only its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mtf_bert.compat import mtf
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.extra_encoder import ExtraEncoder
from mtf_bert.graph.context import Context, Inputs
from mtf_bert.graph.task import Task, TaskOutput
from mtf_bert.tokenization.tokenizer import Row


@dataclass
class MultiTask(Task):
    tasks: Sequence[Task]
    loss_weights: Sequence[float]

    def features(self) -> Mapping[str, tuple[str, ...]]:
        own = {f"{n}/{name}": dims for n, task in enumerate(self.tasks) for name, dims in task.features().items()}
        return {"task_number": (), **own}

    def extra_encoders(self, config: BertConfig) -> Sequence[ExtraEncoder]:
        return [*{each.scope: each for task in self.tasks for each in task.extra_encoders(config)}.values()]

    def row_of(self, number: int, row: Row) -> Row:
        own = self.tasks[number].features()
        return {f"{number}/{name}" if name in own else name: value for name, value in row.items()} | {
            "task_number": number
        }

    def build(self, inputs: Inputs, context: Context) -> TaskOutput:
        losses = {}
        for number, (task, weight) in enumerate(zip(self.tasks, self.loss_weights, strict=True)):
            own = {name: inputs[f"{number}/{name}"] for name in task.features()}
            own["is_real"] = inputs["is_real"] * mtf.to_float(mtf.equal(inputs["task_number"], number))
            for name, loss in task.build({**inputs, **own}, context).losses.items():
                losses[name] = loss._replace(scale=loss.scale * weight)
        return TaskOutput(losses)
