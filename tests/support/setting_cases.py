"""For every setting of the training commands: a small run in which it matters, and another value for it."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.coreference import write_documents
from tests.support.finetuning import sentences, write_squad, write_table
from tests.support.retrieval import triplets, write_rows
from tests.support.samples import make_corpus, make_vocabulary, write_config


class Case(NamedTuple):
    run: str
    value: Any
    given: tuple[tuple[str, Any], ...]
    """What the run needs as well, for the setting to matter."""


def case(run, value, **given):
    return Case(run, value, tuple(given.items()))


def write_inputs():
    """Writes what `RUNS` and the cases name, but for the folders `records` and `source`."""
    Path("vocab.txt").write_text(make_vocabulary().to_text())
    Path("other_vocab.txt").write_text(make_vocabulary().to_text().replace("w11\nw12\n", "w12\nw11\n"))
    write_config("config.json", vocab_size=None, initializer_range=0.1)
    write_config("deeper.json", vocab_size=None, num_hidden_layers=2)
    corpus = make_corpus(40).replace("w1", "W1").replace("w2", "ŵ2")
    Path("a.txt").write_text(corpus + corpus[: len(corpus) // 2])
    Path("b.txt").write_text(make_corpus(40, seed=1))
    documents = zip(corpus.split("\n\n"), make_corpus(40, seed=1).split("\n\n"), strict=True)
    write_rows("a.jsonl", [{"text": text, "body": body} for text, body in documents])
    Path("ratios.txt").write_text("".join(f"w{n} 0\n" for n in range(500)))
    Path("other_ratios.txt").write_text("".join(f"w{n} 0\n" for n in range(500, 1000)))
    Path("scorer.py").write_text("def score(records):\n    return {'records': len(records)}\n")
    for name, count, seed in (("train", 48, 0), ("dev", 9, 1), ("other", 48, 2)):
        write_table(f"{name}.jsonl", count, seed=seed)
        write_squad(f"{name}.json", count, seed)
        write_rows(f"pairs_{name}.jsonl", triplets(count, seed))
        write_documents(f"{name}.conll", count // 8 + 1)
    rows = [json.loads(line) for line in Path("train.jsonl").read_text().splitlines()]
    more = [
        {"body": " ".join(words), "grade": n % 3, "tags": "ab"[n % 2] + ";c"}
        for n, words in enumerate(sentences(48, 3))
    ]
    write_rows("wide.jsonl", [row | extra for row, extra in zip(rows, more, strict=True)])
    for folder, seed in (("glue/SST-2", 0), ("more_glue/SST-2", 1)):
        Path(folder).mkdir(parents=True)
        lines = [f"{' '.join(words)}\t{int('w7' in words)}\n" for words in sentences(48, seed)]
        Path(folder, "train.tsv").write_text("sentence\tlabel\n" + "".join(lines))
        shutil.copy(Path(folder, "train.tsv"), Path(folder, "dev.tsv"))
    Path("one.yaml").write_text("train_file: train.jsonl")
    Path("two.yaml").write_text("train_file: other.jsonl\nloss_weight: 2")


_ANY = {"vocab_file": "vocab.txt", "bert_config_file": "config.json", "learning_rate": 0.01, "max_seq_length": 24}
_ANY |= {"num_train_steps": 6, "save_checkpoints_steps": 3, "log_every_steps": 1, "train_batch_size": 8}
RUNS = {
    "mlm": _ANY | {"corpus": "a.txt", "held_out_fraction": 0.3, "num_warmup_steps": 1, "num_processes": 1},
    "table": _ANY | {"train_file": "train.jsonl", "eval_file": "dev.jsonl"},
    "squad": _ANY | {"train_file": "train.json", "predict_file": "dev.json", "max_query_length": 4},
    "embedding": _ANY | {"train_file": "pairs_train.jsonl", "task_name": "embedding"},
    "reranking": _ANY | {"train_file": "pairs_train.jsonl", "task_name": "reranking"},
    "coreference": _ANY | {"train_file": "train.conll", "eval_file": "dev.conll", "train_batch_size": 1},
}
_NO_TEXT = {"corpus": None, "held_out_fraction": None, "num_processes": None}
_NO_FILES = {"train_file": None, "eval_file": None}
_WIDE = {"train_file": "wide.jsonl", "eval_file": None}
_BEST = {"best_metric": "eval_loss", "steps_per_eval": 1}
_FROM_SOURCE = {"init_checkpoint": "source", "bert_config_file": None}
_MARGIN = {"coref_stages": "max_margin"}

SHARED = {
    "bert_config_file": case("table", "deeper.json"),
    "init_checkpoint": case("table", "source"),
    "init_optimizer": case("mlm", True, init_checkpoint="source"),
    "resize": case("table", True, init_checkpoint="source", bert_config_file=None),
    "vocab_file": case("table", "other_vocab.txt"),
    "max_seq_length": case("mlm", 16),
    "train_batch_size": case("table", 4),
    "num_accumulation_steps": case("table", 2),
    "recompute": case("table", True),
    "seed": case("table", 1),
    "log_every_steps": case("table", 5),
    "save_checkpoints_steps": case("table", 2),
    "save_checkpoints_secs": case("table", 1e-9),
    "keep_checkpoint_max": case("table", 1),
    "keep_checkpoint_every_n_hours": case("table", 5, keep_checkpoint_every_n_hours=1e-12, keep_checkpoint_max=1),
    "profile_step": case("table", 5),
    "precision": case("table", "bfloat16"),
    "do_lower_case": case("mlm", False),
    "strip_accents": case("mlm", False),
    "pack": case("mlm", False),
    "learning_rate": case("table", 0.02),
    "optimizer": case("table", "lamb"),
    "muon_lr_ratio": case("table", 2, optimizer="muon"),
    "weight_decay_rate": case("table", 0.5),
    "clip_gradients": case("mlm", False),
    "lr_decay": case("table", "cosine"),
    "lr_hold_proportion": case("table", 0.5),
    "lr_decay_power": case("table", 2),
    "min_lr_ratio": case("table", 0.5),
    "layerwise_lr_decay": case("table", 0.5),
    "scale_lr": case("table", True, mesh_shape="all:2"),
    "lora_rank": case("table", 2, **_FROM_SOURCE),
    "lora_alpha": case("table", 9, lora_rank=2, **_FROM_SOURCE),
    "lora_targets": case("table", "key", lora_rank=2, **_FROM_SOURCE),
    "freeze": case("table", "embeddings"),
    "max_optimized_variable_size": case("table", 100),
    "steps_per_eval": case("table", 2),
    "secs_per_eval": case("table", 1e-9),
    "best_metric": case("table", "eval_accuracy"),
    "best_is": case("table", "highest", **_BEST),
    "early_stopping_patience": case("table", 1, **_BEST),
    "export_after_eval": case("table", "latest"),
    "save_eval_predictions": case("table", True),
    "scorer": case("table", "scorer.py:score"),
}
PRETRAINING = {
    "corpus": case("mlm", "b.txt"),
    "corpus_weights": case("mlm", "1,9", corpus="a.txt,b.txt", corpus_weights="9,1"),
    "corpus_stages": case("mlm", "4=1/9", corpus="a.txt,b.txt", corpus_weights="9,1"),
    "text_field": case("mlm", "body", corpus="a.jsonl"),
    "blanks_separate_docs": case("mlm", False, held_out_fraction=0),
    "drop_duplicates": case("mlm", True),
    "min_document_chars": case("mlm", 100),
    "held_out_fraction": case("mlm", 0.1),  # a resume can hold out less, but never text that it has trained on
    "num_out_files": case("mlm", 3),
    "vocab_type": case("mlm", "bpe", vocab_file=None, vocab_size=300),
    "vocab_size": case("mlm", 280, vocab_file=None, vocab_size=300),
    "input_train_files": case("mlm", "other_records", input_train_files="records", **_NO_TEXT),
    "input_eval_files": case("mlm", "other_records"),
    "mode": case("mlm", "train"),
    "objective": case("mlm", "electra"),
    "next_sentence": case("mlm", False),
    "local_start": case("mlm", True),
    "generator_hidden_size": case("mlm", 0.5, objective="electra"),
    "gen_weight": case("mlm", 9, objective="electra"),
    "disc_weight": case("mlm", 1, objective="electra"),
    "temperature": case("mlm", 0, objective="electra"),
    "num_train_steps": case("mlm", 5),
    "num_warmup_steps": case("mlm", 5),
    "max_eval_steps": case("mlm", 1),
    "shuffle_size": case("mlm", 32),
    "single_pass": case("mlm", True, train_batch_size=16),
    "masking_strategy": case("mlm", "span"),
    "mask_prob": case("mlm", 0.4),
    "initial_mask_prob": case("mlm", 0.9),
    "final_mask_prob": case("mlm", 0.9),
    "max_predictions_per_seq": case("mlm", 1),
    "ratio_file": case("mlm", "other_ratios.txt", ratio_file="ratios.txt"),
    "adversarial_share": case("mlm", 0.9, masking_strategy="mixed"),
    "teacher_hidden_size": case("mlm", 0.5, masking_strategy="mixed"),
    "teacher_learning_rate": case("mlm", 0.1, masking_strategy="mixed"),
}
FINETUNING = {
    "train_file": case("table", "other.jsonl"),
    "eval_file": case("table", "other.jsonl"),
    "predict_file": case("table", "dev.jsonl"),
    "do_train": case("table", True, task_name="sst2", data_dir="glue", **_NO_FILES),  # which then skips the dev set
    "do_eval": case("table", False),
    "do_predict": case("squad", False),
    "num_train_epochs": case("table", 0.8, num_train_steps=None, num_train_epochs=1),
    "num_train_steps": case("table", 5),
    "warmup_proportion": case("table", 0.9),
    "tasks": case("table", "one.yaml,two.yaml", tasks="one.yaml", **_NO_FILES),
    "loss_weight": case("table", 5, tasks="one.yaml,two.yaml", **_NO_FILES),
    "name": case("table", "mine"),
    "task_name": case("embedding", "reranking"),
    "data_dir": case("table", "more_glue", task_name="sst2", data_dir="glue", **_NO_FILES),
    "text_column": case("table", "body", **_WIDE),
    "text_pair_column": case("table", "body", **_WIDE),
    "label_column": case("table", "grade", **_WIDE),
    "label_type": case("table", "regression", label_column="grade", **_WIDE),
    "label_separator": case("table", ";", label_column="tags", **_WIDE),
    "labels": case("table", "yes,no"),
    "long_texts": case("table", "windows", max_seq_length=6),
    "doc_stride": case("table", 1, max_seq_length=6, long_texts="windows"),
    "class_weights": case("table", "yes=5"),
    "decision_threshold": case("table", 0.9),
    "held_out_fraction": case("table", 0.2, eval_file=None),
    "held_out_seed": case("table", 1, eval_file=None, held_out_fraction=0.2),
    "max_query_length": case("squad", 1),
    "n_best_size": case("squad", 1),
    "max_answer_length": case("squad", 1),
    "version_2_with_negative": case("squad", False),
    "null_score_diff_threshold": case("squad", 100),
    "pooling": case("embedding", "cls"),
    "matryoshka_dimensions": case("embedding", "8"),
    "query_prompt": case("embedding", "w1 "),
    "document_prompt": case("embedding", "w2 "),
    "similarity_scale": case("embedding", 5),
    "random_negatives": case("reranking", 1),
    "mentions": case("coreference", "proposed"),
    "coref_stages": case("coreference", "likelihood"),
    "false_new_cost": case("coreference", 3, **_MARGIN),
    "false_anaphor_cost": case("coreference", 3, **_MARGIN),
    "wrong_link_cost": case("coreference", 3, **_MARGIN),
    "head_lr_ratio": case("coreference", 1),
    "cluster_epochs": case("coreference", 1),
}
SAME_RESULTS = {"num_accumulation_steps", "recompute", "resize"}
"""Their cases must leave the losses as they are."""
TESTED_ELSEWHERE = {
    "output_dir resume_from_step skip_batches": "tests/end_to_end/test_survival.py",
    "mesh_shape layout xla split_optimizer_state split_weights": "tests/end_to_end/test_layout_invariance.py",
    "platform deterministic process_count process_index coordinator workers retry_seconds": "tests/xla",
    "use_tpu tpu_name tpu_zone gcp_project master simulate_tpu tpu_topology iterations_per_loop": "tests/backends",
    "encoding ignore_columns language": "tests/text",
    "skip_spikes": "tests/optim/test_spikes.py",
    "report_to": "tests/trackers",
    "from_vectors": "tests/end_to_end/test_few_examples.py",
    "cluster_ranking": "tests/end_to_end/test_coreference.py",
}
ONLY_SPEED_OR_MESSAGES = (
    "eval_batch_size predict_batch_size input_threads num_processes verbose_logging cached_train_file"
)
