"""--torch_compile: packs of a few fixed sizes, variable-length FlashAttention, compilation and CUDA graphs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qa_utils.errors import UserError

# Sizes are rounded up to these, since a CUDA graph is recorded for each.
TOKEN_STEP = 512
WINDOW_STEP = 64


class FixedPack(NamedTuple):
    bounds: Tensor  # where each window starts, then a filler window up to the pack's size, then empty ones
    longest: int


def upload(values: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, or the host would wait for a GPU's queued work."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)


def require_flash(device: torch.device, dtype: torch.dtype) -> None:
    is_built = device.type == "cuda" and not torch.version.hip and torch.backends.cuda.is_flash_attention_available()
    if not is_built or dtype == torch.float32 or torch.cuda.get_device_capability(device) < (8, 0):
        raise UserError("--torch_compile needs bf16 or fp16 on an NVIDIA GPU, Ampere or later")


def _rounded(size: int, step: int) -> int:
    return -(-size // step) * step


def encode_fixed(encoder: Any, inputs: dict[str, Tensor], lengths: Sequence[int]) -> Tensor:
    """Run an encoder on (1, tokens, ...) inputs, filled up to a fixed size."""
    tokens, size = sum(lengths), _rounded(sum(lengths), TOKEN_STEP)
    bounds = np.full(_rounded(len(lengths) + 2, WINDOW_STEP), size, np.int32)
    bounds[: len(lengths) + 1] = np.cumsum([0, *lengths])
    device = inputs["position_ids"].device
    pack = FixedPack(upload(torch.from_numpy(bounds), device), _rounded(max(lengths), TOKEN_STEP))
    filled = {name: torch.cat([x, x.new_zeros(1, size - tokens, *x.shape[2:])], 1) for name, x in inputs.items()}
    for values in filled.values():
        torch._dynamo.maybe_mark_dynamic(values, 1)
    torch._dynamo.maybe_mark_dynamic(pack.bounds, 0)
    if torch.is_grad_enabled():  # a gradient that a graph made would be overwritten by the next pack's
        for parameter in encoder.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
    torch.compiler.cudagraph_mark_step_begin()
    return _compiled()(encoder, filled, pack)[0, :tokens].clone()  # the graph reuses its output's memory


def _encode(encoder: Any, inputs: dict[str, Tensor], pack: FixedPack) -> Tensor:
    return encoder(**inputs, pack=pack).last_hidden_state


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_encode, mode="reduce-overhead")


def attend_flash(
    pack: FixedPack, query: Tensor, key: Tensor, value: Tensor, scaling: float, dropout: float, reach: int | None
) -> Tensor:
    # The kernel under torch.nn.attention.varlen, which itself offers no dropout. Rotary embeddings leave fp32.
    tensors = query.to(value.dtype), key.to(value.dtype), value, pack.bounds, pack.bounds
    side = reach and reach - 1
    return torch.ops.aten._flash_attention_forward(
        *tensors,
        pack.longest,
        pack.longest,
        dropout,
        is_causal=False,
        return_debug_mask=False,
        scale=scaling,
        window_size_left=side,
        window_size_right=side,
    )[0]
