"""The text of --help: an example, the few flags that most people need, and then the rest in groups."""

import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from mtf_bert.cli.flags import CONFIG, describe
from mtf_bert.config.declare import Setting, declared

FIRST = "Most used"
# Each group has the classes that declare its flags, and a pattern for flags of those classes that hold a mixture.
# A class that is not here gives its flags a group of its own name.
_GROUPS = {
    "Data": (
        "EvalData File Benchmark HeldOut Task Finetune Column Table Corpus Record Mixture",
        r"input_|shuffle_size|single_pass",
    ),
    "Classes": ("Class Threshold ZeroShot", ""),
    "Text and vocabulary": ("Text VocabularyKind Window LongText", r"vocab_|max_seq_length"),
    "Model": ("Source Load", r"bert_config|init_|resize|local_start"),
    "Training": ("Run Epoch", r"num_(train|warmup)_|mode$"),
    "Objective": ("Pretrain Objective NextSentence Electra", ""),
    "Masking": ("Masking", ""),
    "Optimizer": ("Optimizer", ""),
    "Evaluation": ("Evaluation", r"(eval|predict)_batch|max_eval"),
    "Saving, logging and resuming": ("", r"output_dir|save_|keep_|log_|resume_|skip_|report_|profile_|verbose_"),
    "Speed and memory": ("Pack", r"num_accumulation|recompute|split_"),
    "Devices": ("Layout Mesh", ""),
    "Question answering": ("Answer", ""),
    "Coreference": ("Mention Coreference", ""),
    "Embedding": ("Embedding Similarity Vector", ""),
}
_MIXED = ("Run", "Epoch", "Pretrain", "Source", "Load")


def group_of(each: Setting) -> str:
    owner = each.owner.removesuffix("Settings")
    by_name = (
        title for title, (_, names) in _GROUPS.items() if owner in _MIXED and names and re.match(names, each.name)
    )
    by_owner = (title for title, (owners, _) in _GROUPS.items() if owner in owners.split())
    return next(by_name, None) or next(by_owner, re.sub(r"\B(?=[A-Z])", " ", owner).capitalize())


def grouped(settings: Iterable[Setting], first: Sequence[str] = ()) -> dict[str, list[Setting]]:
    """Puts each setting in one group. Those that `first` names come first, in its order."""
    by_name = {each.name: each for each in settings}
    groups = {FIRST: [by_name.pop(name) for name in first], **{title: [] for title in _GROUPS}}
    for each in by_name.values():
        groups.setdefault(group_of(each), []).append(each)
    return {title: own for title, own in groups.items() if own}


def help_text(usage: str, summary: str, example: str, cls: Any, first: Sequence[str]) -> str:
    width = max(min(shutil.get_terminal_size().columns, 120), 60)
    lines = [f"usage: {usage}", "", textwrap.fill(summary, width)]
    if example:
        parts = textwrap.wrap(
            re.sub(r" (?!--)", "\0", example), width - 6, break_long_words=False, break_on_hyphens=False
        )
        lines += ["", "Example:", "  " + " \\\n    ".join(parts).replace("\0", " ")]
    groups = grouped(declared(cls).values(), first)
    # A group that is not known by name, and that holds the command's own flags, belongs near the top.
    leading = {group_of(each) for each in groups.get(FIRST, ())}.difference(_GROUPS)
    titles = sorted(groups, key=lambda title: (title != FIRST, title not in leading))
    for title, own in (
        {title: groups[title] for title in titles} | ({"Settings in a file": [CONFIG]} if groups else {})
    ).items():
        lines += ["", f"{title}:"]
        for each in own:
            flag = f"  --{'[no]' if each.kind is bool else ''}{each.name}"
            lines += textwrap.wrap(describe(each), width, initial_indent=f"{flag:<33} ", subsequent_indent=" " * 34)
    return "\n".join(lines)
