"""Attention over packed windows, and a dropout that is cheap on a CPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qa_utils.model.batches import Batch


class PickedTokens(NamedTuple):
    """A pack of some tokens of each window. They attend to the keys and values given here, else to each other."""

    counts: list[int]
    lengths: list[int]  # of each window's keys
    keys: Tensor | None = None
    values: Tensor | None = None


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    pack: Batch | PickedTokens,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """For transformers' AttentionInterface: (1, heads, tokens, width) in, (1, tokens, heads, width) out."""
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    if isinstance(pack, PickedTokens):
        if pack.keys is not None and pack.values is not None:
            key, value = (states.unflatten(1, query.shape[1:]) for states in (pack.keys, pack.values))
        return attend_one_by_one(pack, query, key, value, scaling, dropout, sliding_window)[None], None
    attend = attend_one_by_one if query.device.type == "cpu" else attend_padded
    return attend(pack, query, key, value, scaling, dropout, sliding_window)[None], None


def attend_one_by_one(
    pack: Batch | PickedTokens,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scaling: float,
    dropout: float,
    reach: int | None,
) -> Tensor:
    """On a CPU one window's scores stay in cache. Plain products beat the fused kernel in bf16, and with dropout."""
    is_fused = query.dtype == torch.float32 and not dropout and not reach
    outputs = []
    counts = pack.counts if isinstance(pack, PickedTokens) else pack.lengths
    for states in zip(query.split(counts), key.split(pack.lengths), value.split(pack.lengths), strict=True):
        queries, keys, values = (tokens.transpose(0, 1) for tokens in states)
        if is_fused:
            output = functional.scaled_dot_product_attention(queries[None], keys[None], values[None], scale=scaling)[0]
        else:
            scores = (queries * scaling) @ keys.transpose(1, 2)
            if reach:
                scores = scores.masked_fill(_distances(scores.shape[-1], scores.device) >= reach, -torch.inf)
            output = byte_dropout(scores.softmax(-1), dropout) @ values
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def attend_padded(
    pack: Batch, query: Tensor, key: Tensor, value: Tensor, scaling: float, dropout: float, reach: int | None
) -> Tensor:
    """A GPU wants one kernel for all windows, so attention alone sees padding."""
    query, key, value = (pack.pad(tokens).transpose(1, 2) for tokens in (query, key, value))
    visible = pack.mask[:, None, None, :]
    if reach:
        distances = _distances(query.shape[2], query.device)
        visible = (visible & (distances < reach)) | (distances == 0)  # padding must see something too
    output = functional.scaled_dot_product_attention(query, key, value, visible, dropout, scale=scaling)
    return pack.unpad(output.transpose(1, 2))


def _distances(length: int, device: torch.device) -> Tensor:
    positions = torch.arange(length, device=device)
    return (positions[:, None] - positions).abs()


def byte_dropout(values: Tensor, rate: float) -> Tensor:
    """Dropout at a rate rounded to 256ths, so that one 64-bit draw decides eight values.

    PyTorch draws a number for each value, which costs a CPU more than attention itself.
    """
    if not rate:
        return values
    draws = torch.empty(values.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
    cut = min(round(rate * 256), 255)
    keep = draws.view(torch.uint8)[: values.numel()].view(values.shape).ge_(cut)  # as bytes: backward holds on to it
    return (values * keep).mul_(256 / (256 - cut))


class ByteDropout(torch.nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return byte_dropout(values, self.p) if self.training and values.is_cpu else super().forward(values)
