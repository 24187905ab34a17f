"""After the held-out questions have judged and calibrated a model, it learns from them too."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from qa_utils.data.examples import Example
from qa_utils.data.splits import DataOptions, held_out_domains, load_splits
from qa_utils.run_dir import SCORES, read_record
from qa_utils.train.dataset import TrainingSet
from qa_utils.train.loop import Task


def with_held_out(data: DataOptions) -> Iterator[tuple[list[Example], list[Example]]]:
    """Each domain's splits, with the held-out questions at the end of its training questions."""
    domains = held_out_domains(data)
    for train, dev in load_splits(data):
        yield (train + dev if dev[0].domain in domains else train), dev


def held_out_task(task: Task, data: TrainingSet, first_stage: Path, seed: int) -> Task:
    """Narrow a task on all labels to the held-out ones, and as many others so that those are not forgotten."""
    held_out, others = np.flatnonzero(data.is_in_dev), np.flatnonzero(~data.is_in_dev)
    items = np.concatenate([held_out, np.random.default_rng(seed).permutation(others)[: len(held_out)]])
    # No unseen question is left to fit on, so the threshold and the calibration stay as they were.
    first_results = read_record(first_stage, SCORES)
    fitted = {name: first_results[name] for name in ("null_threshold", "calibration") if name in first_results}

    def losses(model: nn.Module, indices: Sequence[int]) -> Tensor:
        return task.losses(model, items[list(indices)].tolist())

    return replace(
        task, sizes=task.sizes[items], losses=losses, evaluate=lambda: {}, review=lambda results: results | fitted
    )
