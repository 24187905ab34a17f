"""Exact match and F1 by the SQuAD rules, intervals, and the measures of a score and of a gate."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

RESAMPLES = 2000
RELIABILITY_BINS = 10
PUNCTUATION = str.maketrans("", "", string.punctuation)
ARTICLES = ("a", "an", "the")
ARTICLE_PATTERN = re.compile(rf"\b({'|'.join(ARTICLES)})\b")
NOT_IN_OUTLINE = bytes(code for code in range(128) if not chr(code).isalnum() or chr(code) in "".join(ARTICLES))


def answer_words(text: str) -> list[str]:
    return ARTICLE_PATTERN.sub(" ", text.lower().translate(PUNCTUATION)).split()


def answer_outline(text: str) -> bytes:
    """The ASCII letters and digits that `answer_words` never drops. A quick test: equal words have equal outlines."""
    return text.lower().encode("ascii", "ignore").translate(None, NOT_IN_OUTLINE)


def score_answer(prediction: str, golds: Sequence[str]) -> tuple[float, float]:
    """Exact match and F1, from 0 to 1, against the closest gold answer. No gold answer means unanswerable."""
    predicted = answer_words(prediction)
    if not golds:
        return float(not predicted), float(not predicted)
    exact = f1 = 0.0
    for gold in map(answer_words, golds):
        shared = (Counter(predicted) & Counter(gold)).total()
        exact = max(exact, float(predicted == gold))
        f1 = max(f1, 2 * shared / (len(predicted) + len(gold)) if shared else 0.0)
    return exact, f1


def score_answers(predictions: Sequence[str], golds: Sequence[Sequence[str]]) -> dict[str, float]:
    return mean_scores([score_answer(*pair) for pair in zip(predictions, golds, strict=True)])


def mean_scores(scores: Sequence[tuple[float, float]]) -> dict[str, float]:
    exact, f1 = zip(*scores, strict=True)
    return {"exact_match": 100 * sum(exact) / len(exact), "f1": 100 * sum(f1) / len(f1)}


def balanced_f1(answerable: Any, unanswerable: Any) -> Any:
    """The harmonic mean, which a model cannot raise by abstaining on everything, or on nothing."""
    return 2 * answerable * unanswerable / np.maximum(answerable + unanswerable, 1e-9)


def summarize_scores(scores: Sequence[tuple[float, float]], golds: Sequence[Sequence[str]]) -> dict[str, Any]:
    """The means and, if some questions have no answer, those of the answerable and the unanswerable ones apart."""
    summary: dict[str, Any] = mean_scores(scores)
    if all(golds):
        return summary
    for name, is_answerable in (("answerable", True), ("unanswerable", False)):
        if own := [pair for pair, gold in zip(scores, golds, strict=True) if bool(gold) == is_answerable]:
            summary[name] = mean_scores(own) | {"questions": len(own)}
    if any(golds):
        summary["balanced_f1"] = float(balanced_f1(summary["answerable"]["f1"], summary["unanswerable"]["f1"]))
    return summary


def score_routes(predicted: Sequence[str], true: Sequence[str], domains: Sequence[str]) -> dict[str, Any]:
    """Accuracy, precision (the mean over domains) and the confusion matrix as {true: {predicted: count}}."""
    pairs, chosen = Counter(zip(true, predicted, strict=True)), Counter(predicted)
    return {
        "accuracy": 100 * sum(pairs[name, name] for name in domains) / len(true),
        "precision": 100 * sum(pairs[name, name] / max(chosen[name], 1) for name in domains) / len(domains),
        "confusion_matrix": {row: {column: pairs[row, column] for column in domains} for row in domains},
    }


def bootstrap(values: np.ndarray, contexts: Sequence[str]) -> np.ndarray | None:
    """A 95% [low, high] for the mean of each column. None for a single context, which shows no spread.

    Whole contexts are drawn, because questions about one text succeed or fail together.
    """
    groups = np.unique(contexts, return_inverse=True)[1]
    sums = np.column_stack([np.bincount(groups, column) for column in (*values.T, None)])
    if len(sums) < 2:
        return None
    generator = np.random.default_rng(0)
    draws = (np.bincount(generator.integers(len(sums), size=len(sums)), minlength=len(sums)) for _ in range(RESAMPLES))
    totals = np.array([counts @ sums for counts in draws])
    return np.percentile(totals[:, :-1] / totals[:, -1:], [2.5, 97.5], axis=0).T


def reliability(scores: Sequence[float], exact: Sequence[float]) -> list[tuple[float, float, int]]:
    """The mean score, the share of exact answers and the questions in each tenth of the scale that has any."""
    bins = np.minimum(np.multiply(scores, RELIABILITY_BINS).astype(int), RELIABILITY_BINS - 1)
    sums = zip(np.bincount(bins, scores), np.bincount(bins, exact), np.bincount(bins).tolist(), strict=True)
    return [(float(score / count), float(right / count), count) for score, right, count in sums if count]


def score_quality(scores: Sequence[float], exact: Sequence[float]) -> dict[str, float | None]:
    """The expected calibration error, and the AUROC: how often an exact answer outscores an inexact one."""
    error = sum(abs(score - right) * count for score, right, count in reliability(scores, exact)) / len(scores)
    right, wrong = (np.sort(np.compress(np.equal(exact, side), scores)) for side in (1, 0))
    beaten = sum(np.searchsorted(wrong, right, side).sum() for side in ("left", "right")) / 2
    return {
        "calibration_error": error,
        "auroc": float(beaten / len(right) / len(wrong)) if 0 < len(right) < len(scores) else None,
    }
