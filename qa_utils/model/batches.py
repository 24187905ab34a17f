"""Batches without padding: windows stand end to end in one row, and attention keeps each to itself."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qa_utils.data.windows import Window


def pack_tokens(device: torch.device) -> int:
    """Tokens in a forward pass: a CPU is fastest while activations stay in its cache, a GPU when it is full."""
    return 2048 if device.type == "cpu" else 16384


def upload(values: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, or the host would wait for a GPU's queued work."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


class Batch:
    def __init__(self, windows: Sequence[Window], device: torch.device) -> None:
        self.windows, self.device = windows, device
        self.lengths = [len(window) for window in windows]
        self.starts = np.cumsum([0, *self.lengths[:-1]])
        self._positions = np.concatenate([np.arange(length) for length in self.lengths])

    def tensor(self, values: Any) -> Tensor:
        return upload(torch.as_tensor(np.asarray(values), dtype=torch.long), self.device)

    @cached_property
    def input_ids(self) -> Tensor:
        return self.tensor(np.concatenate([window.input_ids for window in self.windows]))

    @cached_property
    def position_ids(self) -> Tensor:
        return self.tensor(self._positions)

    @cached_property
    def token_type_ids(self) -> Tensor:
        starts = np.repeat([window.context_start for window in self.windows], self.lengths)
        return self.tensor((self._positions >= starts) * self.windows[0].context_type)

    @cached_property
    def _slots(self) -> Tensor:
        """Where each token goes when the windows are padded into a rectangle."""
        rows = np.repeat(np.arange(len(self.lengths)), self.lengths)
        return self.tensor(rows * max(self.lengths) + self._positions)

    @cached_property
    def mask(self) -> Tensor:
        return self.pad(torch.ones_like(self.position_ids, dtype=torch.bool), False)

    def pad(self, tokens: Tensor, value: float = 0) -> Tensor:
        """(tokens, ...) to (windows, longest window, ...)."""
        shape = len(self.lengths), max(self.lengths)
        padded = tokens.new_full((shape[0] * shape[1], *tokens.shape[1:]), value)
        return padded.index_copy(0, self._slots, tokens).unflatten(0, shape)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._slots)


def batches(windows: Sequence[Window], device: torch.device) -> Iterator[Batch]:
    """Pack windows, longest first, so that whatever does pad them wastes little."""
    pack: list[Window] = []
    for window in sorted(windows, key=len, reverse=True):
        if pack and (len(pack) + 1) * len(pack[0]) > pack_tokens(device):
            yield Batch(pack, device)
            pack = []
        pack.append(window)
    if pack:
        yield Batch(pack, device)
