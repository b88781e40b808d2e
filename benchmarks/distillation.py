"""Three students: of an embedder beside a plain PyTorch loop, of a classifier as int8, and of a reranker.

stsb    Three of MiniLM's blocks learn its vectors for STS-B's training sentences. Both whole programs are timed.
sst2    The default student of the SST-2 DistilBERT. The same command resumes it.
int8    That student's int8 export beside the teacher's float32 one.
search  A reranker teaches the student of `stsb` on questions without labels. It then searches other articles.
"""

import argparse
import csv
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
BLOCKS, BATCH, RATE, WARMUP, CANDIDATES = (0, 2, 5), 32, 1e-4, 0.1, 4


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def command(*words, **flags):
    arguments = [*words, *(f"--{name}={value}" for name, value in flags.items())]
    subprocess.run([sys.executable, "-m", "mtf_bert.cli.main", *map(str, arguments)], check=True)


def pytorch(given):
    """The teacher runs once, on sentences sorted by length. Both models are scored, and the student is saved."""
    import torch
    import transformers
    from scipy.stats import spearmanr

    torch.manual_seed(given.seed)
    torch.set_flush_denormal(True)  # as TensorFlow does: Adam's moments of rare words decay to them
    tokenizer, model = (x.from_pretrained(EMBEDDER) for x in (transformers.AutoTokenizer, transformers.AutoModel))
    texts, dev = [row["text"] for row in read_rows(given.folder / "texts.jsonl")], read_rows(given.folder / "dev.jsonl")

    def embed(batch):
        inputs = tokenizer(batch, padding=True, truncation=True, max_length=256, return_tensors="pt")
        return torch.nn.functional.normalize((model(**inputs)[0] * inputs["attention_mask"][..., None]).sum(1))

    @torch.no_grad()
    def embed_all(many):
        order = torch.tensor([len(ids) for ids in tokenizer(many)["input_ids"]]).argsort()
        return torch.cat([embed([many[n] for n in part]) for part in order.split(BATCH)])[order.argsort()]

    def score():
        first, second = (embed_all([row[column] for row in dev]) for column in ("sentence1", "sentence2"))
        return spearmanr((first * second).sum(1), [row["score"] for row in dev])[0]

    model.eval()
    targets, scores = embed_all(texts), {"teacher": {"eval_spearman": score()}}
    model.encoder.layer = torch.nn.ModuleList(model.encoder.layer[block] for block in BLOCKS)
    model.config.num_hidden_layers = len(BLOCKS)
    optimizer, batches = (
        torch.optim.AdamW(model.parameters(), RATE, fused=True),
        torch.randperm(len(texts)).split(BATCH),
    )
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, int(len(batches) * WARMUP), len(batches))
    model.train()
    for numbers in batches:
        torch.nn.functional.mse_loss(embed([texts[n] for n in numbers]), targets[numbers]).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()
    model.save_pretrained(output := given.folder / f"pytorch-{given.seed}")
    (output / "comparison.json").write_text(json.dumps(scores | {"student": {"eval_spearman": score()}}))


def stsb(given):
    folder, columns = given.folder, ("sentence1", "sentence2")
    train, dev = (rows_of(given.data / f"glue/STS-B/{name}.tsv") for name in ("train", "dev"))
    texts = write_rows(
        folder / "texts.jsonl", ({"text": x} for x in dict.fromkeys(r[c] for r in train for c in columns))
    )
    pairs = write_rows(folder / "dev.jsonl", ({c: r[c] for c in columns} | {"score": float(r["score"])} for r in dev))
    lines = ["| Code | Teacher | Student | Whole program (s) |", "| --- " * 4 + "|"]
    for name in ("mtf-bert", "pytorch"):
        output, started = folder / f"{name}-{given.seed}", time.perf_counter()
        if output.exists():
            sys.exit(f"error: {output} exists, and a finished run would be timed. Give another FOLDER or --seed.")
        if name == "pytorch":
            keeping = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 34))
            again = [sys.executable, __file__, "pytorch", given.data, folder, f"--seed={given.seed}"]
            subprocess.run(again, check=True, env=os.environ | keeping)
        else:
            recipe = {"num_train_epochs": 1, "train_batch_size": BATCH, "learning_rate": RATE, "seed": given.seed}
            command("distill", EMBEDDER, train_file=texts, eval_file=pairs, keep_blocks=3, output_dir=output, **recipe)
        seconds, found = time.perf_counter() - started, json.loads((output / "comparison.json").read_text())
        scores = " | ".join(f"{100 * found[who]['eval_spearman']:.2f}" for who in ("teacher", "student"))
        lines.append(f"| {name} | {scores} | {seconds:.1f} |")
    print(*lines, sep="\n")


