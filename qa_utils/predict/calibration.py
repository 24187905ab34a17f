"""From what the decoder saw to the probability that its answer is exact, and when it abstains."""

from collections.abc import Sequence

import numpy as np

from qa_utils.metrics import answer_words, balanced_f1, score_answer

# One weight for each entry of `evidence`. These leave a span's softmax probability, and an abstention's sigmoid.
UNCALIBRATED = (0.0, 1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
# On whole documents an untuned model is sure of many wrong answers, and of more wrong abstentions.
UNCALIBRATED_CELL = (-3.0, 0.4, 0.12, -0.13, -0.6, 0.14, 0.0)
# The fit is regularised towards default weights, because a dev set may have only twenty questions.
DEFAULT_WEIGHTS = np.array([0.25, 0.4, 0.04, -0.3, 0.0, 0.3, -0.5])
L2_STRENGTH = np.array([2.0, 100.0, 1000.0, 25.0, 1.0, 25.0, 50.0])
# A sheet's answers are unlike the short ones that gave the weights above, so its own labels count for more.
CELL_WEIGHTS = np.array([0.0, 0.45, 0.15, -0.3, 0.0, 0.3, 0.0])
CELL_L2_STRENGTH = np.array([1.0, 16.0, 100.0, 25.0, 1.0, 25.0, 50.0])
USUAL_THRESHOLD = 1.0  # above zero, as the best span holds only part of the probability that there is an answer


def abstains(margin: float, threshold: float) -> bool:
    """Whether "no answer" leads the best span by enough."""
    return margin > threshold


def evidence(
    probability: float, logit: float, margin_over_threshold: float = 0, is_abstaining: bool = False, words: int = 0
) -> np.ndarray:
    """The features of the calibration. The margin is that of "no answer", and 0 for a model that cannot abstain."""
    if is_abstaining:
        return np.array([0, 0, 0, 0, 1, margin_over_threshold, 0])
    probability = min(max(probability, 1e-6), 1 - 1e-6)
    odds = probability / (1 - probability)
    return np.array([1, np.log(odds), logit, max(margin_over_threshold, -8), 0, 0, np.log1p(words)])


def scored_words(answer: str, is_cell: bool) -> int:
    """A long answer is less often exact. A cell may be a list, which has no one length."""
    return 0 if is_cell else len(answer_words(answer))


def sigmoid(values: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -values))


def fit_calibration(rows: np.ndarray, exact: np.ndarray, is_sheet: bool = False) -> list[float]:
    """A logistic regression from rows of evidence to whether each answer was exact."""
    defaults, strength = (CELL_WEIGHTS, CELL_L2_STRENGTH) if is_sheet else (DEFAULT_WEIGHTS, L2_STRENGTH)
    answered = rows[rows[:, 0] == 1]
    # Centre the logit features, whose scale has no natural zero, so that the default weights suit any model.
    usual = np.zeros(len(defaults))
    usual[2:4] = answered[:, 2:4].sum(0) / max(len(answered), 1)
    rows = rows - rows[:, :1] * usual
    weights = defaults.copy()
    # Use a fixed bound on the curvature: Newton's method overshoots when every answer is right.
    step = np.linalg.inv(rows.T @ rows / 4 + np.diag(strength))
    for _ in range(300):
        weights -= step @ (rows.T @ (sigmoid(rows @ weights) - exact) + strength * (weights - defaults))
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
