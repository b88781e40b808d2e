"""All that the commands need to know about a kind of task. None of it loads TensorFlow."""

import abc
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import NoSettings
from mtf_bert.config.heads import Head
from mtf_bert.config.limits import MAX_SEQ_LENGTH
from mtf_bert.messages import UserError, printable
from mtf_bert.tasks.problem import Paths, Problem
from mtf_bert.text.columns import accounting
from mtf_bert.text.inputs import Input, InputColumns, single_texts, stream_inputs

if TYPE_CHECKING:
    from mtf_bert.tasks.head_task import HeadTask
    from mtf_bert.tokenization.tokenizer import Tokenizer
    from mtf_bert.weights.source import Source

COLUMN_FLAGS = ("text_column", "text_pair_column", "label_column", "label_type")


_as_json = json.JSONEncoder(default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)).encode


def json_lines(values: Iterable[Any]) -> str:
    return "".join(_as_json(value) + "\n" for value in values)


class TaskKind(abc.ABC):
    """Connects a kind of task to the commands. A subclass needs a `name` and the four abstract methods."""

    name: str
    benchmarks: Collection[str] = ()
    """Further names for --task_name, each of a public data set."""
    settings: type = NoSettings
    """The dataclass of its own flags in fine-tuning."""
    options: type = NoSettings
    """The dataclass of those of its flags that `predict` takes too."""
    later_settings: Sequence[str] = ()
    """The settings of a stage that may be added to a finished run."""
    training_length, serving_length = 128, MAX_SEQ_LENGTH
    learning_rate_factor = 1.0
    takes_pairs = True
    input_columns = InputColumns()
    """The columns that a table of inputs may have, unless flags name others."""
    trains_alone = False
    """Whether its rows can't share a batch with those of other tasks."""
    has_document_rows = False
    """Whether a row is a whole document, so that batches are as small as the layout allows."""
    accumulates_unasked = False
    """Whether a large batch is cut into micro-batches by default."""
    fix_for_cuts = "Raise --max_seq_length"
    exclusive_format = ""
    """The name of its files' format, if no other kind of head can predict from them."""
    usage = "predict {} --predict_file my_texts.txt"
    """A command that uses a trained model, whose path goes in the braces."""
    score_name = ""
    """Its name in `mtf-bert score`, if it has `score_files`."""

    @property
    def head_kinds(self) -> Sequence[str]:
        return (self.name,)

    @abc.abstractmethod
    def read(self, path: str, settings: Any, encoding: str | None, has_labels: bool) -> Sequence[Any]:
        """Returns a file's examples."""

    @abc.abstractmethod
    def head_for(self, problem: Problem) -> Head | None:
        """Returns the head that the data asks for, or None if only a trained head can say."""

    @abc.abstractmethod
    def task_class(self) -> "type[HeadTask]":
        """Imports and returns its `Task`, which loads TensorFlow."""

    @abc.abstractmethod
    def as_example(self, value: Any, number: int) -> Any:
        """Returns the example for one input of `predict`: a text, a pair, a dict, a `LabelledText` or an example."""

    def examples_in(self, path: str, settings: Any, encoding: str | None, has_labels: bool) -> Sequence[Any]:
        """Returns what `read` does, and names the columns of a table that it did not take."""
        with accounting(settings.ignore_columns, has_labels=has_labels, takes_pairs=self.takes_pairs):
            return self.read(path, settings, encoding, has_labels)

    def all_inputs(self, path: str, settings: Any, encoding: str | None) -> list[Any]:
        """Returns the examples of a run's --predict_file, read as `mtf-bert predict` reads a table or lines."""
        inputs = stream_inputs(path, settings, encoding, self.takes_pairs, self.input_columns)
        if not self.takes_pairs:
            inputs = single_texts(inputs)
        examples = [self.as_example(each.example, number) for number, each in enumerate(inputs)]
        if not examples:
            raise UserError(f"{path} is empty.")
        return examples

    def likeness(self, path: str, start: str) -> int:
        """Rates from 0 to 5 how likely a file with this `start` is to be its own. The highest-rated kind reads it."""
        return 0

    def recognises_row(self, row: Mapping[str, Any], settings: Any) -> bool:
        """Says whether a table of labelled examples with this first row is its own."""
        return False

    def split_keys(self, examples: Sequence[Any], settings: Any) -> Iterable[tuple[str, Collection[str]]]:
        """Gives each example's group, which a held-out share never splits, and the labels to stratify it by."""
        return ((str(number), ()) for number in range(len(examples)))

    def texts_of(self, example: Any) -> Sequence[str]:
        """Returns the texts that make an example what it is. Examples that share one are held out together."""
        if isinstance(example, Mapping):
            texts = example.get("text"), example.get("text_pair")
        else:
            texts = getattr(example, "text", None), getattr(example, "pair", None)
        return [text for text in texts if isinstance(text, str)] or [repr(example)]

    def negatives_of(self, example: Any) -> Sequence[str]:
        return ()

    def with_negatives(self, example: Any, negatives: Sequence[str]) -> Any:
        """Returns the example with only these of its negatives."""
        return example

    def as_shown(self, example: Any, head: Head) -> Any:
        """Returns a prepared example as a scorer sees it: in the terms of its prediction."""
        return example

    def files_in(self, folder: str) -> Sequence[str]:
        """Returns the files that it would read from a folder, if it reads folders."""
        return ()

    def paths(self, settings: Any) -> Paths:
        given = (settings.train_file, settings.eval_file, settings.predict_file)
        return Paths(*({"": path} if path else {} for path in given))

    def column_flags(self, settings: Any) -> Collection[str]:
        """Returns those of `COLUMN_FLAGS` that it follows."""
        return ()

    def heads_in(self, source: "Source") -> Mapping[str, Head]:
        """Returns the heads of a source that it might go on from."""
        return source.heads

    def reuse(self, stored: Head, wanted: Head, trains: bool) -> Head | None:
        """Returns the head that goes on from a source's weights, or None if a new one must be trained."""
        theirs, ours = ({label.casefold() for label in each.labels} for each in (stored, wanted))
        return stored if theirs == ours or not trains else None

    def as_asked(self, head: Head, options: Any) -> Head:
        """Returns the head with the user's `options` applied."""
        return head if options.long_texts is None else replace(head, windowed=options.long_texts == "windows")

    def prepare(self, problem: Problem, head: Head, paths: Paths, is_resumed: bool) -> Problem:
        """Checks the examples against the head, and returns them as the `Task` takes them."""
        return problem

    def with_tokenizer(self, problem: Problem, tokenizer: "Tokenizer") -> Problem:
        """Returns the prepared examples, after any change that depends on their tokens."""
        return problem

    def balanced_weights(self, problem: Problem) -> np.ndarray | None:
        """Returns `--class_weights balanced` for the prepared training examples, or None if there are no classes."""
        return None

    def counted(self, examples: Sequence[Any]) -> str:
        """Says how many examples there are to evaluate, given them as `prepare` returned them."""
        return f"{len(examples):,}"

    def summary(self, head: Head) -> str:
        shown = ", ".join(map(printable, head.labels[:8])) + (", ..." if head.labels[8:] else "")
        return f"{head.kind} with {len(head.labels)} labels ({shown})" if head.labels[1:] else head.kind

    def run_defaults(self, problem: Problem, run: Any) -> Mapping[str, Any]:
        """Returns its own defaults for a run's settings. `run.chosen` has those that the user gave."""
        return {}

    def check_model(self, problem: Problem, config: BertConfig) -> None:  # noqa: B027
        """Refuses settings that do not suit the model."""

    def prediction_files(self, examples: Sequence[Any], predictions: Sequence[Any]) -> Mapping[str, str]:
        """Returns the name and text of each file that a run writes."""
        return {"predictions.jsonl": json_lines(predictions)}

    def read_extras(self, source: "Source", name: str) -> Any:
        """Reads what a trained head keeps beside its weights."""
        return None

    def read_inputs(self, path: str, has_format: bool, settings: Any) -> Iterable[Input]:
        """Yields the inputs of `mtf-bert predict` as it reads them. By default they are a table's rows, or lines.

        `has_format` says that the file is in some task's own format.
        """
        inputs = stream_inputs(path, settings, settings.encoding, self.takes_pairs, self.input_columns)
        return inputs if self.takes_pairs else single_texts(inputs)

    def check_inputs(self, examples: Sequence[Any], head: Head) -> None:  # noqa: B027
        """Refuses inputs of `predict` that do not suit a trained head."""

    def prediction_keys(self, head: Head) -> Collection[str]:
        """Returns the keys of a prediction, so that `predict` finds a clash with --keep_columns before it starts."""
        return ()

    def output_text(self, examples: Sequence[Any], predictions: Sequence[Any], path: str) -> str:
        """Returns what `mtf-bert predict` adds to that path for one piece of its input."""
        return json_lines(predictions)

    def score_files(self, gold: str, predictions: str) -> Mapping[str, Any]:
        """Scores a file of predictions against a file of answers, in percent."""
        raise UserError(f"{self.name} has no scorer of files.")
