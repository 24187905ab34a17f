"""Attention over packed windows, and a dropout that is cheap on a CPU."""

import math
from collections.abc import Sequence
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
            hidden = _distances(keys.shape[1], keys.device) >= reach if reach else None
            keep, rescaling = _dropout_mask((*queries.shape[:2], keys.shape[1]), dropout) if dropout else (None, 1)
            output = _RecomputedAttention.apply(queries * scaling, keys, values, hidden, keep)
            output = output * rescaling if dropout else output
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor | None, keep: Tensor | None) -> Tensor:
    scores = queries @ keys.transpose(1, 2)
    weights = (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(-1)
    return (weights if keep is None else weights * keep) @ values


class _RecomputedAttention(torch.autograd.Function):
    """A window's attention weights are too large to store. Backward works out again those that get a gradient."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(context: Any, *inputs: Any) -> Tensor:
        context.save_for_backward(*inputs)
        return _attend(*inputs)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, hidden, keep = context.saved_tensors
        rows = gradient.any(2).any(0).nonzero().squeeze(1)
        states = [each.detach().requires_grad_() for each in (queries, keys, values)]
        with torch.enable_grad():
            output = _attend(
                states[0].index_select(1, rows),
                states[1],
                states[2],
                None if hidden is None else hidden[rows],
                None if keep is None else keep.index_select(1, rows),
            )
        return *torch.autograd.grad(output, states, gradient.index_select(1, rows)), None, None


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


def _dropout_mask(shape: Sequence[int], rate: float) -> tuple[Tensor, float]:
    """Which values to keep, and the factor for those. The rate is rounded to 256ths, so one draw decides eight.

    PyTorch draws a number for each value, which costs a CPU more than attention itself.
    """
    count, cut = math.prod(shape), min(round(rate * 256), 255)
    draws = torch.empty(count // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
    keep = draws.view(torch.uint8)[:count].view(*shape).ge_(cut)  # as bytes: backward holds on to it
    return keep, 256 / (256 - cut)


def byte_dropout(values: Tensor, rate: float) -> Tensor:
    if not rate:
        return values
    keep, rescaling = _dropout_mask(values.shape, rate)
    return (values * keep).mul_(rescaling)


class ByteDropout(torch.nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return byte_dropout(values, self.p) if self.training and values.is_cpu else super().forward(values)
