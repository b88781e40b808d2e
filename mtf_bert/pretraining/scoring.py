"""What a pre-training evaluation reads, and whether the weights have seen it."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.config.declare import declared
from mtf_bert.config.effects import Change
from mtf_bert.config.pretraining import PretrainSettings
from mtf_bert.config.text import RecordSettings
from mtf_bert.data.records import RecordSet
from mtf_bert.evaluation.scoring import Scoring, digest_of, names_stored_data, scorer_digest
from mtf_bert.pretraining.data import PretrainingData, RecordSource
from mtf_bert.run_setup.request import Request
from mtf_bert.storage import files

_SAMPLE_BYTES, _SAMPLED_FILES = 1 << 20, 8
_ROWS_MASKED_TOGETHER = 32
_DATA_FLAGS = ("corpus", "input_train_files", "input_eval_files")


def _batch_size(settings: PretrainSettings) -> int:
    return settings.eval_batch_size or settings.train_batch_size


def rows_masked_together(run: Request[PretrainSettings], evaluation: RecordSource) -> int:
    """Masks are drawn for whole batches. Another corpus gets the same ones from every run, so that runs compare."""
    return _ROWS_MASKED_TOGETHER if evaluation.is_other_corpus else _batch_size(run.settings)


def most_rows(run: Request[PretrainSettings], evaluation: RecordSource) -> int | None:
    """The default limit spares training long pauses, so a launch that only evaluates has none."""
    is_asked = "max_eval_steps" in run.chosen if evaluation.is_other_corpus else run.is_choice("max_eval_steps")
    if run.settings.mode == "eval" and not is_asked:
        return None
    return run.settings.max_eval_steps * _batch_size(run.settings) or None


def _sample(path: str) -> tuple[int, bytes]:
    with files.open_read(path) as file:
        return files.size(path), file.read(_SAMPLE_BYTES)


def rows_scored(run: Request[PretrainSettings], evaluation: RecordSource, records: RecordSet) -> int:
    return min(records.count, most_rows(run, evaluation) or records.count)


def scoring_of(
    run: Request[PretrainSettings], data: PretrainingData, records: Mapping[RecordSource, RecordSet]
) -> Scoring:
    sources, evaluation = data.evaluation, data.evaluation[0]
    rows = sum(rows_scored(run, each, records[each]) for each in sources)
    count = sum(records[each].count for each in sources)
    size = f"{rows:,} rows" if rows == count else f"{rows:,} of its {count:,} rows"
    if rows == count and evaluation.folder:
        size += f", {sum(each.count('tokens') for each in sources):,} tokens"
    size += f", at length {evaluation.length:,}"
    settings: dict[str, Any] = {
        name: getattr(run.settings, name)
        for name, each in declared(type(run.settings)).items()
        if each.change is Change.NEXT_STEP_OR_EVAL and not each.is_path and name not in declared(RecordSettings)
    }
    settings |= {"rows": rows, "rows_masked_together": rows_masked_together(run, evaluation)}
    settings["scorer"] = scorer_digest(run)
    label = evaluation.label
    if data.weights and evaluation.in_mixture:
        settings["corpus_weights"] = data.weights.stages[0]
        label = f"the held-out parts of {', '.join(each.in_mixture for each in sources)}"
    samples = [_sample(path) for each in sources for path in records[each].paths[:_SAMPLED_FILES]]
    is_stored = names_stored_data(run, _DATA_FLAGS)
    return Scoring(label, size, digest_of([count, *samples]), settings, is_stored, is_apart=evaluation.is_other_corpus)
