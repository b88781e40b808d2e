"""Turns a mixture's weights into stages of rows, which go on from those that the run has stored."""

from collections.abc import Mapping
from dataclasses import asdict, replace

from mtf_bert.config.pretraining import PretrainSettings
from mtf_bert.data.mixture import Mixture, Stage, continued
from mtf_bert.data.records import RecordSet
from mtf_bert.messages import aligned, say, warn
from mtf_bert.pretraining.source_weights import SourceWeights
from mtf_bert.run_setup.run_plan import RunPlan

_KEY = "mixture"
_HARMLESS_EPOCHS = 4  # up to here, repeated text is nearly as good as new text (Muennighoff et al., 2023)


def row_at(run: RunPlan[PretrainSettings], step: int) -> int:
    """Returns the number of the mixture's rows that come before the batch after `step`."""
    return (step + run.skipped_batches) * run.settings.train_batch_size


def planned_mixture(
    run: RunPlan[PretrainSettings], weights: SourceWeights, records: Mapping[str, RecordSet], tokens: Mapping[str, int]
) -> tuple[RunPlan[PretrainSettings], Mixture]:
    """Returns the run with its stages to store, and the mixture. A source of shorter rows gives more of them."""

    def stage(step: int) -> Stage:
        shares = weights.shares_at(step)
        return Stage.of(
            step, row_at(run, step), {x: share * records[x].count / tokens[x] for x, share in shares.items()}
        )

    planned = [stage(run.saved_step), *(stage(step) for step in weights.stages if step > run.saved_step)]
    stages = continued([Stage(**each) for each in run.description.get(_KEY, [])], planned)
    return replace(run, to_store={**run.to_store, _KEY: list(map(asdict, stages))}), Mixture(records, stages)


def report(run: RunPlan[PretrainSettings], weights: SourceWeights, mixture: Mixture, tokens: Mapping[str, int]) -> None:
    steps = [run.saved_step, *(step for step in weights.stages if run.saved_step < step < run.steps)]
    epochs = mixture.epochs(row_at(run, run.steps))
    rows = [["source", "tokens", *(f"from step {step + 1:,}" for step in steps), f"epochs by step {run.steps:,}"]]
    for name in weights.sources:
        shares = (f"{weights.shares_at(step)[name]:.1%}" for step in steps)
        rows.append([name, f"{tokens[name]:,}", *shares, f"{epochs[name]:,.2f}"])
    say(aligned(rows))
    for name, count in epochs.items():
        if count > _HARMLESS_EPOCHS:
            warn(
                f"{name} will be read {count:,.1f} times. After about {_HARMLESS_EPOCHS}, a repeat teaches less than "
                f"new text, so watch its held-out loss, or lower its share in --corpus_weights."
            )
    if late := [step for step in weights.stages if step >= run.steps]:
        warn(f"--corpus_stages has a stage after step {late[0]:,}, but this run ends at step {run.steps:,}.")
