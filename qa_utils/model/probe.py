"""A linear probe that guesses a model's start and end logits from its states two layers under the top."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

PICKED = 20  # starts, and as many ends, in each window
TEMPERATURE = 2.0  # the probe learns the model's logits divided by this, so that it also ranks the runners-up
STEPS, LEARNING_RATE = 40, 2e-3
LEAST_KEPT = 0.85  # of the model's start and end probability, on the tokens that the probe picks


class Lesson(NamedTuple):
    """What a model made of one window's context tokens."""

    hidden: Tensor
    logits: Tensor


def likely_tokens(guesses: Tensor) -> Tensor:
    """A mask of the best starts and ends among one window's context tokens."""
    is_likely = torch.zeros(len(guesses), dtype=torch.bool)
    is_likely[guesses.topk(min(PICKED, len(guesses)), dim=0).indices] = True
    return is_likely


def fit_probe(lessons: Sequence[Lesson], checks: Sequence[Lesson]) -> dict[str, Tensor]:
    """The probe's (width, 2) `weights`, or nothing if its picks miss too much on the checks."""
    tokens, lengths = torch.cat([lesson.hidden for lesson in lessons]), [len(lesson.hidden) for lesson in lessons]
    spread = tokens.std(0)[:, None] + 1e-6
    tokens = (tokens - tokens.mean(0)) / spread.T
    targets = torch.cat([(lesson.logits / TEMPERATURE).softmax(0) for lesson in lessons])
    weights = torch.zeros(tokens.shape[1], 2)
    optimizer = torch.optim.Adam([weights], LEARNING_RATE)
    for _ in range(STEPS):
        guessed = torch.cat([own.softmax(0) for own in (tokens @ weights).split(lengths)])
        weights.grad = tokens.T @ (guessed - targets)  # of the cross-entropy
        optimizer.step()
    weights = TEMPERATURE * weights / spread
    return {"weights": weights} if kept_probability(weights, checks) >= LEAST_KEPT else {}


def kept_probability(weights: Tensor, lessons: Sequence[Lesson]) -> float:
    kept = [logits.softmax(0)[likely_tokens(hidden @ weights)].sum(0) for hidden, logits in lessons]
    return float(torch.stack(kept).mean())
