"""Makes the files that later releases must open, and notes what this release does with them.

Run it once for each release, with that release installed: `python tests/released/make.py`.
"""

import contextlib
import json
import random
import shutil
import tempfile
from pathlib import Path

import served
import surface

import mtf_bert
from mtf_bert.cli.main import mtf_bert as command
from mtf_bert.tasks.coreference.reader import read_coref

WORDS = "the a cat dog bird sees likes hides from near red old".split()  # noqa: SIM905
CONFIG = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "max_position_embeddings": 16,
    "type_vocab_size": 2,
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
    "initializer_range": 0.3,
}
TRAINING = {"train_batch_size": 4, "learning_rate": 0.02, "log_every_steps": 1, "num_train_steps": 3, "seed": 5}
INPUTS = {
    "topic": ["The cat sees a dog.", "old birds"],
    "entities": ["the dogs like a red cat"],
    "answers": [{"question": "cat?", "context": "a dog sees the old cat near a bird"}],
}
MASKED = "The [MASK] likes cats."


def write_inputs():
    draw = random.Random(0)

    def sentences(count):
        return [[*draw.choices(WORDS, k=draw.randint(2, 4)), draw.choice(["cat", "dogs"])] for _ in range(count)]

    def write(name, parts, between="\n"):
        Path(name).write_text(between.join(parts) + "\n")

    def paragraph(number, words):
        context = " ".join(words)
        answers = [{"text": "cat", "answer_start": context.index("cat")}] if "cat" in words else []
        return {"context": context, "qas": [{"id": number, "question": "cat?", "answers": answers}]}

    write("vocab.txt", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?", "##s", *WORDS])
    write("config.json", [json.dumps(CONFIG)])
    write("corpus.txt", ("\n".join(" ".join(each) + "." for each in sentences(3)) for _ in range(12)), "\n\n")
    write("topic.csv", ["text,label", *(f"{' '.join(each)},{each[-1]}" for each in sentences(6))])
    tagged = (("\n".join(f"{w} {'B-cat' if w == 'cat' else 'O'}" for w in each)) for each in sentences(5))
    write("entities.conll", tagged, "\n\n")
    write("answers.json", [json.dumps({"data": [{"paragraphs": [paragraph(*x) for x in enumerate(sentences(5))]}]})])

    def story(number):
        words = [word for each in sentences(3) for word in each]
        marks = {"cat": "(1)", "dogs": "(2)"}
        rows = (f"story{number}\t0\t{n}\t{word}\t{marks.get(word, '-')}" for n, word in enumerate(words))
        return "\n".join([f"#begin document (story{number}); part 0", *rows, "", "#end document"])

    write("stories.conll", map(story, range(6)))
    write("pairs.csv", ["anchor,positive", *(f"{each[0]},{' '.join(each)}" for each in sentences(8))])
    write("notes.txt", (" ".join(each) + "?" for each in sentences(30)), "\n\n")
    for name in ("topic.csv", "entities.conll", "answers.json"):
        write(Path(name).with_suffix(".yaml"), [f"train_file: {name}"])


def train():
    flags = "--corpus corpus.txt --vocab_file vocab.txt --output_dir records --max_seq_length 16 --num_out_files 2"
    assert command(["build_pretraining_dataset", *flags.split(), "--held_out_fraction", "0.2"]) == 0
    mtf_bert.pretrain(
        input_train_files="records",
        bert_config_file="config.json",
        output_dir="pretraining",
        num_warmup_steps=1,
        **TRAINING,
    )
    tasks = [f"{name}.yaml" for name in INPUTS]
    mtf_bert.finetune(init_checkpoint="pretraining", tasks=tasks, output_dir="finetuning", **TRAINING)
    assert command(["convert", "finetuning", "google", "--to", "google", "--head", "topic"]) == 0
    assert command(["export", "finetuning", "saved_model"]) == 0
    stories = {"task_name": "coreference", "train_file": "stories.conll", "cluster_epochs": 1}
    stories |= {"optimizer": "adafactor"}  # its state is small, and this head is not
    mtf_bert.finetune(init_checkpoint="pretraining", output_dir="coreference", **stories, **TRAINING)
    assert command(["export", "finetuning", "onnx", "--to", "onnx"]) == 0
    # These have their own tokenizer.json, and a pooling.
    assert command(["vocab", "--corpus=corpus.txt", "--vocab_type=bpe", "--vocab_size=280", "--output=bpe.json"]) == 0
    pairs = {"train_file": "pairs.csv", "vocab_file": "bpe.json", "pooling": "max", "query_prompt": "a "}
    mtf_bert.finetune(bert_config_file="config.json", output_dir="embedding", **pairs, **TRAINING)
    flags = "--corpus corpus.txt --vocab_file bpe.json --output_dir bpe_records --max_seq_length 16"
    assert command(["build_pretraining_dataset", *flags.split()]) == 0
    mixture = {
        "corpus": "corpus.txt,notes.txt",
        "corpus_weights": "2,1",
        "corpus_stages": "5=0/1",
        "max_seq_length": 16,
    }
    mtf_bert.pretrain(init_checkpoint="pretraining", output_dir="mixture", held_out_fraction=0.2, **mixture, **TRAINING)
    topic = {"train_file": "topic.csv", **TRAINING}
    mtf_bert.finetune(init_checkpoint="google", lora_rank=2, output_dir="lora", **topic)
    assert command(["convert", "lora", "peft", "--to", "peft"]) == 0
    mtf_bert.distill("google", init_checkpoint="pretraining", output_dir="student", **topic)
    mtf_bert.finetune(init_checkpoint="embedding", output_dir="from_vectors", **topic)


def keep(folder):
    """Paths in the descriptions become relative, which is the only change to what the product wrote."""
    shutil.copytree(".", folder, ignore=shutil.ignore_patterns("events.*", "*.png"))
    for path in [*folder.glob("*/*.json*"), *folder.glob("*/checkpoint")]:
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


def observe():
    with mtf_bert.load("pretraining") as model:
        found = {"masked": MASKED, "fill_mask": model.fill_mask(MASKED, 3)}
        found["pooled_output"] = model.encode(MASKED).pooled_output.tolist()
    with mtf_bert.load("finetuning") as model:
        found |= {"inputs": INPUTS, "predictions": {head: model.predict(x, head) for head, x in INPUTS.items()}}
    found["saved_model"] = served.outputs("saved_model")
    with mtf_bert.load("coreference") as model:
        found["clusters"] = model.predict(read_coref("stories.conll"), cluster_ranking=True)
    with mtf_bert.load("embedding") as model:
        found["embeddings"] = model.embed(INPUTS["topic"], prompt_name="query").tolist()
    found["topics"] = {}
    for name in ("lora", "peft", "student", "from_vectors"):
        with mtf_bert.load(name) as model:
            found["topics"][name] = model.predict(INPUTS["topic"])
    jobs = {"mixture": mtf_bert.pretrain, "lora": mtf_bert.finetune, "student": mtf_bert.distill}
    for name, job in (jobs | {"pretraining": mtf_bert.pretrain, "finetuning": mtf_bert.finetune}).items():
        metrics = dict(job(output_dir=name, num_train_steps=8).metrics)
        lines = Path(name, "metrics.jsonl").read_text().splitlines()
        found[name] = {"losses": [json.loads(line)["loss"] for line in lines], "metrics": metrics}
    return found


if __name__ == "__main__":
    release = Path(__file__).resolve().with_name(mtf_bert.__version__)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_inputs()
        train()
        keep(release)
        (release / "expected.json").write_text(json.dumps(observe()) + "\n")
    names = {name: " ".join(each) for name, each in surface.names().items()}
    root = Path(__file__).resolve().parents[2]
    pages = {path.name: path.read_text() for path in [root / "README.md", *root.glob("docs/*.md")]}
    shown = surface.shown_in(pages, {"signatures": surface.signatures(), "names": names})
    (release / "surface.json").write_text(json.dumps(shown, indent=1))
