"""Metrics of classification, regression and tagging, as fractions of 1."""

import warnings
from collections.abc import Sequence

import numpy as np

from mtf_bert.text.tags import entities


def label_scores(truth: np.ndarray, predicted: np.ndarray, classes: int) -> dict[str, float]:
    """F1 is that of the second of two classes; the mean over more; or pooled over several labels an example."""
    from sklearn import metrics

    is_multilabel = truth.ndim > 1
    results = {"eval_accuracy": float((truth == predicted).reshape(len(truth), -1).all(1).mean())}
    with warnings.catch_warnings(action="ignore"):  # about classes that a small set lacks
        average = "binary" if is_multilabel or classes == 2 else "macro"
        results["eval_f1"] = metrics.f1_score(truth.ravel(), predicted.ravel(), average=average, zero_division=0)
        if not is_multilabel:
            results["eval_mcc"] = metrics.matthews_corrcoef(truth, predicted)
    return results


def number_scores(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    from scipy import stats

    if np.ptp(truth) == 0 or np.ptp(predicted) == 0:  # a correlation with a constant is undefined
        return {"eval_pearson": 0.0, "eval_spearman": 0.0}
    return {"eval_pearson": stats.pearsonr(truth, predicted)[0], "eval_spearman": stats.spearmanr(truth, predicted)[0]}


def entity_scores(
    truth: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]], all_tags: Sequence[str] = ()
) -> dict[str, float]:
    """An entity counts only with its type and both its ends right. Accuracy is by word."""
    names = frozenset(all_tags or (tag for tags in (*truth, *predicted) for tag in tags))
    real, found = (
        {(n, entity) for n, tags in enumerate(each) for entity in entities(tags, names)} for each in (truth, predicted)
    )
    right = len(real & found)
    words = [a == b for tags, guesses in zip(truth, predicted, strict=True) for a, b in zip(tags, guesses, strict=True)]
    return {
        "eval_precision": right / max(len(found), 1),
        "eval_recall": right / max(len(real), 1),
        "eval_f1": 2 * right / max(len(real) + len(found), 1),
        "eval_accuracy": float(np.mean(words)),
    }
