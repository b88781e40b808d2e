"""The files, columns and labels of the GLUE tasks and XNLI."""

import re
from dataclasses import dataclass, field, replace

from mtf_bert.config.finetuning import TableSettings
from mtf_bert.config.heads import Head
from mtf_bert.messages import UserError, warn
from mtf_bert.storage import files
from mtf_bert.text.labelled import LabelledText, texts_in
from mtf_bert.text.rows import MissingColumn, Table, TableRow, Wanted, column_key
from mtf_bert.text.tables import parse_table, parse_without_header, read_table_text

_BINARY, _ENTAILMENT = ("0", "1"), ("entailment", "not_entailment")
_INFERENCE = ("contradiction", "entailment", "neutral")
_PAIR = ("sentence1", "sentence2")


@dataclass(frozen=True)
class Benchmark:
    texts: tuple[str, ...]
    label: str
    labels: tuple[str, ...]
    """The class names. A regression task has none."""
    train: str = "train.tsv"
    evaluation: dict[str, str] = field(default_factory=lambda: {"": "dev.tsv"})
    """Each evaluation set's file, by the prefix of its results."""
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
_XNLI_TRAINING_COLUMNS = ["sentence1", "sentence2", "gold_label"]
_QQP_COLUMNS = ["id", "qid1", "qid2", "question1", "question2", "is_duplicate"]


def plain_name(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def benchmark_folder(name: str, data_dir: str) -> str:
    """Returns a benchmark's folder. `data_dir` is that folder itself, or has a folder for each benchmark."""
    if not files.is_folder(data_dir):
        raise UserError(f"--data_dir {data_dir} is not a folder. Check the path.")
    inside = [files.join(data_dir, each) for each in files.names_in(data_dir) if plain_name(each) == name]
    return inside[0] if inside else data_dir


def _split_at_tabs(text: str, columns: list[str], path: str, skips_broken: bool) -> Table:
    lines = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if broken := [number for number, fields in lines if len(fields) != len(columns)]:
        if not skips_broken:
            raise UserError(f"{path}, line {broken[0]}, does not have {len(columns)} fields apart by tabs.")
        warn(f"{path}: skipped {len(broken)} broken lines, the first being line {broken[0]}.")
    rows = [
        TableRow(number, dict(zip(columns, fields, strict=True)))
        for number, fields in lines
        if len(fields) == len(columns)
    ]
    return Table(path, columns, rows)


def _cola_without_header(text: str, path: str) -> Table:
    """Parses CoLA, in which quotes are plain text. A spreadsheet may have added some, or changed the separator."""
    if all(re.fullmatch(r'[^\t"]*\t[^\t"]*\t[^\t]*\t[^\t]*|\s*', line) for line in text.split("\n")):
        return _split_at_tabs(text, _COLA_COLUMNS, path, skips_broken=False)
    return parse_without_header(text, path, _COLA_COLUMNS)


def read_benchmark(name: str, path: str, language: str, encoding: str | None, has_labels: bool) -> list[LabelledText]:
    benchmark = BENCHMARKS[name]
    text = read_table_text(path, encoding)
    if name == "cola" and "sentence" not in map(
        column_key, re.split("[\t,;]", text.lstrip().partition("\n")[0].replace('"', ""))
    ):
        table = _cola_without_header(text, path)
    elif name == "xnli" and text.startswith("premise\thypo\tlabel\n"):
        table = _split_at_tabs("\n" + text.partition("\n")[2], _XNLI_TRAINING_COLUMNS, path, skips_broken=False)
    elif name == "qqp" and text.startswith(
        "\t".join(_QQP_COLUMNS) + "\n"
    ):  # first released with a few lines broken in two
        table = _split_at_tabs("\n" + text.partition("\n")[2], _QQP_COLUMNS, path, skips_broken=True)
    else:
        try:
            table = parse_table(text, path, Wanted(benchmark.texts[0], keeps_empty_rows=not has_labels))
        except MissingColumn:
            table = Table(path, [], [])
    needed = [*benchmark.texts, benchmark.label] if has_labels else benchmark.texts
    if missing := [column for column in needed if not table.has(column)]:
        fix = "Check --task_name" if table.columns else "If its header is missing, add one; else check --task_name"
        raise UserError(f"{path} is not a file of {name}: it has no column '{missing[0]}'. {fix}.")
    header, rows = table.columns, table.rows
    rows = [row for row in rows if row.cells.get("language", language) == language]
    if not rows:
        raise UserError(f"{path} has no rows{f' in --language {language}' if 'language' in header else ''}.")
    columns = TableSettings(
        text_column=benchmark.texts[0], text_pair_column=(*benchmark.texts, None)[1], label_column=(benchmark.label,)
    )
    table.harmless.update(header)
    if table.has("language"):
        table.take("language")
    examples = texts_in(replace(table, rows=rows), columns, has_labels)
    return [replace(each, label="contradiction") if each.label == "contradictory" else each for each in examples]
