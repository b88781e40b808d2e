"""Coreference on LitBank with BERT-Tiny: fixed costs and reward rescaling, cluster ranking, and proposed mentions.

DATA holds the folders train, dev and test. Runs are kept in OUTPUT, so a second call trains nothing again.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import mtf_bert
from mtf_bert.tasks.coreference.folders import read_documents
from mtf_bert.tasks.coreference.predictions import clusters_of
from mtf_bert.tasks.coreference.scores import score_clusters

MODEL = "google/bert_uncased_L-2_H-128_A-2"
LAST_STAGES = ("max_margin", "reward_rescaling")
CLUSTER_EPOCHS = 4


def string_match(document):
    clusters, words = defaultdict(list), document.words
    for start, end in document.mentions:
        clusters[" ".join(words[start:end]).lower()].append((start, end))
    return list(clusters.values())


def row(name, sets, predict):
    dev, test = (score_clusters(zip([d.clusters for d in each], predict(each), strict=True)) for each in sets)
    figures = [dev["conll_f1"], *(test[f"{metric}_f1"] for metric in ("muc", "bcub", "ceafe", "conll"))]
    return f"| {name} | {' | '.join(f'{100 * each:.1f}' for each in figures)} |"


def rows_of(last_stage, data, output, sets, seed):
    run = mtf_bert.finetune(
        init_checkpoint=MODEL,
        train_file=data / "train",
        eval_file=data / "dev",
        output_dir=output / last_stage,
        coref_stages=f"all_pairs:1,top_pairs:1,{last_stage}:2",
        cluster_epochs=CLUSTER_EPOCHS,
        seed=seed,
    )
    with mtf_bert.load(f"{run.output_dir}/best") as model:
        for mentions, ranks in (("given", "mentions"), ("given", "clusters"), ("proposed", "mentions")):
            options = {"mentions": mentions, "cluster_ranking": ranks == "clusters"}
            yield row(
                f"`{last_stage}`, ranking {ranks} | {mentions}",
                sets,
                lambda documents, options=options: map(clusters_of, model.predict(documents, **options)),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("output", type=Path, metavar="OUTPUT")
    parser.add_argument("--last_stages", nargs="+", default=LAST_STAGES)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    sets = [read_documents(str(given.data / name)) for name in ("dev", "test")]
    rows = [row("Exact string match | given", sets, lambda documents: map(string_match, documents))]
    for last_stage in given.last_stages:
        rows += rows_of(last_stage, given.data, given.output, sets, given.seed)
    print("| Model | Mentions | Dev CoNLL F1 | Test MUC | B-cubed | CEAF-e | CoNLL F1 |", "| --- " * 7 + "|", sep="\n")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