def sst2(given):
    train, dev = (rows_of(given.data / f"glue/SST-2/{name}.tsv") for name in ("train", "dev"))
    train = random.Random(0).sample(train, given.examples or len(train))
    files = {
        flag: write_rows(
            given.folder / f"sst2-{flag}.jsonl", ({"text": x["sentence"], "label": x["label"]} for x in own)
        )
        for flag, own in (("train_file", train), ("eval_file", dev))
    }
    epochs = {"num_train_epochs": given.epochs} if given.epochs else {}
    command("distill", CLASSIFIER, output_dir=given.folder / "sst2", **files, **epochs)


def int8(given):
    import mtf_bert

    dev, models = rows_of(given.data / "glue/SST-2/dev.tsv"), {}
    for name, source, is_int8 in (("teacher", CLASSIFIER, False), ("student", given.folder / "sst2", True)):
        if not (export := given.folder / f"sst2-{name}-onnx").exists():
            command("export", source, export, to="onnx", int8=is_int8)
        models[name] = mtf_bert.load(export)
    seconds, accuracy = {name: [] for name in models}, {}
    for _ in range(3):
        for name, model in models.items():
            started = time.perf_counter()
            found = model.predict([row["sentence"] for row in dev])
            seconds[name].append(time.perf_counter() - started)
            accuracy[name] = np.mean(
                [(x["label"] == "POSITIVE") == int(y["label"]) for x, y in zip(found, dev, strict=True)]
            )
    print("| Model | Accuracy | Sentences a second, median of three |", "| --- " * 3 + "|", sep="\n")
    for name in models:
        print(f"| {name} | {100 * accuracy[name]:.2f} | {len(dev) / statistics.median(seconds[name]):.0f} |")


def sentences_and_questions(path):
    """Returns a SQuAD file's sentences, and each question with the sentence in which its answer starts."""
    sentences, questions = [], []
    for paragraph in (
        each for article in json.loads(path.read_text("utf-8"))["data"] for each in article["paragraphs"]
    ):
        own = list(re.finditer(r"\S.*?(?:[.!?](?=\s+[A-Z])|$)", paragraph["context"], re.S))
        sentences += [each[0] for each in own]
        for question in (each for each in paragraph["qas"] if each["answers"]):
            start = question["answers"][0]["answer_start"]
            questions.append((question["question"], next(each[0] for each in own if each.end() > start)))
    return list(dict.fromkeys(sentences)), questions


def search(given):
    import mtf_bert

    train, test = given.folder / "candidates.jsonl", given.folder / "questions.jsonl"
    embedder = given.folder / f"mtf-bert-{given.seed}"
    if not train.exists():
        sentences, questions = sentences_and_questions(given.data / "squad/train-v2.0-excerpt.json")
        asked = [question for question, _ in random.Random(0).sample(questions, given.examples or len(questions))]
        with mtf_bert.load(embedder) as model:
            nearest = np.argsort(-model.embed(asked) @ model.embed(sentences).T)[:, :CANDIDATES]
        write_rows(
            train, ({"query": x, "passages": [sentences[n] for n in y]} for x, y in zip(asked, nearest, strict=True))
        )
    _, questions = sentences_and_questions(given.data / "xquad/xquad.en.json")
    write_rows(test, ({"query": question, "positive": sentence} for question, sentence in questions))
    student = given.folder / "search"
    command("distill", RERANKER, init_checkpoint=embedder, train_file=train, output_dir=student, num_train_epochs=1)
    command("evaluate", embedder, student, eval_file=test)


def main():
    parts = {each.__name__: each for each in (stsb, pytorch, sst2, int8, search)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where the runs are kept")
    parser.add_argument("--examples", type=int, help="train on a seeded sample of this many")
    parser.add_argument("--epochs", type=int, help="of sst2, in place of the default")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    parts[given.part](given)


if __name__ == "__main__":
    main()
