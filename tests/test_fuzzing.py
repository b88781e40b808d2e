"""Mutates a sound input for each parser. The result must be a `UserError`, or agree with a plainer reading.

`FUZZ_ROUNDS` and `FUZZ_SEED` give a longer or another run.
"""

import contextlib
import csv
import gzip
import io
import json
import math
import os
import random
import re
import signal
import tomllib
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from mtf_bert import UserError
from mtf_bert.cli.flags import parse_flags
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.declare import chosen_values, declared
from mtf_bert.config.finetuning import TableSettings
from mtf_bert.config.text import CorpusSettings
from mtf_bert.data.ratios import read_ratios
from mtf_bert.data.tfrecord import encode_record, first_damage, read_examples
from mtf_bert.families.registry import read_config
from mtf_bert.layout.notation import MAX_PROCESSORS, parse_mesh, parse_rules, spell
from mtf_bert.layout.plan import make_plan
from mtf_bert.layout.registry import read_layout
from mtf_bert.storage.decoding import read_text
from mtf_bert.storage.structured import read_yaml
from mtf_bert.tasks.classification import glue, labels
from mtf_bert.tasks.coreference.reader import parse_coref, read_coref
from mtf_bert.tasks.coreference.writer import coref_text
from mtf_bert.tasks.squad import reader as squad
from mtf_bert.tasks.tagging import reader as conll
from mtf_bert.tasks.tagging.kind import TaggingKind
from mtf_bert.text import labelled
from mtf_bert.text.corpus import Corpus
from mtf_bert.text.unsupported import is_conllu
from mtf_bert.tokenization.tokenizer import Tokenizer
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, UNK, Vocabulary
from mtf_bert.tokenization.vocabulary_files import read_tokens
from mtf_bert.weights.finding import open_source
from tests.support.formats import FORMATS, as_json_lines
from tests.support.reading import problem_of, read_conll
from tests.support.settings import FinetuneSettings

pytestmark = pytest.mark.slow

PIECES = [
    *"\t\n\r \0,;|\"'[]{}:#&*!-=.~\\\ufeff\xa0\u2028²٣é中",
    *r"null true NaN 1e999 -1 0 1.5 1,5 \ud800 \u0000 \r \n [] {} -- --no &a *a <<: !!set".split(),  # noqa: SIM905
]
VALUES = [None, True, -1, 0, 1.5, 10**30, "", "x", "false", "\ud800", "\0", [], [[]], ["x", 1], {}, {"x": {}}, math.nan]
SECONDS_OF_A_HANG = 10


def with_a_value_changed(value, draw):
    if not (value and isinstance(value, dict | list)) or draw.random() < 0.1:
        return draw.choice(VALUES)
    key, value = draw.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
    value[key] = with_a_value_changed(value[key], draw)
    return value


def mutated(sample, draw):
    if sample[:1] == b"{" and draw.random() < 0.5:
        first, newline, rest = sample.partition(b"\n")
        return json.dumps(with_a_value_changed(json.loads(first), draw)).encode() + newline + rest
    data = bytearray(sample)
    for _ in range(draw.choice([1, 1, 2, 4])):
        start, other = draw.randint(0, len(data)), draw.randint(0, len(data))
        piece = draw.choice([draw.choice(PIECES).encode()] * 5 + [b"", data[other : other + 20], draw.randbytes(1)])
        repeats = 20_000 if draw.random() < 0.002 else 1  # shows work that grows with a square
        data[start : start + draw.choice([0, 0, 1, 1, 3, 12])] = piece * repeats
    if draw.random() < 0.03:
        data = draw.choice([gzip.compress(data, mtime=0), data.decode(errors="replace").encode("utf-16")])
    return bytes(data[: draw.randint(0, len(data))] if draw.random() < 0.05 else data)


def text_of(path):
    return read_text(path, 1 << 30)


def check_table(path):
    examples = labelled.read_texts(path, TableSettings(), None, True)
    head = labels.find_head(examples, None)
    assert len(labels.numbered(examples, head)) == len(examples) and "".join(head.labels).encode()
    text = text_of(path).replace("\n\ufeff", "\n")
    if path.endswith("jsonl"):
        assert len(examples) >= sum(line.startswith('{"') for line in text.split("\n")) or text.lstrip()[0] == "["
    elif text.startswith("text,label\n") and text.lower().count("label") == 1:
        rows = [row for row in csv.reader(io.StringIO(text), skipinitialspace=True) if "".join(row).strip()]
        assert [each.text for each in examples] == [row[0] for row in rows[1:]]
    elif text.startswith("label\ttext\n") and text.lower().count("label") == 1 and '"' not in text:
        rows = [[*line.split("\t"), ""] for line in text.split("\n") if line.strip()]
        assert [each.text for each in examples] == [row[1] for row in rows[1:]]


