"""The optional parts of a `TaskKind`. Each has defaults, so a kind overrides only what differs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import NoSettings
from mtf_bert.config.heads import Head
from mtf_bert.config.limits import MAX_SEQ_LENGTH
from mtf_bert.messages import printable
from mtf_bert.tasks.breakdown import Breakdown
from mtf_bert.tasks.problem import Paths, Problem
from mtf_bert.text.inputs import InferenceInput, InputColumns

if TYPE_CHECKING:
    from mtf_bert.run_setup.run_plan import RunPlan
    from mtf_bert.tokenization.tokenizer import Tokenizer
    from mtf_bert.weights.source import Source

COLUMN_FLAGS = ("text_column", "text_pair_column", "label_column", "label_type")


class FileRules:
    """Where its data lies, and how its files are told from those of other kinds."""

    benchmarks: Collection[str] = ()
    """Further names for --task_name, each of a public data set."""
    input_columns = InputColumns()
    """The columns that a table of inputs may have, unless flags name others."""
    exclusive_format = ""
    """The name of its files' format, if no other kind of head can predict from them."""

    def paths(self, settings: Any) -> Paths:
        given = (settings.train_file, settings.eval_file, settings.predict_file)
        return Paths(*({"": path} if path else {} for path in given))

    def read_inputs(self, path: str, has_format: bool, settings: Any) -> Iterable[InferenceInput] | None:
        """Yields the inputs of `mtf-bert predict` as it reads them. None leaves them to be read as a table, or lines.

        `has_format` says that the file is in some task's own format.
        """
        return None

    def files_in(self, folder: str) -> Sequence[str]:
        """Returns the files that it would read from a folder, if it reads folders."""
        return ()

    def recognises_row(self, row: Mapping[str, Any], settings: Any) -> bool:
        """Says whether a table of labelled examples with this first row is its own."""
        return False

    def column_flags(self, settings: Any) -> Collection[str]:
        """Returns those of `COLUMN_FLAGS` that it follows."""
        return ()


class SplitRules:
    """What keeps its held-out examples apart from those that it trains on."""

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


class HeadRules:
    """How a trained head is taken over, adjusted and served."""

    kinds: Sequence[str] = ()
    """The kinds of its `Head`s, where they are not just its own name."""
    serving_length = MAX_SEQ_LENGTH
    usage = "predict {} --predict_file my_texts.txt"
    """A command that uses a trained model, whose path goes in the braces."""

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

    def summary(self, head: Head) -> str:
        shown = ", ".join(map(printable, head.labels[:8])) + (", ..." if head.labels[8:] else "")
        return f"{head.kind} with {len(head.labels)} labels ({shown})" if head.labels[1:] else head.kind

    def read_extras(self, source: "Source", name: str) -> Any:
        """Reads what a trained head keeps beside its weights."""
        return None

    def keep_settings(self, run: "RunPlan[Any]", problem: Problem) -> None:
        """Stores what this launch's flags change of a head that the run already has."""

    def at_step(
        self, run: "RunPlan[Any]", problem: Problem, step: int, evaluate: Callable[[], Breakdown | None]
    ) -> Head | None:
        """Returns the head that predicts with that step's weights. It may `evaluate` them, to fit itself."""
        return problem.head

    def check_inputs(self, examples: Sequence[Any], head: Head) -> None:
        """Refuses inputs of `predict` that do not suit a trained head."""


class TrainingRules:
    """Its defaults for a run, and how its examples get ready for one."""

    later_settings: Sequence[str] = ()
    """The settings of a stage that may be added to a finished run."""
    training_length = 128
    learning_rate_factor = 1.0
    fewest_steps = 100
    """By default, a new head trains for at least so many."""
    trains_alone = False
    """Whether its rows can't share a batch with those of other tasks."""
    has_document_rows = False
    """Whether a row is a whole document, so that batches are as small as the layout allows."""
    accumulates_unasked = False
    """Whether a large batch is cut into micro-batches by default."""
    fix_for_cuts = "Raise --max_seq_length"

    def checked_settings(self, settings: Any) -> Any:
        """Returns a task's settings as the rest reads them, before any file is opened."""
        return settings

    def prepare(self, problem: Problem, head: Head, paths: Paths, is_resumed: bool) -> Problem:
        """Checks the examples against the head, and returns them as the `Task` takes them."""
        return problem

    def with_tokenizer(self, problem: Problem, tokenizer: "Tokenizer") -> Problem:
        """Returns the prepared examples, after any change that depends on their tokens."""
        return problem

    def run_defaults(self, problem: Problem, run: Any) -> Mapping[str, Any]:
        """Returns its own defaults for a run's settings. `run.chosen` has those that the user gave."""
        return {}

    def check_model(self, problem: Problem, config: BertConfig) -> None:
        """Refuses settings that do not suit the model."""

    def counted(self, examples: Sequence[Any]) -> str:
        """Says how many examples there are to evaluate, given them as `prepare` returned them."""
        return f"{len(examples):,}"

    def as_shown(self, example: Any, head: Head) -> Any:
        """Returns a prepared example as a scorer sees it: in the terms of its prediction."""
        return example


class EvaluationRules:
    """What `mtf-bert evaluate` needs, beyond what the evaluation of a run does."""

    settings: type = NoSettings
    """The dataclass of those of its flags that `evaluate` takes beside its `options`."""

    def labels_in(self, examples: Sequence[Any]) -> Collection[str]:
        """Returns the names of the classes that examples have as they were read."""
        return ()

    def label_pairs(self, example: Any, prediction: Any, head: Head) -> Iterable[tuple[str, str]]:
        """Pairs the true labels of a prepared example with those that were predicted in their places."""
        return ()

    def is_search(self, examples: Sequence[Any]) -> bool:
        """Says whether prepared examples are queries and a corpus, whose results a reranker may put in order."""
        return False
