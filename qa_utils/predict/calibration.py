"""From what the decoder saw to the probability that its answer is exact, and when it abstains."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from qa_utils.metrics import score_answer

# One weight for each entry of `evidence`. These leave a span's softmax probability, and an abstention's sigmoid.
UNCALIBRATED = (0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
# The fit is regularised towards default weights, because a dev set may have only twenty questions.
DEFAULT_WEIGHTS = np.array([0.0, 0.45, 0.15, -0.3, 0.0, 0.3])
L2_STRENGTH = np.array([1.0, 16.0, 100.0, 25.0, 1.0, 25.0])


def evidence(probability: float, logit: float, margin_over_threshold: float = 0, abstains: bool = False) -> np.ndarray:
    """The features of the calibration. The margin is that of "no answer", and 0 for a model that cannot abstain."""
    if abstains:
        return np.array([0, 0, 0, 0, 1, margin_over_threshold])
    probability = min(max(probability, 1e-6), 1 - 1e-6)
    return np.array([1, np.log(probability / (1 - probability)), logit, max(margin_over_threshold, -8), 0, 0])


def sigmoid(values: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -values))


def fit_calibration(rows: np.ndarray, exact: np.ndarray) -> list[float]:
    """A logistic regression from rows of evidence to whether each answer was exact."""
    answered = rows[rows[:, 0] == 1]
    # Centre the logit features, whose scale has no natural zero, so that the default weights suit any model.
    usual = np.zeros(len(DEFAULT_WEIGHTS))
    usual[2:4] = answered[:, 2:4].sum(0) / max(len(answered), 1)
    rows = rows - rows[:, :1] * usual
    weights = DEFAULT_WEIGHTS.copy()
    # Use a fixed bound on the curvature: Newton's method overshoots when every answer is right.
    step = np.linalg.inv(rows.T @ rows / 4 + np.diag(L2_STRENGTH))
    for _ in range(300):
        weights -= step @ (rows.T @ (sigmoid(rows @ weights) - exact) + L2_STRENGTH * (weights - DEFAULT_WEIGHTS))
    weights[3] *= rows[:, 3].any()  # a model that cannot abstain may still be given a threshold later
    weights[0] -= usual @ weights
    return weights.tolist()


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