def check_conll(path):
    sentences = read_conll(path)
    conll.check_tags(sentences, conll.find_tags(sentences))
    lines = dict(enumerate(text_of(path).replace("\n\ufeff", "\n").split("\n"), 1))
    for each in sentences:
        for number, (word, tag) in enumerate(zip(each.words, each.tags, strict=True), each.line):
            line = lines.pop(number).strip(" \t")
            starts, ends = ((cell, '"' + cell.replace('"', '""') + '"') for cell in (word, tag))
            assert word and tag and line.startswith(starts) and line.endswith(ends)
    lines = {number: line for number, line in lines.items() if number > min(sentences[0].line, 5)}  # below any title
    assert all(not line.strip() or line.lstrip(" \t").startswith(("#", '"#', "-DOCSTART-")) for line in lines.values())


def check_conllu(path):
    sentences, text = TaggingKind().read(path, FinetuneSettings(), None, True), text_of(path)
    if is_conllu(text) and '"' not in text:
        rows = [re.split("\t| {2,}", line.lstrip("\ufeff").strip()) for line in text.split("\n")]
        found = [pair for each in sentences for pair in zip(each.words, each.tags, strict=True)]
        assert found == [(row[1], row[3]) for row in rows if row[0].isdigit()]


def json_records(path):
    return [json.loads(line.lstrip("\ufeff"), strict=False) for line in text_of(path).split("\n") if line.strip()]


def check_tagged_rows(path):
    sentences = problem_of(path, task_name="tagging").train
    if text_of(path).count('\n{"tokens":') == text_of(path).count("{") - 1 == 1 and text_of(path)[:10] == '{"tokens":':
        assert [list(x.words) for x in sentences] == [list(map(str, x["tokens"])) for x in json_records(path)]


def check_flat_squad(path):
    questions = squad.read_squad(path)
    if all("answers" in each for each in json_records(path)) and all(each.answers for each in questions):
        texts = [each["answers"]["text"] for each in json_records(path)]
        assert [list(each.answers) for each in questions] == [[x] if isinstance(x, str) else x for x in texts]


def check_binary_table(path):
    assert labelled.read_texts(path, TableSettings(), None, True)


def check_benchmark(path):
    name = path.removesuffix(".tsv")
    examples = glue.read_benchmark(name, path, "en", None, True)
    labels.numbered(examples, glue.BENCHMARKS[name].head)
    text = text_of(path).replace("\n\ufeff", "\n")
    rows = [line.split("\t") for line in text.split("\n") if line.strip()]
    if '"' not in text and all(len(row) == 4 for row in rows) and text.lower().count("sentence") == 2 * (name == "rte"):
        if name == "cola":
            assert [each.text for each in examples] == [row[3] for row in rows]
        elif text.startswith("index\tsentence1\tsentence2\t"):
            assert [[each.text, each.pair] for each in examples] == [row[1:3] for row in rows[1:]]


def check_coref(path):
    documents = read_coref(path)
    assert all(0 <= start < end <= len(each.words) for each in documents for start, end in each.mentions)
    lines = [line.lstrip("\ufeff ") for line in text_of(path).split("\n")]
    assert sum(len(each.words) for each in documents) >= sum(line.startswith("d\t") for line in lines)
    assert parse_coref(coref_text(documents), path) == documents


def check_squad(path):
    questions = squad.read_squad(path)
    records = [q for a in json.loads(text_of(path))["data"] for p in a["paragraphs"] for q in p["qas"]]
    assert [each.question for each in questions] == [record["question"] for record in records]
    for each in squad.usable_for_training(questions, path, True):
        assert not each.answers or each.context[slice(*each.answer_span())].split() == each.answers[0].split()


def check_corpus(path):
    corpus = Corpus(CorpusSettings(corpus=(path,), min_document_chars=0))
    found, text = " ".join(each.text for each in corpus.passages()), text_of(path)
    if "JSON Lines" in corpus.kinds.values():
        records = [json.loads(line.lstrip("\ufeff"), strict=False) for line in text.split("\n") if line.strip()]
        text = " ".join(v or "" for each in records for k, v in each.items() if k.strip().lower() == "text")
    expected = re.sub("[\ud800-\udfff\ufeff]", "", text)
    assert found.encode().decode().replace("\ufeff", "").split() == expected.split()


