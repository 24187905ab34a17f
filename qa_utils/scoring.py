"""Exact match and F1 by the SQuAD rules, and the measures of a domain classifier."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

PUNCTUATION = str.maketrans("", "", string.punctuation)


def answer_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(PUNCTUATION)).split()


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


def fit_null_threshold(predictions: Sequence[str], margins: Sequence[float], golds: Sequence[Sequence[str]]) -> float:
    """The threshold with the best F1, when questions whose margin is over it get no answer."""
    gains: dict[float, float] = {}
    for prediction, margin, gold in zip(predictions, margins, golds, strict=True):
        gains[margin] = gains.get(margin, 0) + score_answer("", gold)[1] - score_answer(prediction, gold)[1]
    descending = sorted(gains, reverse=True)
    totals = [0.0, *accumulate(gains[margin] for margin in descending)]
    cut = totals.index(max(totals))
    edges = [descending[0] + 2, *descending, descending[-1] - 2]
    return (edges[cut] + edges[cut + 1]) / 2


def score_routes(predicted: Sequence[str], true: Sequence[str], domains: Sequence[str]) -> dict[str, Any]:
    """Accuracy, precision (the mean over domains) and the confusion matrix as {true: {predicted: count}}."""
    pairs, chosen = Counter(zip(true, predicted, strict=True)), Counter(predicted)
    return {
        "accuracy": 100 * sum(pairs[name, name] for name in domains) / len(true),
        "precision": 100 * sum(pairs[name, name] / max(chosen[name], 1) for name in domains) / len(domains),
        "confusion_matrix": {row: {column: pairs[row, column] for column in domains} for row in domains},
    }
