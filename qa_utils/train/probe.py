"""Teach a probe to foresee a trained model's start and end logits, so that the model can be skimmed."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qa_utils.model.batches import batches
from qa_utils.model.encoder import Network
from qa_utils.model.skim import TEMPERATURE, Probe, likely_tokens, skimming_top
from qa_utils.train.dataset import TrainingSet

FEWEST_WINDOWS, MOST_WINDOWS = 48, 128
CHECKED_SHARE = 0.25  # of the windows, which the probe does not learn
LEAST_KEPT = 0.93  # of the model's start and end probability, on the tokens that the probe picks
EPOCHS, LEARNING_RATE, WEIGHT_DECAY = 4, 1e-3, 0.1


class Lesson(NamedTuple):
    """The context tokens of one window."""

    hidden: Tensor
    logits: Tensor


def fit_probe(network: Network, data: TrainingSet, width: int) -> Probe | None:
    """None where skimming does not apply, the questions are too few, or the probe fails its check."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        probe = Probe(width)
    top = skimming_top(network, probe)
    if top is None or data.has_cells:
        return None
    items = np.random.default_rng(0).permutation(len(data.sizes))[:MOST_WINDOWS]
    windows = [max(data[item], key=lambda window: bool(window.answers)) for item in items.tolist()]
    windows = [window for window in windows if window.context_length]
    if len(windows) < FEWEST_WINDOWS:
        return None

    lessons, inputs = {}, list[Tensor]()
    with torch.no_grad(), top.second_last.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0])):
        for batch in batches(windows, network.device):
            logits, hidden = network(batch).cpu().split(batch.lengths), inputs.pop().float().cpu().split(batch.lengths)
            for window, own_hidden, own_logits in zip(batch.windows, hidden, logits, strict=True):
                lessons[window] = Lesson(own_hidden[window.context], own_logits[window.context])
                window.trunk_outputs.clear()
    checked = round(CHECKED_SHARE * len(windows))
    _learn(probe, [lessons[window] for window in windows[checked:]])
    return probe if kept_probability(probe, [lessons[window] for window in windows[:checked]]) >= LEAST_KEPT else None


def _learn(probe: Probe, lessons: list[Lesson]) -> None:
    tokens = torch.cat([lesson.hidden for lesson in lessons])
    probe.mean.copy_(tokens.mean(0))
    probe.spread.copy_(tokens.std(0) + 1e-6)
    optimizer = torch.optim.AdamW(probe.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS * len(lessons))
    for epoch in range(EPOCHS):
        for index in np.random.default_rng(epoch).permutation(len(lessons)):
            hidden, logits = lessons[index]
            torch.nn.functional.cross_entropy(probe(hidden).T, (logits / TEMPERATURE).softmax(0).T).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


@torch.no_grad()
def kept_probability(probe: Probe, lessons: list[Lesson]) -> float:
    kept = [logits.softmax(0)[likely_tokens(probe(hidden))].sum(0) for hidden, logits in lessons]
    return float(torch.stack(kept).mean())
