"""The two span losses. Each takes packed (tokens, 2) logits and gives a loss for each item, a list of windows.

Both halve the sum of the start and end terms, as transformers does.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qa_utils.packing import Batch
from qa_utils.windows import Window

Items = Sequence[Sequence[Window]]


def window_targets(batch: Batch) -> Tensor:
    """Each window's first labelled span, or its first token where it has none."""
    return batch.tensor([window.answers[0] if window.answers else (0, 0) for window in batch.windows])


def window_loss(logits: Tensor, batch: Batch, items: Items, can_abstain: bool) -> Tensor:
    """The usual loss: a softmax over each window alone."""
    targets = window_targets(batch)
    return -batch.pad(logits, -torch.inf).log_softmax(1).gather(1, targets[:, None]).mean((1, 2))


def question_loss(logits: Tensor, batch: Batch, items: Items, can_abstain: bool) -> Tensor:
    """One softmax over the context of all a question's windows, and credit for every occurrence of the answer.

    With `can_abstain`, "no answer" competes too, read as the decoder reads it.
    """
    starts = iter(batch.starts)
    losses = []
    for windows in items:
        placed = [(window, next(starts)) for window in windows]
        context = np.concatenate([at + np.arange(len(window))[window.context] for window, at in placed])
        spans = np.concatenate([at + np.array(window.answers, int).reshape(-1, 2) for window, at in placed])
        candidates = logits[batch.tensor(context)]
        correct = logits.gather(0, batch.tensor(spans)).sum(1)
        if can_abstain:
            firsts = logits[batch.tensor([at for _, at in placed])]
            null = firsts[firsts.sum(1).argmin(keepdim=True)]
            candidates = torch.cat([candidates, null])
            correct = correct if len(spans) else null.sum(1)
        losses.append((candidates.logsumexp(0).sum() - correct.logsumexp(0)) / 2)
    return torch.stack(losses)
