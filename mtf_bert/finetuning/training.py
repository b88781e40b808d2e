"""The part of fine-tuning that needs TensorFlow: rows, training, scores and predictions."""

import contextlib
import functools
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mtf_bert import world
from mtf_bert.compat.environment import no_collection
from mtf_bert.config.finetuning import FinetuneSettings
from mtf_bert.config.heads import Head, heads_to_json
from mtf_bert.evaluation.history import Evaluations, Evaluator, Measured
from mtf_bert.evaluation.scoring import origin_of
from mtf_bert.executors.executor import Executor
from mtf_bert.executors.feed import Feed
from mtf_bert.finetuning import from_vectors
from mtf_bert.finetuning.feeds import Batches, Feeds
from mtf_bert.finetuning.launch import planned
from mtf_bert.finetuning.passes import forward
from mtf_bert.finetuning.scoring import evaluation_named, metrics_of, own_prefix, scoring_of
from mtf_bert.finetuning.splitting import keep_sides
from mtf_bert.graph.task import Outputs, Task, Trained, all_features, decoded, in_order
from mtf_bert.messages import say
from mtf_bert.run_setup import resuming
from mtf_bert.run_setup.claim import FolderClaim
from mtf_bert.run_setup.lineage import BY_CONTENT, BY_POSITION, Lineage
from mtf_bert.run_setup.request import Request, RunResult
from mtf_bert.run_setup.resolution import Model
from mtf_bert.storage import files
from mtf_bert.storage.results import editing_origins
from mtf_bert.storage.run_folder import RunFolder, step_of
from mtf_bert.tasks import own_task
from mtf_bert.tasks.breakdown import Breakdown
from mtf_bert.tasks.class_report import report
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tasks.inspection import HeadLogits
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.multitask import MultiTask
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.registry import kind_of_head
from mtf_bert.tasks.vectors import unit_vectors
from mtf_bert.tokenization.tokenizer import Row, Tokenizer, warn_of_lost_text
from mtf_bert.trainer.execution import execute
from mtf_bert.weights.finding import open_run
from mtf_bert.weights.source import Source


class _Predicted(NamedTuple):
    outputs: Outputs
    """The outputs that the task's metrics read, for all rows."""
    verdicts: list[Any]
    predictions: list[Any]
    """Kept only where someone will read them."""
    breakdown: Breakdown | None


def _in_full(value: Any) -> Any:
    """Expands sparse labels to a multi-hot list, so that digests match those stored by release 0.3.0."""
    return value.tolist() if isinstance(value, Sequence) and hasattr(value, "tolist") else str(value)


