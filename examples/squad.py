"""Fine-tune on SQuAD, then answer a question.

python examples/squad.py train-v2.0.json dev-v2.0.json google-bert/bert-base-uncased
"""

import sys

import mtf_bert


def main(train_file: str, eval_file: str, source: str) -> dict:
    run = mtf_bert.finetune(
        task_name="squad", init_checkpoint=source, train_file=train_file, eval_file=eval_file, num_train_epochs=2
    )
    print(f"Exact match: {run.metrics['eval_exact_match']:.3f}, F1: {run.metrics['eval_f1']:.3f}")
    with mtf_bert.load(run.output_dir) as model:
        return model.predict({"question": "Who wrote it?", "context": "Dracula is a novel by Bram Stoker."})[0]


if __name__ == "__main__":
    print(main(*sys.argv[1:])["answer"])
