"""Reads a fine-tuning task's data as a run would, without TensorFlow."""

from dataclasses import replace

from mtf_bert.config.declare import make_settings
from mtf_bert.finetuning.reading import Stages, read_problem
from mtf_bert.finetuning.splitting import Splitter
from mtf_bert.run_setup.lineage import Lineage
from mtf_bert.tasks.tagging.reader import parse_conll
from mtf_bert.text.memory import InMemory
from mtf_bert.text.tables import read_table_text
from tests.support.settings import TaskSettings


def problem_of(train, stages=(True, True, True), splitter=None, **flags):
    """`train` is a path, or rows in memory."""
    path = train if isinstance(train, str) else InMemory.of(train, "rows", "text")
    settings = replace(make_settings(TaskSettings, flags), train_file=path)
    splitter = splitter or Splitter(Lineage())
    problem = read_problem(settings, Stages(*stages), None, None, False, splitter)
    splitter.warn_of_overlap()
    return problem


def read_conll(path):
    return parse_conll(read_table_text(path, None), path, has_tags=True)