class FineTuning:
    def __init__(self, run: Request[FinetuneSettings], model: Model, problems: list[Problem]) -> None:
        assert model.vocabulary
        self._problems, self._settings = problems, run.settings
        self._tokenizer = Tokenizer(model.vocabulary, model.max_seq_length)
        self._tasks = self._make_tasks(None)
        self._whole = self._task_to_train()
        self._train_rows, self._feature_examples = self._training_rows()
        self._run = planned(run, model, problems, self._tasks, self._train_rows)
        self._prepared: dict[str, tuple[list[list[Row]], Batches]] = {}
        self._last_predicted: tuple[Any, ...] = ()
        self._breakdowns: dict[tuple[int, str], Breakdown] = {}
        self._records = run.folder.file("records")
        if self._train_rows and problems[0].own_task and problems[0].evaluations:
            metrics_of(run, problems).check(has_own_task=True)

    def _task_to_train(self) -> Task:
        if self._problems[1:]:
            return MultiTask(self._tasks, [each.settings.loss_weight for each in self._problems])
        return self._tasks[0]

    def _make_tasks(self, trained: Source | None) -> list[Task]:
        def task(problem: Problem, head: Head) -> Task:
            kind, name = kind_of_head(head), problem.name
            extras = kind.heads.read_extras(trained, name) if trained else None
            return kind.task_class()(name, head, problem.settings, self._tokenizer.max_seq_length, extras)

        return [task(each, each.head) if each.head else each.own_task for each in self._problems]

    def _encode(self, task: Task, examples: Sequence[Any], where: str) -> list[list[Row]]:
        with no_collection():
            rows = [task.encode(example, self._tokenizer) for example in examples]
        fix = (kind_of_head(task.head) if isinstance(task, HeadTask) else TaskKind).training.fix_for_cuts
        warn_of_lost_text(rows, self._tokenizer, where, fix)
        return rows

    def _training_rows(self) -> tuple[list[Row], list[Row]]:
        rows: list[Row] = []
        examples = []
        for number, (problem, task) in enumerate(zip(self._problems, self._tasks, strict=True)):
            own = [row for each in self._encode(task, problem.train, f"to train {problem.name} on") for row in each]
            examples.append({**(own[0] if own else {}), **task.feature_examples()})
            rows += [self._whole.row_of(number, row) for row in own] if isinstance(self._whole, MultiTask) else own
        return rows, examples

    def _feeds(self, executor: Executor) -> Feeds:
        return Feeds(self._run, executor.program.backend.plan, self._records)

    def _digest(self, as_json: Any) -> str:
        digest, names = hashlib.sha256(), all_features(self._whole)
        for row in self._train_rows:
            digest.update(json.dumps([row.get(name) for name in names], default=as_json).encode())
        return digest.hexdigest()

    def execute(self, claim: FolderClaim) -> RunResult:
        run, rows, digest = self._run, len(self._train_rows), self._digest(str)
        trained_on = run.description.get("train_digest", digest)
        if rows and trained_on != digest and trained_on != self._digest(_in_full):
            raise resuming.other_examples(run)
        claim.make_folder(run)
        self._run = run = run.resumed() if rows else run
        heads = {problem.name: problem.head for problem in self._problems if problem.head}
        if rows and self._run.steps <= run.saved_step:
            say(f"Nothing to do in training: {run.folder.path} is at step {run.saved_step:,} of {self._run.steps:,}.")
            for name in (name for head in heads.values() for name in kind_of_head(head).training.later_settings):
                run.remember(name)
        elif rows:
            more: dict[str, Any] = {}
            if not heads:
                more["own_task"] = own_task.described(self._whole, self._train_rows)
            run.write(heads=heads_to_json(heads), train_digest=digest, split=self._keep_sides(), **more)
        for problem in self._problems:
            if problem.head:
                kind_of_head(problem.head).heads.keep_settings(run, problem)
        return self._on_devices()

    def _fit_to_vectors(self) -> None:
        """Gives the source the head's first weights."""
        run, (problem,) = self._run, self._problems
        assert run.model.source and problem.head
        source = from_vectors.with_embedders_layers(run.model.source, problem)
        task = HeadLogits(problem.name, from_vectors.without_classifier(problem.head))
        outputs = forward(run, run.model._replace(source=source), task, self._train_rows).outputs
        vectors = unit_vectors(np.array([each["logits"] for each in outputs], np.float64))
        layer = world.on_first(lambda: from_vectors.fitted_layer(problem, vectors).tolist())()
        source = from_vectors.with_layer(source, problem, np.array(layer))
        self._run = replace(run, model=run.model._replace(source=source))

    def _on_devices(self) -> RunResult:
        if from_vectors.starts_from_vectors(self._problems):
            self._fit_to_vectors()
        run = self._run
        longest = max((len(row["input_ids"]) for row in self._train_rows), default=1)
        segments = math.ceil(longest / self._tokenizer.max_seq_length)
        with contextlib.ExitStack() as stack:
            if not self._train_rows:  # such a launch holds no lock, so it keeps clear of the records that others read
                scratch = files.scratch_folder(run.folder.file("records/launch"))
                self._records = world.on_first(stack.enter_context)(scratch)
            return execute(run, self._whole, self._work, segments=segments)

    def _lineage(self) -> Lineage:
        return Lineage.of(self._run, self._run.model.source)

    @world.on_first
    def _keep_sides(self) -> str:
        """Stores which texts the run trains on and holds out, and returns how they were split."""
        lineage = self._lineage()
        if lineage.is_resumed and lineage.is_by_position:
            return BY_POSITION
        lineage.pass_on(self._run.folder)
        keep_sides(self._run.folder, self._problems[0].sides)
        return BY_CONTENT

    def _train_feed(self, executor: Executor) -> Feed:
        whole, defaults = self._whole, self._feature_examples[0]
        if isinstance(whole, MultiTask):
            defaults = {k: v for n, row in enumerate(self._feature_examples) for k, v in whole.row_of(n, row).items()}
        return self._feeds(executor).for_training(whole, self._train_rows, defaults)

    def _work(self, executor: Executor) -> RunResult:
        run, settings = self._run, self._settings
        has_evaluation = any(problem.evaluations for problem in self._problems)
        evaluator = None
        if has_evaluation:
            measure = functools.partial(self._measure, executor)
            evaluator = Evaluator(scoring_of(run, self._problems), metrics_of(run, self._problems), measure)
        evaluations = Evaluations(run, executor, evaluator, trains=bool(self._train_rows))
        if self._train_rows:
            an_epoch = math.ceil(len(self._train_rows) / settings.train_batch_size)
            every = settings.steps_per_eval or (an_epoch if settings.keeps_best else self._run.steps)
            metrics = evaluations.train(functools.cache(lambda: self._train_feed(executor)), self._run.steps, every)
        else:
            self._tasks = self._make_tasks(run.model.source if has_evaluation else None)
            metrics = evaluations.evaluate()

        first_predictions: list[Any] = []
        best = run.folder.best_checkpoint() if settings.keeps_best else None
        if best:
            say(f"The best weights are those of step {run.folder.best()['step']:,}: use {run.folder.file('best')}.")
        checkpoint = best or run.folder.latest_checkpoint()
        step = step_of(checkpoint) if checkpoint else 0
        self._report(executor, best, step, evaluations.results_folder(run.folder.saved_step()))
        trained = open_run(run.folder, checkpoint) if checkpoint else run.model.source
        predict = functools.partial(self._predict_once, executor, checkpoint)
        for problem, task in zip(self._problems, self._tasks, strict=True):
            if problem.train and trained:
                held_out = problem.evaluations.get("", ())
                task.after_training(Trained(problem.train, held_out, predict, trained, settings.seed))
        if any(problem.tests for problem in self._problems):
            self._tasks = self._make_tasks(trained)
        for number, problem in enumerate(self._problems):
            for prefix, examples in problem.tests.items():
                predictions = self._predict(executor, number, prefix, True, best).predictions
                first_predictions = first_predictions or predictions
                if problem.head:
                    texts = kind_of_head(problem.head).prediction_files(examples, predictions)
                    origin = origin_of(run, step, problem.data_names.tests[prefix], f"{len(examples):,} examples")
                    start = own_prefix(problem, self._problems) + prefix
                    self._write({start + name: text for name, text in texts.items()}, origin)
        return run.result(metrics, first_predictions)

    @world.on_first
    def _write(self, texts: dict[str, str], origin: dict[str, Any]) -> None:
        with editing_origins(self._run.folder) as origins:
            for name, text in texts.items():
                files.write(self._run.folder.file(name), text.encode(errors="replace"))
                origins[name] = origin
        say(f"Wrote {', '.join(texts)} in {self._run.folder.path}")

    def _report(self, executor: Executor, best: str | None, step: int, folder: RunFolder) -> None:
        """Reports by class on the weights that the run predicts with, and leaves the heads fitted to them."""
        if step != self._run.folder.saved_step() and self._breakdowns:
            self._measure(executor, best)
        elif not self._breakdowns:
            self._fit_heads(executor, best)
        self._write_reports(step, folder)

    @world.on_first
    def _write_reports(self, step: int, folder: RunFolder) -> None:
        for (number, prefix), breakdown in self._breakdowns.items():
            problem = self._problems[number]
            with editing_origins(folder) as origins:
                written = report(breakdown, problem, folder, own_prefix(problem, self._problems) + prefix, step)
                origins |= dict.fromkeys(written, origin_of(self._run, step, *evaluation_named(problem, prefix)))

    def _fit_heads(self, executor: Executor, checkpoint: str | None) -> None:
        """Gives each task the head that goes with these weights."""
        step = step_of(checkpoint) if checkpoint else self._run.folder.saved_step()

        def evaluate(number: int) -> Breakdown | None:
            prefix = next(iter(self._problems[number].evaluations))
            return self._predict(executor, number, prefix, False, checkpoint).breakdown

        for number, (problem, task) in enumerate(zip(self._problems, self._tasks, strict=True)):
            if isinstance(task, HeadTask):
                rules = kind_of_head(task.head).heads
                task.head = rules.at_step(self._run, problem, step, functools.partial(evaluate, number)) or task.head
                self._problems[number] = replace(problem, head=task.head)

    def _measure(self, executor: Executor, checkpoint: str | None = None) -> Measured:
        results: dict[str, float] = {}
        records: list[dict[str, Any]] = []
        self._fit_heads(executor, checkpoint)
        for number, (problem, task) in enumerate(zip(self._problems, self._tasks, strict=True)):
            for prefix, examples in problem.evaluations.items():
                is_test = problem.evaluations is problem.tests
                whole_prefix = own_prefix(problem, self._problems) + prefix
                outputs, verdicts, predictions, breakdown = self._predict(executor, number, prefix, is_test, checkpoint)
                scores = {**task.metrics(outputs), **task.score(examples, verdicts)}
                if breakdown:
                    scores |= breakdown.scores()
                    self._breakdowns[number, prefix] = breakdown
                results |= {whole_prefix + name: value for name, value in scores.items()}
                where = {"set": whole_prefix.rstrip("_") or problem.name}
                for example, prediction in zip(examples, predictions, strict=False):
                    shown = (
                        kind_of_head(problem.head).training.as_shown(example, problem.head) if problem.head else example
                    )
                    records.append(where | {"example": shown, "prediction": prediction})
        return Measured(results, lambda: records)

    def _predict(
        self, executor: Executor, number: int, prefix: str, is_test: bool, checkpoint: str | None = None
    ) -> _Predicted:
        problem = self._problems[number]
        examples = (problem.tests if is_test else problem.evaluations)[prefix]
        task, purpose, folder = self._tasks[number], "predict" if is_test else "evaluate", self._run.folder
        name = f"{purpose}-{prefix}{problem.name}"
        key = (name, checkpoint or folder.latest_checkpoint(), problem.head)
        if self._last_predicted[:1] == (key,):  # a file to predict may be scored too
            return self._last_predicted[1]
        size = (is_test and self._settings.predict_batch_size) or self._settings.evaluation_batch_size
        ready = task.after_first_pass(examples, functools.partial(self._predict_once, executor, checkpoint))
        if name not in self._prepared or ready is not examples:
            rows = self._encode(task, ready, f"to {purpose}")
            defaults = self._feature_examples[number]
            self._prepared[name] = rows, self._feeds(executor).in_order(task, rows, defaults, name, size)
        rows, batches = self._prepared[name]
        if not self._train_rows or folder.saved_step() >= self._run.steps or ready is not examples:
            executor.close(but=batches.feed)  # each graph holds its own copy of the weights
        kept: dict[str, np.ndarray] = {}

        def computed() -> Iterator[tuple[int, Outputs]]:
            for row, outputs in self._outputs(name, batches, executor, checkpoint):
                for output in outputs.keys() & (outputs if task.metric_outputs is None else task.metric_outputs):
                    value = outputs[output]
                    if output not in kept:
                        kept[output] = np.zeros((len(batches.row_numbers), *value.shape), value.dtype)
                    kept[output][row] = value
                yield row, outputs

        is_read = is_test or self._settings.save_eval_predictions or self._run.scorer
        is_scored = not is_test or problem.evaluations is problem.tests
        breakdown = task.breakdown(examples) if is_scored and isinstance(task, HeadTask) else None

        def kept_of(n: int, prediction: Any) -> tuple[Any, Any]:
            if breakdown:
                breakdown.add(n, prediction)
            return task.verdict(examples[n], prediction) if is_scored else None, prediction if is_read else None

        found = in_order((n, kept_of(n, each)) for n, each in decoded(task, ready, rows, computed()))
        verdicts, predictions = map(list, zip(*found, strict=True))
        self._last_predicted = key, _Predicted(kept, verdicts, predictions if is_read else [], breakdown)
        return self._last_predicted[1]

    def _outputs(
        self, name: str, batches: Batches, executor: Executor, checkpoint: str | None
    ) -> Iterator[tuple[int, Outputs]]:
        return batches.outputs(executor, checkpoint)

    def _predict_once(
        self, executor: Executor, checkpoint: str | None, task: Task, examples: Sequence[Any]
    ) -> list[Any]:
        """Returns the predictions of a helper task, over the same weights as the main one."""
        rows, size = self._encode(task, examples, "to predict"), self._settings.evaluation_batch_size
        batches = self._feeds(executor).in_order(task, rows, task.feature_examples(), "first-pass", size)
        executor.close()
        return in_order(decoded(task, examples, rows, batches.outputs(executor, checkpoint)))
