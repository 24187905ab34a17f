"""The span losses. Each takes packed (tokens, 2) logits and gives a loss for each item, a list of windows.

The first two halve the sum of the start and end terms, as transformers does.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qa_utils.data.windows import Window
from qa_utils.model.batches import Batch

MARKED_WEIGHT = 0.25  # of the loss; the rest accepts any place where the answer's text stands
Items = Sequence[Sequence[Window]]
Loss = Callable[[Tensor, Batch, Items, bool], Tensor]


def window_targets(batch: Batch) -> Tensor:
    """Each window's first labelled span, or its first token where it has none."""
    return batch.tensor([window.answers[0][:2] if window.answers else (0, 0) for window in batch.windows])


def window_loss(logits: Tensor, batch: Batch, items: Items, can_abstain: bool) -> Tensor:
    """The usual loss: a softmax over each window alone."""
    targets = window_targets(batch)
    return -batch.pad(logits, -torch.inf).log_softmax(1).gather(1, targets[:, None]).mean((1, 2))


def question_loss(logits: Tensor, batch: Batch, items: Items, can_abstain: bool) -> Tensor:
    """One softmax over the context of all a question's windows, and credit for every occurrence of the answer.

    The place that the label marks earns more than the others. The answers of a list do not compete with each other.
    With `can_abstain`, "no answer" competes too, read as the decoder reads it.
    """
    starts = iter(batch.starts)
    targets = [_targets([(window, next(starts)) for window in windows]) for windows in items]
    rows = [target for own in targets for target in own]

    def gather(positions: list[np.ndarray], fill: float) -> Tensor:
        """(rows, most positions, 2) logits, so that a GPU runs a few kernels for the batch, not for each item."""
        table = np.full((len(positions), max(1, *map(len, positions)), 2), len(logits))
        for row, own in zip(table, positions, strict=True):
            row[: len(own)] = np.where(own < 0, len(logits), own)
        padded = torch.cat([logits, logits.new_full((1, 2), fill)])
        return padded.gather(0, batch.tensor(table).flatten(0, 1)).view(table.shape)

    candidates = gather([row.candidates for row in rows], -torch.inf)
    anywhere = gather([row.occurrences for row in rows], -torch.inf).sum(2)
    marked = gather([row.marked for row in rows], -torch.inf).sum(2)
    if can_abstain:
        nulls = gather([row.nulls for row in rows], torch.inf)
        null = nulls.take_along_dim(nulls.sum(2, keepdim=True).argmin(1, keepdim=True), 1)
        candidates = torch.cat([candidates, null], 1)
        is_answerable = batch.tensor([[len(row.marked)] for row in rows]).bool()
        no_answer = null.sum(2).masked_fill(is_answerable, -torch.inf)
        anywhere, marked = torch.cat([anywhere, no_answer], 1), torch.cat([marked, no_answer], 1)
    credit = (1 - MARKED_WEIGHT) * anywhere.logsumexp(1) + MARKED_WEIGHT * marked.logsumexp(1)
    losses = (candidates.logsumexp(1).sum(1) - credit) / 2
    return torch.stack([own.mean() for own in losses.split([len(own) for own in targets])])


class Target(NamedTuple):
    """One answer to learn. Each array holds (start, end) positions in the pack; a negative one is left out."""

    candidates: np.ndarray
    occurrences: np.ndarray
    marked: np.ndarray
    nulls: np.ndarray


def _targets(placed: list[tuple[Window, int]]) -> list[Target]:
    """From a question's windows and where each starts in the pack."""
    context = np.concatenate([at + np.arange(len(window))[window.context] for window, at in placed])
    nulls = np.array([(at, at) for _, at in placed])
    spans = []  # start, end, group, is_marked
    labels = [(label, at) for window, at in placed for label in window.answers]
    lone_ends = {label.group: at + label.last for label, at in labels if label.first is None and label.last is not None}
    for label, at in labels:
        if label.first is not None:
            end = lone_ends[label.group] if label.last is None else at + label.last
            spans.append((at + label.first, end, label.group, label.is_marked))
    table = np.array(spans, int).reshape(-1, 4)
    places, groups, is_marked = table[:, :2], table[:, 2], table[:, 3] == 1

    targets = []
    for group in np.unique(groups[is_marked]).tolist() or [0]:
        is_own = groups == group
        candidates = np.column_stack([context, context])
        for side in (0, 1):
            of_others = np.setdiff1d(places[~is_own, side], places[is_own, side])
            candidates[np.isin(context, of_others), side] = -1
        targets.append(Target(candidates, places[is_own], places[is_own & is_marked], nulls))
    return targets


def label_word_loss(likelihoods: Tensor, batch: Batch, items: Items, can_abstain: bool) -> Tensor:
    """The first report's loss: -log P(start's word) - log P(end's word), with position 0 for "not in this window"."""
    return -likelihoods.gather(0, batch.tensor(batch.starts)[:, None] + window_targets(batch)).sum(1)


LOSSES: dict[str, Loss] = {"question": question_loss, "window": window_loss}  # by the value of --loss
# As run.json stores them. A finished run is recognised by these names, so they must never change.
LOSS_NAMES: dict[Loss, str] = {
    question_loss: "question_loss",
    window_loss: "window_loss",
    label_word_loss: "label_word_loss",
}
