"""Metrics of classification, regression and tagging, as fractions of 1."""

from collections.abc import Sequence

import numpy as np

from mtf_bert.text.tags import entities


def label_scores(truth: np.ndarray, predicted: np.ndarray, classes: int) -> dict[str, float]:
    """F1 is that of the second of two classes, or the mean over more. No table of classes by classes is made."""
    real, found, right = (
        np.bincount(each, minlength=classes).astype(float) for each in (truth, predicted, truth[truth == predicted])
    )
    f1, count = 2 * right / np.maximum(real + found, 1), len(truth)
    spread = np.sqrt((count**2 - real @ real) * (count**2 - found @ found))
    return {
        "eval_accuracy": right.sum() / count,
        "eval_f1": f1[1] if classes == 2 else f1[real + found > 0].mean(),
        "eval_mcc": (right.sum() * count - real @ found) / spread if spread else 0.0,
    }


def multilabel_scores(real: np.ndarray, found: np.ndarray, right: np.ndarray) -> dict[str, float]:
    """Each argument counts every example's labels. F1 is pooled, and an example is accurate if all are right."""
    return {
        "eval_accuracy": ((real == right) & (found == right)).mean(),
        "eval_f1": 2 * right.sum() / max(real.sum() + found.sum(), 1),
    }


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
