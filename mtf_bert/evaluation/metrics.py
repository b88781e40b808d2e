"""The built-in metrics, and which way each is better."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from mtf_bert.config.training import HIGHEST, LOWEST
from mtf_bert.messages import UserError, quote, suggest, warn
from mtf_bert.run_setup.request import Request

_SCORES = (
    *("accuracy", "precision", "recall", "f1", "macro_f1", "mcc", "auc", "pearson", "spearman"),
    *("exact_match", "has_answer_exact_match", "no_answer_exact_match", "best_exact_match"),
    *("has_answer_f1", "no_answer_f1", "best_f1"),
    *("conll_f1", "muc_f1", "bcub_f1", "ceafe_f1", "mention_f1"),
    *("ndcg_at_10", "mrr_at_10", "recall_at_1", "recall_at_10", "recall_at_100"),
)
FINETUNING_DIRECTIONS = {"eval_loss": LOWEST, **{f"eval_{name}": HIGHEST for name in _SCORES}}


class Metrics:
    """The metrics of one run. In fine-tuning, the results of each evaluation set start with one of the `prefixes`."""

    def __init__(self, run: Request[Any], own: Mapping[str, str], prefixes: Collection[str] = ("",)) -> None:
        self._run, self._directions = run, {prefix + name: way for prefix in prefixes for name, way in own.items()}

    def _own_direction(self, name: str) -> str | None:
        return self._directions.get(re.sub(r"_width_\d+$", "", name))

    def direction(self, name: str) -> str | None:
        settings = self._run.settings
        return settings.best_is or (self._own_direction(name) if settings.best_metric else LOWEST)

    def deciding(self, results: Collection[str]) -> str:
        """Returns the name of the result that decides the best checkpoint. By default it is a loss."""
        built_in = [name for name in results if self._own_direction(name) == LOWEST]
        losses = built_in or [name for name in results if name.endswith("loss")]
        return self._run.settings.best_metric or min(losses, default="eval_loss")

    def check(self, has_own_task: bool = False) -> None:
        """Refuses a --best_metric that no evaluation will give, or whose direction is not known."""
        settings = self._run.settings
        name = settings.best_metric
        if not name:
            return
        if own := self._own_direction(name):
            if settings.best_is not in (None, own) and not self._run.scorer:
                warn(f"{name} is best at its {own}, so --best_is {settings.best_is} keeps the worst checkpoint.")
            return
        hint = suggest(name, self._directions)
        if not (has_own_task or self._run.scorer or (settings.best_is and "eval_" in name)):
            raise UserError(
                f"--best_metric {quote(name)} is not a result such as {max(self._directions, key=_is_usual)}.{hint} "
                "Correct it, or give its --scorer and --best_is."
            )
        if not settings.best_is:
            raise UserError(
                f"--best_metric {quote(name)} is no built-in metric, so say which way it is better: "
                f"--best_is lowest or --best_is highest.{hint}"
            )


def _is_usual(name: str) -> bool:
    return name.endswith(("eval_f1", "masked_lm_loss"))
