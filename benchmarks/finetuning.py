"""BERT-Tiny fine-tuned on a mesh of two, beside PyTorch with the same recipe; and our SQuAD and WNUT-17 results.

DATA holds glue/{SST-2,MRPC,STS-B}, squad/{train,dev}-v2.0-excerpt.json and wnut17.
`--tasks roberta modernbert` gives those two models 200 steps of SST-2, and `--tasks lora` BERT-Tiny 600, beside PEFT.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

MODEL = "google/bert_uncased_L-2_H-128_A-2"
RATE, BATCH, WARMUP, LENGTH = 1e-4, 32, 0.1, 128
GLUE = {"sst2": (1, ["accuracy"]), "mrpc": (3, ["accuracy", "f1"]), "stsb": (3, ["pearson", "spearman"])}
LATER_FAMILIES = {"roberta": "FacebookAI/roberta-base", "modernbert": "answerdotai/ModernBERT-base"}


def ours(model=MODEL, rate=RATE, batch=BATCH, **settings):
    import mtf_bert

    with tempfile.TemporaryDirectory() as folder:
        recipe = {"learning_rate": rate, "train_batch_size": batch, "warmup_proportion": WARMUP}
        mesh = {"mesh_shape": "all:2", "layout": "num_heads:all"}
        metrics = mtf_bert.finetune(init_checkpoint=model, output_dir=folder, **recipe | mesh | settings).metrics
        logged = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        times, steps = (np.diff([each[key] for each in logged]) for key in ("elapsed_seconds", "step"))
        return {**metrics, "step_seconds": np.median(times / steps)}


def ours_by_default(**settings):
    import mtf_bert

    with tempfile.TemporaryDirectory() as folder:
        return mtf_bert.finetune(init_checkpoint=MODEL, output_dir=folder, max_seq_length=LENGTH, **settings).metrics


def pytorch(
    task_name, data_dir, num_train_epochs, seed, model=MODEL, rate=RATE, batch=BATCH, num_train_steps=None, lora_rank=0
):
    import torch
    import transformers

    from mtf_bert.tasks.classification import glue, labels, scores

    head, folder = glue.BENCHMARKS[task_name].head, glue.benchmark_folder(task_name, str(data_dir))
    train, dev = (
        labels.numbered(glue.read_benchmark(task_name, f"{folder}/{name}.tsv", "en", None, True), head)
        for name in ("train", "dev")
    )
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)  # as TensorFlow does: Adam's moments of rare words decay to them
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=len(head.labels))
    if lora_rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=lora_rank, lora_alpha=2 * lora_rank))

    def forward(examples):
        texts = [each.text if each.pair is None else (each.text, each.pair) for each in examples]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=LENGTH, return_tensors="pt")
        return model(**inputs, labels=torch.tensor([each.label for each in examples]))

    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, rate, eps=1e-6, fused=True)
    steps, times = num_train_steps or math.ceil(len(train) * num_train_epochs / batch), [time.perf_counter()]
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, int(steps * WARMUP), steps)
    model.train()
    for numbers in torch.cat([torch.randperm(len(train)) for _ in range(num_train_epochs)]).split(batch)[:steps]:
        forward([train[number] for number in numbers]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    model.eval()
    with torch.no_grad():
        logits = torch.cat([forward(dev[start : start + BATCH]).logits for start in range(0, len(dev), BATCH)]).numpy()
    truth = np.array([each.label for each in dev])
    speed = {"step_seconds": np.median(np.diff(times[::10]) / 10)}
    if head.kind == "regression":
        return scores.number_scores(truth[:, 0], logits[:, 0]) | speed
    return scores.label_scores(truth, logits.argmax(1), len(head.labels)) | speed


def ours_on_one_device(num_train_epochs, **settings):
    """The steps decide its length."""
    return ours(mesh_shape="all:1", layout="data_parallel", eval_batch_size=BATCH, **settings)


def rows(task, contestants, keys, seeds, **settings):
    """Contestants take turns, each run in a new process."""
    results, seconds = ({each: [] for each in contestants} for _ in range(2))
    for seed, contestant in itertools.product(seeds, contestants):
        started = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[contestant].append(process.submit(contestant, seed=seed, **settings).result())
        seconds[contestant].append(time.perf_counter() - started)
    for each in contestants:
        scores = (f"{key} " + ", ".join(f"{100 * run[f'eval_{key}']:.1f}" for run in results[each]) for key in keys)
        step, whole = np.median([run.get("step_seconds", np.nan) for run in results[each]]), np.median(seconds[each])
        print(f"| {task} | {each.__name__} | {'; '.join(scores)} | {step:.3f} | {whole:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--tasks", nargs="+", default=[*GLUE, "squad", "wnut", "defaults"])
    arguments = parser.parse_args()
    data, seeds = arguments.data, arguments.seeds
    os.environ |= dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 34))  # for PyTorch
    print("| Task | Code | Dev scores (%) | Step (s) | Whole run, median (s) |", "| --- " * 5 + "|", sep="\n")
    for name in filter({*GLUE, "defaults"}.__contains__, arguments.tasks):
        task, contestant = ("sst2", ours_by_default) if name == "defaults" else (name, ours)
        settings = {"task_name": task, "data_dir": data / "glue", "num_train_epochs": GLUE[task][0]}
        rows(task, [contestant, pytorch], GLUE[task][1], seeds, **settings)
    for name in filter(LATER_FAMILIES.__contains__, arguments.tasks):
        recipe = {
            "model": LATER_FAMILIES[name],
            "rate": 3e-5,
            "batch": 8,
            "num_train_steps": 200,
            "num_train_epochs": 1,
        }
        rows(
            name, [ours_on_one_device, pytorch], ["accuracy"], seeds, task_name="sst2", data_dir=data / "glue", **recipe
        )
    if "lora" in arguments.tasks:
        recipe = {"rate": 1e-3, "lora_rank": 8, "num_train_steps": 600, "num_train_epochs": 1}
        rows(
            "lora",
            [ours_on_one_device, pytorch],
            ["accuracy"],
            seeds,
            task_name="sst2",
            data_dir=data / "glue",
            **recipe,
        )
    if "squad" in arguments.tasks:
        files = {
            "train_file": data / "squad/train-v2.0-excerpt.json",
            "eval_file": data / "squad/dev-v2.0-excerpt.json",
        }
        keys = ["exact_match", "f1", "has_answer_f1", "best_f1"]
        rows("SQuAD 2.0 excerpt", [ours], keys, seeds, **files, num_train_epochs=2, learning_rate=5e-4)
    if "wnut" in arguments.tasks:
        files = {"train_file": data / "wnut17/wnut17train.conll", "eval_file": data / "wnut17/emerging.dev.conll"}
        rows("WNUT-17", [ours], ["precision", "recall", "f1"], seeds, **files, num_train_epochs=5, learning_rate=5e-4)


if __name__ == "__main__":
    main()
