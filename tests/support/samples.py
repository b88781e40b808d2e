"""Small inputs, and readers of what a run leaves behind."""

import json
import random
import shutil
from pathlib import Path

from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "data"
CONFIG = {
    "vocab_size": 1013,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "intermediate_size": 40,
    "max_position_embeddings": 64,
    "type_vocab_size": 2,
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
    "initializer_range": 0.2,
}


def make_vocabulary():
    """1,013 tokens, with the special ones at unusual ids."""
    return Vocabulary.of([*(f"w{n}" for n in range(1004)), ".", "##x", *reversed(SPECIAL_TOKENS), "##y", "!"])


def make_corpus(documents, seed=0):
    """One sentence a line, with a blank line between documents."""
    draw = random.Random(seed)

    def sentence():
        return " ".join(
            f"w{draw.randrange(1004)}{draw.choice(['', '', '', 'x', 'xy'])}" for _ in range(draw.randint(2, 6))
        )

    return "".join("".join(f"{sentence()} .\n" for _ in range(draw.randint(2, 9))) + "\n" for _ in range(documents))


def write_config(path, **changes):
    Path(path).write_text(json.dumps(CONFIG | changes))
    return str(path)


def logged(folder, key="loss"):
    folder = getattr(folder, "output_dir", folder)
    return [json.loads(line)[key] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def steps_in(path):
    return [json.loads(line)["step"] for line in Path(path).read_text().splitlines()]


def placement(run):
    return json.loads(Path(run.output_dir, "placement.json").read_text())


def saved(folder):
    """Every tensor of the latest checkpoint."""
    from mtf_bert.compat import tf

    reader = tf.train.load_checkpoint(str(getattr(folder, "output_dir", folder)))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def copy_as_of_step_3(run, folder):
    """What a kill between steps 6 and its checkpoint would have left."""
    shutil.copytree(run.output_dir, folder, ignore=shutil.ignore_patterns("model.ckpt-6*", "eval_results.txt"))
    if best := [*Path(folder).glob("best.ckpt-6.*")]:
        for path in (*best, Path(folder, "best.json")):
            path.unlink()
    Path(folder, "checkpoint").write_text(
        'model_checkpoint_path: "model.ckpt-3"\nall_model_checkpoint_paths: "model.ckpt-3"\n'
    )
    return folder
