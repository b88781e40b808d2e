"""Go from a large model to a small int8 one, and see what each step costs.

python examples/small_and_fast.py distilbert/distilbert-base-uncased-finetuned-sst-2-english texts.txt dev.csv small

The teacher may be any classifier, tagger, reader, embedder or reranker. Only the dev set needs labels.
"""

import sys
import time
from pathlib import Path

import mtf_bert


def main(teacher: str, train_file: str, eval_file: str, folder: str, **settings: object) -> dict:
    student = mtf_bert.distill(teacher, train_file=train_file, output_dir=Path(folder, "run"), **settings).output_dir
    steps = {"teacher": (teacher, False), "student": (student, False), "student_int8": (student, True)}
    scores = {}
    for name, (source, int8) in steps.items():
        export = Path(folder, name)
        mtf_bert.Pretrained(source).export(export, to="onnx", int8=int8)
        with mtf_bert.load(export) as model:
            started = time.perf_counter()
            scores[name] = model.evaluate(eval_file)
            seconds = time.perf_counter() - started
        megabytes = sum(file.stat().st_size for file in export.rglob("*") if file.is_file()) / 1e6
        print(f"\n{name}: {megabytes:.1f} MB, and {seconds:.1f} s for {scores[name].size}")
        lost = scores[name].differences(scores["teacher"]) if name != "teacher" else {}
        for metric, value in scores[name].items():
            verdict = ""
            if metric in lost:
                noise = {True: ", beyond noise", False: ", within noise", None: ""}[lost[metric].is_beyond_noise]
                verdict = f" ({lost[metric].value:+.4f}{noise})"
            print(f"  {metric} {value:.4f}{verdict}")
    return scores


if __name__ == "__main__":
    main(*sys.argv[1:])
