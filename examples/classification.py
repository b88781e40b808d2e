"""Fine-tune a classifier on a table with `text` and `label` columns, then use it.

python examples/classification.py train.csv dev.csv google/bert_uncased_L-2_H-128_A-2
"""

import sys

import mtf_bert


def main(train_file: str, eval_file: str, source: str) -> dict:
    run = mtf_bert.finetune(
        init_checkpoint=source, train_file=train_file, eval_file=eval_file, mesh_shape="all:2", layout="num_heads:all"
    )
    print(f"Accuracy: {run.metrics['eval_accuracy']:.3f}")
    with mtf_bert.load(run.output_dir) as model:  # trained on a mesh of two, served on one device
        return model.predict("A quietly moving film.")[0]


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
