"""What to try after a run. Each hint is a command that works for the model that the run has left."""

import os
import shlex
from collections.abc import Iterator

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.heads import dense_heads, heads_from_json
from mtf_bert.objectives.registry import OBJECTIVES
from mtf_bert.storage import files, run_folder
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tasks import registry
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.xla.extras import has_onnx


def shown(path: str) -> str:
    return shlex.quote(path.removeprefix(os.getcwd() + os.sep))


def after_pretraining(folder: RunFolder) -> Iterator[str]:
    described, step, path = folder.description() or {}, folder.saved_step(), shown(folder.path)
    if not step:
        return
    settings, source = described["settings"], shown(folder.file("best")) if folder.best() else path
    if not settings.get("single_pass"):
        yield f"run_pretraining --output_dir {path} --num_train_steps {max(2 * step, 100)}   # go on, on any mesh"
    if not (settings.get("corpus") or settings.get("input_train_files")):
        yield "run_pretraining --corpus my_text/ --bert_config_file mini --output_dir my_run   # your own text"
    vocabulary = "" if described["casing"] else " --vocab_file vocab.txt"
    yield f"run_classifier --init_checkpoint {source}{vocabulary} --train_file train.csv   # fine-tune it"
    if settings.get("objective") in OBJECTIVES and OBJECTIVES[settings["objective"]].fills_masks:
        yield f"mtf-bert fill-mask {source}{vocabulary} 'the [MASK] of a function'"


def after_finetuning(folder: RunFolder) -> Iterator[str]:
    described, path = folder.description() or {}, shown(folder.path)
    heads, source = heads_from_json(folder.heads()), shown(folder.file("best")) if folder.best() else path
    if not (heads and folder.saved_step()):
        return
    if len(heads) == 1 and not files.exists(folder.file(run_folder.EVAL_RESULTS)):
        yield f"mtf-bert evaluate {source} --eval_file my_dev_set   # score it"
    for name, head in heads.items():
        usage = registry.kind_of_head(head).heads.usage
        usage = (
            usage.replace("my_texts.txt", "my_pairs.tsv") if head.is_pair and usage == TaskKind.heads.usage else usage
        )
        yield f"mtf-bert {usage.format(source)}" + (f" --head {name}" if len(heads) > 1 else "")
    if dense_heads(heads) or any(head.embedder for head in heads.values()):
        can_be_onnx = has_onnx() and not BertConfig.from_dict(described["model"], folder.path).has_experts
        yield f"mtf-bert export {source} my_export" + (" --to onnx" if can_be_onnx else "   # a SavedModel")
