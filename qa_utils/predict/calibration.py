"""From what the decoder saw to the probability that its answer is exact, and when it abstains."""

from collections.abc import Sequence

import numpy as np

from qa_utils.metrics import balanced_f1, score_answer

# One weight for each entry of `evidence`. These leave a span's softmax probability, and an abstention's sigmoid.
UNCALIBRATED = (0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
# On whole documents an untuned model is sure of many wrong answers, and of more wrong abstentions.
UNCALIBRATED_CELL = (-3.0, 0.4, 0.12, -0.13, -0.6, 0.14)
# The fit is regularised towards default weights, because a dev set may have only twenty questions.
DEFAULT_WEIGHTS = np.array([0.0, 0.45, 0.15, -0.3, 0.0, 0.3])
L2_STRENGTH = np.array([1.0, 16.0, 100.0, 25.0, 1.0, 25.0])
USUAL_THRESHOLD = 1.0  # above zero, as the best span holds only part of the probability that there is an answer


def abstains(margin: float, threshold: float) -> bool:
    """Whether "no answer" leads the best span by enough."""
    return margin > threshold


def evidence(
    probability: float, logit: float, margin_over_threshold: float = 0, is_abstaining: bool = False
) -> np.ndarray:
    """The features of the calibration. The margin is that of "no answer", and 0 for a model that cannot abstain."""
    if is_abstaining:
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
    """The threshold nearest to the usual one whose balanced F1 is within one question of the best.

    A few dozen questions are weak evidence for another.
    """
    order = np.argsort(margins, kind="stable")
    ascending = np.asarray(margins, float)[order]
    is_answerable = np.array([bool(golds[at]) for at in order])
    if is_answerable.all() or not is_answerable.any():
        return USUAL_THRESHOLD
    f1 = np.array([score_answer(predictions[at], golds[at])[1] for at in order]) * is_answerable
    distinct = np.unique(ascending)
    thresholds = np.array([USUAL_THRESHOLD, distinct[0] - 1, *(distinct[1:] + distinct[:-1]) / 2, distinct[-1] + 1])
    answered = np.searchsorted(ascending, thresholds, side="right")
    answerable_f1 = np.append(0, f1.cumsum())[answered] / is_answerable.sum()
    unanswerable_f1 = 1 - np.append(0, (~is_answerable).cumsum())[answered] / (~is_answerable).sum()
    balanced = balanced_f1(answerable_f1, unanswerable_f1)
    good = thresholds[balanced >= balanced.max() - 1 / len(order)]
    return float(good[np.abs(good - USUAL_THRESHOLD).argmin()])
