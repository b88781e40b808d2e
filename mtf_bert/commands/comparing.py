"""Scores one source or several on labelled data."""

import json
from dataclasses import replace
from typing import Any

from mtf_bert.commands import streams
from mtf_bert.commands.inference import checked_source, open_encoder, refuse_onnx
from mtf_bert.config.declare import make_settings
from mtf_bert.config.mesh import LayoutSettings
from mtf_bert.config.using import EvaluateSettings
from mtf_bert.messages import UserError, each_warning_once, say
from mtf_bert.run_setup.user_code import load_task
from mtf_bert.serving.bootstrap import Evaluation
from mtf_bert.serving.encoder import reranking_head, served_length
from mtf_bert.serving.eval_data import EvalData, Prepared
from mtf_bert.serving.onnx_folder import is_onnx_export
from mtf_bert.serving.score_table import score_table, scores_as_json
from mtf_bert.tasks import own_task
from mtf_bert.tasks.registry import with_evaluation_settings
from mtf_bert.tokenization.tokenizer import Tokenizer
from mtf_bert.weights.source import Source


def _sources(names: tuple[str, ...], settings: EvaluateSettings) -> list[Source]:
    """Flags for the mesh apply to the sources that run on one. They are refused only if none does."""
    plain = settings if all(map(is_onnx_export, names)) else replace(settings, **vars(LayoutSettings()))
    return [checked_source(name, plain if is_onnx_export(name) else settings) for name in names]


def _prepare(sources: list[Source], settings: EvaluateSettings, data: EvalData) -> list[Prepared | None]:
    if settings.task:
        task = load_task(settings.task)
        for source in sources:
            refuse_onnx(source)
        problem = data.for_own_task(task).problem
        return [Prepared(replace(problem, own_task=own_task.with_features(each, task))) for each in sources]
    tokenizers = [Tokenizer(x.required_vocabulary(), served_length(x, settings.max_seq_length)) for x in sources]
    all_prepared = data.for_sources(sources, tokenizers)
    for source, prepared in zip(sources, all_prepared, strict=True):
        if not prepared:
            reranking_head(source, settings.head if settings.head in source.heads else None)
    return all_prepared


@each_warning_once()
def evaluate(*source_names: str, **given: Any) -> None:
    """Prints one table. All is read and checked first, and then the models are loaded one at a time."""
    settings = make_settings(with_evaluation_settings(EvaluateSettings), given)
    streams.require_new(settings.output)
    data, sources = EvalData(settings), _sources(source_names, settings)
    names, evaluations, search = list[str](), list[Evaluation](), 0
    for name, source, prepared in zip(source_names, sources, _prepare(sources, settings, data), strict=True):
        with open_encoder(source, settings) as model:
            if prepared:
                search = len(evaluations)
                evaluations.append(model.score(prepared))
            else:
                head = settings.head if settings.head in source.heads else None
                evaluations.append(model.rerank_search(evaluations[search], settings.rerank_top, head))
                name = f"{names[search]} + {name} on its top {settings.rerank_top}"
        if not evaluations[-1]:
            raise UserError("the task gives no scores. Give it a `loss` output, or a `metrics` or `score` method.")
        names.append(name)
    say(score_table(names, evaluations))
    if settings.output:
        with streams.text_output(settings.output) as write:
            write(json.dumps(scores_as_json(names, evaluations), indent=1) + "\n")
