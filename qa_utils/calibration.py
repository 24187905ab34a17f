"""From what the decoder saw to the probability that its answer is exact, and how well such scores hold."""

from collections.abc import Sequence

import numpy as np

# One weight for each entry of `evidence`. These leave a span's softmax probability, and an abstention's sigmoid.
UNCALIBRATED = (0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
# Where a fit starts, and how firmly it is held there: a dev set may have only twenty questions.
PRIOR = np.array([0.0, 0.45, 0.15, -0.3, 0.0, 0.3])
FIRMNESS = np.array([1.0, 16.0, 100.0, 25.0, 1.0, 25.0])
RELIABILITY_BINS = 10


def evidence(probability: float, logit: float, excess: float = 0, abstains: bool = False) -> np.ndarray:
    """`excess` is the lead of "no answer" over the model's own threshold, if it can abstain."""
    if abstains:
        return np.array([0, 0, 0, 0, 1, excess])
    probability = min(max(probability, 1e-6), 1 - 1e-6)
    return np.array([1, np.log(probability / (1 - probability)), logit, max(excess, -8), 0, 0])


def sigmoid(values: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -values))


def fit_calibration(rows: np.ndarray, exact: np.ndarray) -> list[float]:
    """A logistic regression from rows of evidence to whether each answer was exact."""
    answered = rows[rows[:, 0] == 1]
    # Logits have no natural zero, so the prior speaks of their distance from the usual one.
    usual = np.zeros(len(PRIOR))
    usual[2:4] = answered[:, 2:4].sum(0) / max(len(answered), 1)
    rows = rows - rows[:, :1] * usual
    weights = PRIOR.copy()
    # Steps under a bound on the curvature cannot overshoot, as Newton's do when every answer is right.
    step = np.linalg.inv(rows.T @ rows / 4 + np.diag(FIRMNESS))
    for _ in range(300):
        weights -= step @ (rows.T @ (sigmoid(rows @ weights) - exact) + FIRMNESS * (weights - PRIOR))
    weights[3] *= rows[:, 3].any()  # a model that cannot abstain may still be given a threshold later
    weights[0] -= usual @ weights
    return weights.tolist()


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