def check_vocabulary(path):
    tokens = read_tokens(path)
    assert tokens == [line.strip(" \t") for line in text_of(path).split("\n")][: len(tokens)]
    (number,) = Tokenizer(Vocabulary.of(tokens), 8).tokenize("a").ids
    assert tokens[number] == ("a" if "a" in tokens else UNK)


def check_ratios(path):
    tokens = ["the", "##,", "1", "é"]
    ratios = dict(zip(tokens, read_ratios(path, Vocabulary.of(tokens), None), strict=True))
    assert all(0 <= each < math.inf for each in ratios.values())
    text = text_of(path)
    for token, _, rest in (line.partition(" ") for line in text.split("\n")):
        if token in ratios and "ratio" not in text:
            assert ratios[token] == float(rest.strip(' \t\xa0,;|"').replace(",", "."))


def check_config(path):
    config, keys = read_config(path)[0], json.loads(text_of(path))
    assert BertConfig.from_dict(config.to_dict()) == config
    assert keys.get("hidden_size") is None or config.d_model == float(keys["hidden_size"])


def check_types(values):
    assert all(isinstance(value, declared(FinetuneSettings)[name].kind) for name, value in values.items())


def check_yaml(path):
    values = chosen_values(FinetuneSettings, {"config": path})
    check_types(values)
    plain = yaml.load(text_of(path).replace("\xa0", " "), yaml.BaseLoader) or {}
    assert read_yaml(path).keys() == plain.keys()
    assert "seed" not in values or "seed" not in plain or values["seed"] == float(plain["seed"])


def check_toml(path):
    layout, rules = read_layout(path), tomllib.loads(text_of(path).replace("\xa0", " "))["rules"]
    assert sorted(layout.axes) == sorted(set(layout.rules.values()))
    assert isinstance(rules, str) or len(layout.rules) >= len(rules)


def check_notation(path):
    mesh, _, layout = Path(path).read_bytes().decode(errors="surrogateescape").partition("@")
    sizes, rules = parse_mesh(mesh), parse_rules(layout)
    assert list(sizes.values()) == [int(size) for size in re.findall(r":\s*(\d+)", mesh)]
    assert parse_rules(spell(rules)) == rules and 1 <= make_plan(mesh, layout).size <= MAX_PROCESSORS


def check_flags(path):
    arguments = Path(path).read_bytes().decode(errors="surrogateescape").split(" ")
    given, words = parse_flags(FinetuneSettings, arguments)
    values = chosen_values(FinetuneSettings, given)
    check_types(values)
    assert set(words) <= set(arguments) and ("--seed=3" not in arguments or "seed" in values)


EXAMPLES = [{"ids": [1, 2, 300], "weights": [0.5]}, {"ids": [4]}, {"ids": [-5]}]


def check_records(path):
    message = first_damage([path])
    try:
        found = list(read_examples(path))
    except UserError as error:
        assert str(error) == message
        raise
    assert message is None and all(each in EXAMPLES for each in found)
    assert b"".join(map(encode_record, found)) == Path(path).read_bytes()


def check_model_folder(path):
    if not Path("1.safetensors").exists():
        save_file({"bert.pooler.dense.bias": np.ones(4, np.float32)}, "1.safetensors")
        for name, value in MODEL_FILES.items():
            if name != path:
                Path(name).write_text(json.dumps(value))
    source = open_source(".")
    assert all(each.read().shape == each.shape for each in source.tensors().values())
    assert Tokenizer(source.vocabulary, 8).row("a")["input_ids"]


