"""The part of fine-tuning that needs TensorFlow: rows, training, scores and predictions."""

import functools
import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

from mtf_bert.config.bert import BertConfig
from mtf_bert.config.finetuning import FinetuneSettings
from mtf_bert.config.heads import heads_to_json
from mtf_bert.data.rows import RowFormat, padded_length, row_batches, write_rows
from mtf_bert.data.stream import Order
from mtf_bert.jobs.execution import execute
from mtf_bert.jobs.prediction_files import write_predictions
from mtf_bert.jobs.problems import Problem
from mtf_bert.jobs.run import Run, RunResult
from mtf_bert.messages import UserError, say
from mtf_bert.storage import files
from mtf_bert.tasks.heads import task_for
from mtf_bert.tasks.multitask import MultiTask
from mtf_bert.text.vocabulary import Vocabulary
from mtf_bert.text.windows import Row, Tokenizer, warn_of_cuts
from mtf_bert.training.loop import all_outputs
from mtf_bert.training.runner import Feed, Runner
from mtf_bert.training.task import Outputs, Task, all_features, decode_all

_SHUFFLE_SIZE = 1 << 20


class FineTuning:
    def __init__(
        self, run: Run[FinetuneSettings], problems: list[Problem], config: BertConfig, vocabulary: Vocabulary
    ) -> None:
        self._run, self._problems, self._config, self._settings = run, problems, config, run.settings
        self._tokenizer = Tokenizer(vocabulary, run.settings.max_seq_length or 0)
        self._tasks: list[Task] = [task_for(p.name, p.head, p.settings) if p.head else p.own_task for p in problems]
        self._whole = (
            MultiTask(self._tasks, [p.settings.loss_weight for p in problems]) if problems[1:] else self._tasks[0]
        )
        self._train_rows, self._feature_examples = self._training_rows()
        by_epochs = math.ceil(len(self._train_rows) * run.settings.num_train_epochs / run.settings.train_batch_size)
        self._steps = run.settings.num_train_steps or by_epochs

    def _encode(self, task: Task, examples: Sequence[Any], where: str) -> list[list[Row]]:
        rows = [task.encode(example, self._tokenizer) for example in examples]
        can_window = hasattr(task, "head") and task.head.kind != "squad"
        fix = "Raise --max_seq_length" + (", or pass --long_texts windows," if can_window else " or --max_query_length")
        warn_of_cuts(rows, self._tokenizer.max_seq_length, where, fix)
        return rows

    def _training_rows(self) -> tuple[list[Row], list[Row]]:
        rows: list[Row] = []
        examples = []
        for number, (problem, task) in enumerate(zip(self._problems, self._tasks, strict=True)):
            own = [row for each in self._encode(task, problem.train, f"to train {problem.name} on") for row in each]
            examples.append({**(own[0] if own else {}), **task.feature_examples()})
            rows += [self._whole.row_of(number, row) for row in own] if isinstance(self._whole, MultiTask) else own
        return rows, examples

    def _feed(
        self, runner: Runner, task: Task, rows: list[Row], defaults: Row, name: str, size: int, order: Order
    ) -> Feed:
        plan = runner.program.backend.plan
        length = padded_length(
            rows, self._tokenizer.max_seq_length, math.lcm(plan.parts("seq"), plan.parts("memory_seq"))
        )
        form = RowFormat.of(all_features(task), rows, length, defaults)
        files.make_folder(self._run.folder.file("records"))
        records = write_rows(rows, form, self._run.folder.file(f"records/{name}"))
        return Feed(size, functools.partial(row_batches, records, form, order), task=task)

    def execute(self) -> RunResult:
        run, rows = self._run, len(self._train_rows)
        digest = hashlib.sha256()
        for row in self._train_rows:
            digest.update(json.dumps([row.get(name) for name in all_features(self._whole)], default=str).encode())
        if rows and run.description.get("train_digest", digest.hexdigest()) != digest.hexdigest():
            raise UserError(
                f"the run in {run.folder.path} was trained on other examples, or at another length.\n"
                "Choose another --output_dir; to go on from this run, pass it as --init_checkpoint."
            )
        run.claim_folder()
        if rows and self._steps <= run.saved_step:
            say(f"Nothing to do in training: {run.folder.path} is at step {run.saved_step:,} of {self._steps:,}.")
        elif rows:
            heads = heads_to_json({problem.name: problem.head for problem in self._problems if problem.head})
            run.write_folder(self._config, self._tokenizer.vocabulary, heads=heads, train_digest=digest.hexdigest())
        warmup = int(self._steps * self._settings.warmup_proportion)
        return execute(run, self._whole, self._config, self._steps, warmup, self._work)

    def _work(self, runner: Runner) -> RunResult:
        folder, settings, whole = self._run.folder, self._settings, self._whole
        if self._train_rows and folder.saved_step() < self._steps:
            defaults = self._feature_examples[0]
            if isinstance(whole, MultiTask):
                defaults = {
                    k: v for n, row in enumerate(self._feature_examples) for k, v in whole.row_of(n, row).items()
                }
            order = Order(settings.seed, _SHUFFLE_SIZE)
            runner.train(
                self._feed(runner, whole, self._train_rows, defaults, "train", settings.train_batch_size, order),
                self._steps,
            )

        metrics: dict[str, float] = {}
        first_predictions: list[Any] = []
        eval_size = settings.eval_batch_size or settings.train_batch_size
        for number, (problem, task) in enumerate(zip(self._problems, self._tasks, strict=True)):
            own = f"{problem.name}_" if self._problems[1:] else ""
            for prefix, examples in problem.evaluations.items():
                if problem.evaluations is not problem.tests:
                    scores = self._scores(
                        task, examples, *self._predict(runner, number, examples, "evaluate", eval_size)
                    )
                    metrics |= {own + prefix + name: value for name, value in scores.items()}
            for prefix, examples in problem.tests.items():
                outputs, predictions = self._predict(
                    runner, number, examples, "predict", settings.predict_batch_size or eval_size
                )
                first_predictions = first_predictions or predictions
                if problem.head:
                    write_predictions(folder, own + prefix, problem.head, predictions)
                if problem.evaluations is problem.tests:
                    metrics |= {
                        own + name: value for name, value in self._scores(task, examples, outputs, predictions).items()
                    }
        if metrics and runner.program.monitor:
            runner.program.monitor.record_evaluation(metrics, folder.saved_step())
        return RunResult(folder.path, folder.saved_step(), metrics, first_predictions)

    def _predict(
        self, runner: Runner, number: int, examples: Sequence[Any], purpose: str, size: int
    ) -> tuple[Outputs, list[Any]]:
        runner.close()  # each graph holds its own copy of the weights
        task, name = self._tasks[number], self._problems[number].name
        rows = self._encode(task, examples, f"to {purpose}")
        flat, in_order = [row for own in rows for row in own], Order(0, _SHUFFLE_SIZE, single_pass=True, shuffled=False)
        feed = self._feed(runner, task, flat, self._feature_examples[number], f"{purpose}-{name}", size, in_order)
        outputs = all_outputs(runner, feed, math.ceil(len(flat) / size))
        return outputs, decode_all(task, examples, rows, outputs)

    @staticmethod
    def _scores(task: Task, examples: Sequence[Any], outputs: Outputs, predictions: list[Any]) -> dict[str, float]:
        return {
            name: float(value) for name, value in {**task.metrics(outputs), **task.score(examples, predictions)}.items()
        }
