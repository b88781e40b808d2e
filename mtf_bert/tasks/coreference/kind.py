"""Coreference, as the commands see it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from mtf_bert.config.heads import Head
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.tasks.coreference.document import Document
from mtf_bert.tasks.coreference.folders import conll_files, read_documents
from mtf_bert.tasks.coreference.plain import plain_document
from mtf_bert.tasks.coreference.predictions import predictions_as_conll
from mtf_bert.tasks.coreference.reader import looks_like_coref, parse_coref
from mtf_bert.tasks.coreference.settings import CoreferenceSettings, MentionSettings
from mtf_bert.tasks.kind import TaskKind, json_lines
from mtf_bert.tasks.parts import FileRules, HeadRules, SplitRules, TrainingRules
from mtf_bert.tasks.problem import Problem
from mtf_bert.text.inputs import InferenceInput, as_texts, inputs_in, open_inputs, single_texts


class _Files(FileRules):
    def files_in(self, folder: str) -> Sequence[str]:
        return conll_files(folder)

    def read_inputs(self, path: str, has_format: bool, settings: Any) -> Iterable[InferenceInput]:
        if settings.keep_columns and (settings.output or "").endswith("conll"):
            raise UserError("CoNLL-2012 has no place for --keep_columns. Name an --output that ends in .jsonl.")
        if files.is_folder(path):
            yield from map(InferenceInput, read_documents(path, settings.encoding))
            return
        with open_inputs(path, settings, settings.encoding, looks_like_coref) as rows:
            if isinstance(rows, str):
                yield from map(InferenceInput, parse_coref(rows, path))
            else:
                yield from single_texts(inputs_in(rows, path, settings, False))


class _Splitting(SplitRules):
    def texts_of(self, example: Document) -> Sequence[str]:
        return (" ".join(example.words),)


class _Heads(HeadRules):
    def reuse(self, stored: Head, wanted: Head, trains: bool) -> Head:
        return wanted

    def read_extras(self, source: Any, name: str) -> Any:
        from mtf_bert.tasks.coreference.agent_file import find_agent

        return find_agent(source, name)


class _Training(TrainingRules):
    trains_alone = True
    has_document_rows = True
    learning_rate_factor = 2.0
    later_settings = ("cluster_epochs",)

    def run_defaults(self, problem: Problem, run: Any) -> Mapping[str, Any]:
        problem.settings.stages()
        if run.chosen.get("cluster_epochs") and not problem.train:
            raise UserError("--cluster_epochs needs documents to learn from. Give --train_file.")
        if problem.train and problem.settings.cluster_ranking and not problem.settings.cluster_epochs:
            raise UserError("--cluster_ranking needs a cluster ranker. Train one too, with --cluster_epochs.")
        is_scored = problem.train and problem.evaluations
        return {"num_train_epochs": 8.0, "best_metric": "eval_conll_f1" if is_scored else None}


class CoreferenceKind(TaskKind):
    name = "coreference"
    score_name = "coref"
    settings = CoreferenceSettings
    options = MentionSettings
    takes_pairs = False
    files = _Files()
    splitting = _Splitting()
    heads = _Heads()
    training = _Training()

    def likeness(self, path: str, start: str) -> int:
        return 3 if looks_like_coref(start) else 0

    def read(self, path: str, settings: Any, encoding: str | None, has_labels: bool) -> Sequence[Document]:
        documents = read_documents(path, encoding)
        if (has_labels or settings.mentions == "given") and not any(each.clusters for each in documents):
            raise UserError(f"{path} marks no mentions. Its last column must hold clusters, such as (7).")
        return documents

    def head_for(self, problem: Problem) -> Head | None:
        has_singletons = any(len(own) == 1 for each in problem.train for own in each.clusters)
        return Head(self.name, (), has_singletons=has_singletons) if problem.train else None

    def task_class(self) -> Any:
        from mtf_bert.tasks.coreference.task import Coreference

        return Coreference

    def prediction_files(self, examples: Sequence[Any], predictions: Sequence[Any]) -> Mapping[str, str]:
        conll = predictions_as_conll(examples, predictions)
        return {"predictions.conll": conll, "predictions.jsonl": json_lines(predictions)}

    def prediction_keys(self, head: Head) -> Collection[str]:
        return ("clusters",)

    def as_example(self, value: Any, number: int) -> Document:
        if isinstance(value, Document):
            return value
        text, pair = as_texts(value)
        if pair is not None:
            raise UserError(f"input {number + 1} is a pair of texts, and coreference takes one. Join them.")
        return plain_document(text, str(number + 1))

    def output_text(self, examples: Sequence[Any], predictions: Sequence[Any], path: str) -> str:
        return predictions_as_conll(examples, predictions) if path.endswith("conll") else json_lines(predictions)

    def score_files(self, gold: str, predictions: str) -> Mapping[str, Any]:
        from mtf_bert.tasks.coreference.file_scores import score_files

        return score_files(gold, predictions)
