"""The settings of coreference."""

import itertools
import math
from dataclasses import dataclass

from mtf_bert.config.declare import setting
from mtf_bert.config.effects import TRAINING, Change, Need
from mtf_bert.messages import UserError, quote, suggest

OBJECTIVES = ("all_pairs", "top_pairs", "max_margin", "reward_rescaling", "likelihood")
_MAX_MARGIN = Need(
    "max_margin in --coref_stages", lambda facts: "max_margin" in dict(facts.settings.stages()), ("coref_stages",)
)


@dataclass(frozen=True, kw_only=True)
class MentionSettings:
    mentions: str | None = setting(
        None,
        "Coreference: link the mentions that the file marks, or the model's own. Default: given, if it marks any.",
        choices=("given", "proposed"),
        change=Change.LAUNCH,
    )
    cluster_ranking: bool | None = setting(
        None, "Coreference: merge clusters with the run's agent. Default: if it has one.", change=Change.LAUNCH
    )


@dataclass(frozen=True, kw_only=True)
class CoreferenceSettings(MentionSettings):
    coref_stages: tuple[str, ...] = setting(
        ("all_pairs:1", "top_pairs:1", "max_margin:2"),
        f"Objectives in turn, each with its share of the steps: {', '.join(OBJECTIVES)}.",
        change=Change.NEXT_STEP_OR_EVAL,
    )
    false_new_cost: float = setting(
        0.8,
        "In max_margin: of leaving an anaphoric mention unlinked.",
        at_least=0,
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(_MAX_MARGIN,),
    )
    false_anaphor_cost: float = setting(
        0.4,
        "In max_margin: of linking a mention that is new.",
        at_least=0,
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(_MAX_MARGIN,),
    )
    wrong_link_cost: float = setting(
        1.0,
        "In max_margin: of linking to the wrong antecedent.",
        at_least=0,
        change=Change.NEXT_STEP_OR_EVAL,
        needs=(_MAX_MARGIN,),
    )
    head_lr_ratio: float = setting(
        8.0,
        "The coreference layers' learning rate, over the encoder's.",
        above=0,
        change=Change.NEXT_STEP,
        needs=(TRAINING,),
    )
    cluster_epochs: int = setting(
        0,
        "Epochs of learning to rank clusters, after the mention ranker is trained.",
        at_least=0,
        at_most=1000,
        change=Change.FREE,
        needs=(TRAINING,),
    )

    def costs(self) -> tuple[float, float, float]:
        return self.false_new_cost, self.false_anaphor_cost, self.wrong_link_cost

    def stages(self) -> list[tuple[str, tuple[float, float]]]:
        """Returns each objective, with the fractions of training at which it starts and ends."""
        names, shares = zip(*map(_stage, self.coref_stages), strict=True)
        starts = [start / sum(shares) for start in itertools.accumulate(shares[:-1], initial=0.0)]
        return list(zip(names, itertools.pairwise([*starts, math.inf]), strict=True))


def _stage(text: str) -> tuple[str, float]:
    name, _, share = text.partition(":")
    name = name.strip().lower().replace("-", "_")
    if name not in OBJECTIVES:
        raise UserError(
            f"--coref_stages has no objective {quote(name)}.{suggest(name, OBJECTIVES)} "
            f"Choose from: {', '.join(OBJECTIVES)}."
        )
    try:
        number = float(share or 1)
    except ValueError:
        number = math.nan
    if not 0 < number < 1e9:
        raise UserError(f"--coref_stages needs a share above 0, as in {name}:2, not {quote(text)}.")
    return name, number
