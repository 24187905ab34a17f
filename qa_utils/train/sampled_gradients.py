"""A cheaper backward pass for a CPU.

A span loss sends most of its gradient to a few tokens. So each linear layer multiplies the rows of those in full,
and only a weighted sample of the others.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

ADDED_VARIANCE = 0.002  # in each layer, as a share of the gradient's squared norm
LEAST_WEIGHTS = 2**16  # in a smaller layer, drawing the sample costs more than it saves


def sample_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Some rows' numbers, and those rows divided by their chance of being drawn."""
    norms = torch.linalg.vector_norm(gradient, dim=1).double()
    # A row under the cut has the chance norm / cut, which adds a variance of cut * norm - norm ** 2.
    cuts = norms.sort().values
    squares = cuts.square().cumsum(0)
    variances = cuts * cuts.cumsum(0) - squares
    cut = cuts.where(variances <= ADDED_VARIANCE * squares[-1], 0).max()
    chances = (norms / cut.clamp(min=torch.finfo(torch.float32).tiny)).clamp(max=1)
    # Take a row whenever the running sum of chances passes a half. That leaves dropout's random numbers alone.
    taken = (chances.cumsum(0) + 0.5).floor()
    rows = taken.diff(prepend=taken.new_zeros(1)).nonzero().squeeze(1)
    return rows, gradient.index_select(0, rows).div_(chances[rows, None].to(gradient.dtype))


class _SampledLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.has_bias = bias is not None
        return functional.linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        tokens, gradient = inputs.flatten(0, -2), gradient.flatten(0, -2)
        rows, sample = sample_rows(gradient)
        of_inputs = None
        if context.needs_input_grad[0]:
            of_inputs = torch.zeros_like(tokens).index_copy_(0, rows, sample @ weight).view(inputs.shape)
        of_weight = sample.T @ tokens.index_select(0, rows)
        return of_inputs, of_weight, gradient.sum(0) if context.has_bias else None


class SampledGradients(TorchFunctionMode):
    """A forward pass in this context is exact, and its backward pass is sampled. For fp32 only."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.linear and not kwargs and args[1].requires_grad and args[1].numel() >= LEAST_WEIGHTS:
            return _SampledLinear.apply(*args)
        return func(*args, **(kwargs or {}))