ANSWER = {"id": "a", "question": "Q?", "is_impossible": False, "answers": [{"text": "b c", "answer_start": 2}]}
MENTIONS = "d\t0\t0\tHer\t(1|(2)\nd\t0\t1\tdog\t1)\nd\t0\t2\tran\t-\n"
WORD = "{}\t{}\t_\t{}\t_\t_\t0\troot\t_\t_\n"
FLAT = {"id": "a", "question": "Q?", "context": "a b c", "answers": {"text": ["b c"], "answer_start": [2]}}
ROWS = [{"text": "a é", "label": 1}, {"text": "b", "label": 0}]
QUESTIONS = [ANSWER, {"id": "b", "question": "R?", "answers": []}]
CONFIG = {
    "hidden_size": 4,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "hidden_act": "gelu",
    "model_type": "bert",
}
HEAD = {
    "architectures": ["BertForSequenceClassification"],
    "num_labels": 2,
    "id2label": {"0": "x"},
    "problem_type": None,
}
IDS = {token: number for number, token in enumerate([*SPECIAL_TOKENS, "a"])}
MODEL_FILES = {
    "config.json": CONFIG | HEAD,
    "tokenizer.json": {"model": {"type": "WordPiece", "vocab": IDS}, "normalizer": {"lowercase": True}},
    "model.safetensors.index.json": {"weight_map": {"bert.pooler.dense.bias": "1.safetensors"}},
}
TARGETS = {
    "table.csv": (check_table, 'text,label\n"a, ""b""\nc",1\nd é,0\ne,1.0\nf,0\n'),
    "table.tsv": (check_table, "label\ttext\n2.5\ta b\n1,5\tc, d\n3\te\n"),
    "table.jsonl": (check_table, '{"text": "a", "label": ["x", "y"]}\n{"text": "b", "label": "x"}\n'),
    "tags.conll": (check_conll, "-DOCSTART- O\n\n# id = 1\nNew B-x\nYork I-x\nis O\n\t\nit\tO\n"),
    "tags.conllu": (check_conllu, "# text = ab\n" + "".join(map(WORD.format, ("1-2", 1, 2, "\n1"), "xabc", "_XYX"))),
    "tags.jsonl": (check_tagged_rows, as_json_lines([{"tokens": ["a", "é"], "ner_tags": ["B-x", "O"]}] * 2)),
    "flat.jsonl": (check_flat_squad, as_json_lines([FLAT])),
    **{name: (check_binary_table, FORMATS[name](ROWS)) for name in ("t.parquet", "t.xlsx", "t.feather", "t.arrow")},
    "cola.tsv": (check_benchmark, "ab\t1\t\tIt is, so.\nab\t0\t*\tIs it; no\ncd\t1\t\tYes.\n"),
    "rte.tsv": (check_benchmark, "index\tsentence1\tsentence2\tlabel\n0\ta b\tc\tentailment\n1\td\te, f\tentailment\n"),
    "coref.conll": (check_coref, f"#begin document (d); part 000\n{MENTIONS}\n{MENTIONS}#end document\n"),
    "squad.json": (check_squad, json.dumps({"data": [{"paragraphs": [{"context": "a b c", "qas": QUESTIONS}]}]})),
    "corpus.txt": (check_corpus, "Café one.\nTwo here and\nthere.\n\nThree.\nFour now.\n"),
    "corpus.jsonl": (check_corpus, '{"id": 1, "text": "a b\\r\\nc"}\n{"text": "d é"}\n'),
    "vocab.txt": (check_vocabulary, "\n".join([*IDS, "##b", '"', "é", "word", "##ing", "1", "B"]) + "\n"),
    "ratios.txt": (check_ratios, "the 0.5\n##, 2\n1,3\né\t1e-2\n"),
    "bert.json": (check_config, json.dumps(CONFIG | {"block_layers": "attention,feedforward", "use_bias": True})),
    "run.yaml": (check_yaml, 'seed: 3\ndo_eval: yes\nlabels: &a [x, "y"]\nlabel_column: *a\ntasks:\n  - "~/t"\n'),
    "layout.toml": (check_toml, 'description = "d"\naxes = ["b", "m"]\n[rules]\nbatch = "b"\nvocab = "m"\n'),
    "notation": (check_notation, "b:4,m:2@batch:b,num_heads:m"),
    "flags": (check_flags, "word --seed=3 --nodo_eval --do_train true --labels x y,z --train-file ~/t --layout a:b"),
    "records": (check_records, b"".join(map(encode_record, EXAMPLES))),
    **{name: (check_model_folder, json.dumps(value)) for name, value in MODEL_FILES.items()},
}


@contextlib.contextmanager
def failing_on_a_hang():
    """By processor time, so that a busy machine changes nothing."""
    previous = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("the parser hangs"))
    signal.setitimer(signal.ITIMER_PROF, SECONDS_OF_A_HANG)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


@pytest.mark.parametrize("name", TARGETS)
def test_a_result_or_a_message(name):
    check, sample = TARGETS[name]
    sample = sample.encode() if isinstance(sample, str) else sample
    draw, refused = random.Random(f"{name} {os.environ.get('FUZZ_SEED', 0)}"), 0
    rounds = int(os.environ.get("FUZZ_ROUNDS", 5000))
    Path(name).write_bytes(sample)
    check(name)
    for _ in range(rounds):
        data = mutated(sample, draw)
        Path(name).unlink()  # some file systems flush a file that is overwritten
        Path(name).write_bytes(data)
        try:
            with failing_on_a_hang(), contextlib.redirect_stderr(io.StringIO()):
                check(name)
        except UserError:
            refused += 1
        except BaseException as error:
            error.add_note(f"input of {len(data)} bytes: {data[:400]!r}")
            raise
    assert 0 < refused < rounds
