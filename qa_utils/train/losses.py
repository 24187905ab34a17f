"""The span losses. Each takes packed (tokens, 2) logits and gives a loss for each item, a list of windows.

The first two halve the sum of the start and end terms, as transformers does.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from qa_utils.data.windows import Window
from qa_utils.model.batches import Batch

Items = Sequence[Sequence[Window]]
Loss = Callable[[Tensor, Batch, Items, bool], Tensor]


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
    contexts, spans, firsts = [], [], []
    for windows in items:
        placed = [(window, next(starts)) for window in windows]
        contexts.append(np.concatenate([at + np.arange(len(window))[window.context] for window, at in placed]))
        spans.append(np.concatenate([at + np.array(window.answers, int).reshape(-1, 2) for window, at in placed]))
        firsts.append(np.array([at for _, at in placed]))

    def rows(positions: list[np.ndarray], fill: float) -> Tensor:
        """(items, most positions, 2) logits, so that a GPU runs a few kernels for the batch, not for each item."""
        table = np.full((len(positions), max(1, *map(len, positions)), 2), len(logits))
        for row, own in zip(table, positions, strict=True):
            row[: len(own)] = own if own.ndim == 2 else own[:, None]
        padded = torch.cat([logits, logits.new_full((1, 2), fill)])
        return padded.gather(0, batch.tensor(table).flatten(0, 1)).view(table.shape)

    candidates, correct = rows(contexts, -torch.inf), rows(spans, -torch.inf).sum(2)
    if can_abstain:
        nulls = rows(firsts, torch.inf)
        null = nulls.take_along_dim(nulls.sum(2, keepdim=True).argmin(1, keepdim=True), 1)
        candidates = torch.cat([candidates, null], 1)
        is_answerable = batch.tensor([[len(own)] for own in spans]).bool()
        correct = torch.cat([correct, null.sum(2).masked_fill(is_answerable, -torch.inf)], 1)
    return (candidates.logsumexp(1).sum(1) - correct.logsumexp(1)) / 2


def label_word_loss(likelihoods: Tensor, batch: Batch, items: Items, can_abstain: bool) -> Tensor:
    """The first report's loss: -log P(start's word) - log P(end's word), with position 0 for "not in this window"."""
    return -likelihoods.gather(0, batch.tensor(batch.starts)[:, None] + window_targets(batch)).sum(1)


# As run.json stores them. A finished run is recognised by these names, so they must never change.
LOSS_NAMES: dict[Loss, str] = {
    question_loss: "question_loss",
    window_loss: "window_loss",
    label_word_loss: "label_word_loss",
}
