"""The files, columns and labels of the GLUE tasks and XNLI."""

from dataclasses import dataclass, field, replace

from mtf_bert.config.finetuning import TableSettings
from mtf_bert.config.heads import Head
from mtf_bert.messages import UserError, warn
from mtf_bert.storage import files
from mtf_bert.text.labelled import LabelledText, texts_in
from mtf_bert.text.tables import Row, Table, column_key, read_table_text

_BINARY, _ENTAILMENT = ("0", "1"), ("entailment", "not_entailment")
_INFERENCE = ("contradiction", "entailment", "neutral")
_PAIR = ("sentence1", "sentence2")


@dataclass(frozen=True)
class Benchmark:
    texts: tuple[str, ...]
    label: str
    labels: tuple[str, ...]
    """Empty for a number."""
    train: str = "train.tsv"
    evaluation: dict[str, str] = field(default_factory=lambda: {"": "dev.tsv"})
    """Each set's file, by the prefix of its results."""
    test: dict[str, str] = field(default_factory=lambda: {"": "test.tsv"})

    @property
    def head(self) -> Head:
        return Head("classification", self.labels) if self.labels else Head("regression", ("score",))


BENCHMARKS = {
    "cola": Benchmark(("sentence",), "label", _BINARY),
    "sst2": Benchmark(("sentence",), "label", _BINARY),
    "mrpc": Benchmark(("#1 String", "#2 String"), "Quality", _BINARY),
    "qqp": Benchmark(("question1", "question2"), "is_duplicate", _BINARY),
    "stsb": Benchmark(_PAIR, "score", ()),
    "mnli": Benchmark(
        _PAIR,
        "gold_label",
        _INFERENCE,
        evaluation={"": "dev_matched.tsv", "mismatched_": "dev_mismatched.tsv"},
        test={"": "test_matched.tsv", "mismatched_": "test_mismatched.tsv"},
    ),
    "qnli": Benchmark(("question", "sentence"), "label", _ENTAILMENT),
    "rte": Benchmark(_PAIR, "label", _ENTAILMENT),
    "wnli": Benchmark(_PAIR, "label", _BINARY),
    "xnli": Benchmark(
        _PAIR, "gold_label", _INFERENCE, "multinli/multinli.train.{}.tsv", {"": "xnli.dev.tsv"}, {"": "xnli.test.tsv"}
    ),
}
_COLA_COLUMNS = ["source", "label", "mark", "sentence"]
_XNLI_TRAINING_COLUMNS = {"premise": "sentence1", "hypo": "sentence2", "label": "gold_label"}


def plain_name(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def benchmark_folder(name: str, data_dir: str) -> str:
    """`data_dir` is the task's own folder, or holds one for each task."""
    if not files.is_folder(data_dir):
        raise UserError(f"--data_dir {data_dir} is not a folder. Check the path.")
    inside = [files.join(data_dir, each) for each in files.names_in(data_dir) if plain_name(each) == name]
    return inside[0] if inside else data_dir


def read_benchmark(name: str, path: str, language: str, encoding: str | None, has_labels: bool) -> list[LabelledText]:
    """Quotes in these files are plain text."""
    benchmark = BENCHMARKS[name]
    lines = [
        (n, line.split("\t")) for n, line in enumerate(read_table_text(path, encoding).split("\n"), 1) if line.strip()
    ]
    header = list(map(column_key, lines[0][1])) if lines else []
    if name == "cola" and "sentence" not in header:
        header = _COLA_COLUMNS
    else:
        lines = lines[1:]
    if name == "xnli" and "premise" in header:
        header = [_XNLI_TRAINING_COLUMNS.get(column, column) for column in header]
    if missing := [c for c in (*benchmark.texts, *[benchmark.label] * has_labels) if column_key(c) not in header]:
        raise UserError(f"{path} is not a file of {name}: it has no column '{missing[0]}'. Check --task_name.")

    broken = [number for number, fields in lines if len(fields) != len(header)]
    if broken and (name != "qqp" or not has_labels):  # QQP as first released has a few lines broken in two
        raise UserError(f"{path}, line {broken[0]}, does not have the {len(header)} fields of {name}.")
    if broken:
        warn(f"{path}: skipped {len(broken)} broken lines, the first being line {broken[0]}.")
    rows = [Row(n, dict(zip(header, fields, strict=True))) for n, fields in lines if len(fields) == len(header)]
    rows = [row for row in rows if row.cells.get("language", language) == language]
    if not rows:
        raise UserError(f"{path} has no rows{f' in --language {language}' if 'language' in header else ''}.")
    columns = TableSettings(
        text_column=benchmark.texts[0], text_pair_column=(*benchmark.texts, None)[1], label_column=(benchmark.label,)
    )
    examples = texts_in(Table(path, header, rows), columns, has_labels)
    return [replace(each, label="contradiction") if each.label == "contradictory" else each for each in examples]
