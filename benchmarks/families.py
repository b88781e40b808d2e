"""A fine-tuning step of each family, in turns with `transformers`, from the same folder of random weights.

Each has its released model's widths and dropout, a vocabulary of 30,000, and `--blocks` blocks. Every text fills its
row, so packing gains nothing. PyTorch has fused AdamW, and runs with MKL's matmuls and with oneDNN's, since the CPU
decides which is quicker. With `--lora_rank`, the peer is PEFT.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
DEBERTA = {"relative_attention": True, "share_att_key": True, "position_biased_input": False, "position_buckets": 256}
DEBERTA |= {"norm_rel_ebd": "layer_norm", "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 768}
SMOL_LM = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
QWEN = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 3072}
FAMILIES = {
    "bert": BASE,
    "deberta-v2": BASE | DEBERTA,
    "nomic_bert": BASE,
    "gte": BASE,
    "eurobert": BASE | {"mask_token_id": 4, "bos_token_id": 2, "eos_token_id": 3},
    "llama": SMOL_LM,
    "qwen3": QWEN,
}
WORDS, WARM_STEPS = 30_000, 2


def write_model(family, blocks, folder):
    import transformers

    from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary

    transformers.logging.disable_progress_bar()
    sizes = {"vocab_size": WORDS, "num_hidden_layers": blocks, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family], **sizes)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokens = [*SPECIAL_TOKENS, *(f"w{number}" for number in range(len(SPECIAL_TOKENS), WORDS))]
    Path(folder, "vocab.txt").write_text(Vocabulary.of(tokens).to_text())


def ours(model, rows, given):
    import mtf_bert

    examples = [{"text": " ".join(f"w{x}" for x in ids), "label": f"LABEL_{n % 2}"} for n, ids in enumerate(rows)]
    settings = {"train_batch_size": given.batch, "max_seq_length": given.length, "log_every_steps": 1}
    if given.lora_rank:
        settings["lora_rank"] = given.lora_rank
    with tempfile.TemporaryDirectory() as folder:
        mtf_bert.finetune(
            init_checkpoint=model, train_examples=examples, output_dir=folder, num_train_epochs=1, **settings
        )
        logged = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return np.diff([0, *(each["elapsed_seconds"] for each in logged)])[WARM_STEPS:].tolist()


def pytorch(model, rows, given):
    import torch
    import transformers

    torch.set_flush_denormal(True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model).train()
    if given.lora_rank:
        import peft

        lora = peft.LoraConfig(task_type="SEQ_CLS", r=given.lora_rank, lora_alpha=2 * given.lora_rank)
        model = peft.get_peft_model(model, lora)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, times = torch.optim.AdamW(trained, 1e-5, fused=True), [time.perf_counter()]
    for ids in torch.tensor([[2, *ids, 3] for ids in rows]).split(given.batch):
        model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=torch.arange(len(ids)) % 2).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    return np.diff(times)[WARM_STEPS:].tolist()


def pytorch_with_onednn(model, rows, given):
    from benchmarks.pytorch_step import onednn_linear

    with mock.patch("torch.nn.Linear.forward", onednn_linear):
        return pytorch(model, rows, given)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES)[1:])
    for name, default in {"blocks": 4, "batch": 8, "length": 128, "steps": 5, "turns": 3, "lora_rank": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given, draw = parser.parse_args(), random.Random(0)
    count = given.batch * (given.steps + WARM_STEPS)
    rows = [[draw.randrange(5, WORDS) for _ in range(given.length - 2)] for _ in range(count)]
    processes = {each: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for each in (ours, pytorch)}
    processes[ours].submit(int).result()  # it starts without the next line's settings, which are for PyTorch
    os.environ |= dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 34))
    processes[pytorch_with_onednn] = processes[pytorch]
    print(
        "| Family | Ours (s) | PyTorch (s) | With oneDNN (s) | Speed, over the quicker |", "| --- " * 5 + "|", sep="\n"
    )
    for family in given.families:
        seconds = {each: [] for each in processes}
        with tempfile.TemporaryDirectory() as folder:
            processes[pytorch].submit(write_model, family, given.blocks, folder).result()
            for contestant in [*processes] * given.turns:
                seconds[contestant] += processes[contestant].submit(contestant, folder, rows, given).result()
        own, mkl, onednn = map(statistics.median, seconds.values())
        print(f"| {family} | {own:.2f} | {mkl:.2f} | {onednn:.2f} | {min(mkl, onednn) / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
