"""A linear layer on oneDNN's int8 matrix product. Each token has its own scale, so no token affects another."""

import torch
from torch import Tensor, nn

WEIGHT_LIMIT = 127
USUAL_TOKENS = 1024  # oneDNN lays the weights out for this many; any number works
BLOCK_VALUES = 1 << 20  # inputs are rounded in blocks that stay in the CPU's cache
TINY = 1e-12


def measure_inputs(linear: nn.Linear, inputs: Tensor) -> dict[str, Tensor]:
    """How to fit a layer's inputs into a byte, from a (tokens, width) sample of them."""
    mean, spread = inputs.mean(0), inputs.std(0)
    # A channel that is quiet in the sample may be loud in other text.
    spread = spread.clamp(min=spread.median()).clamp(min=TINY)
    weight_size = linear.weight.square().mean(0).sqrt()
    weight_size = weight_size.clamp(min=weight_size.median() / 4).clamp(min=TINY)
    # A few channels are far larger than the rest. Inputs and weights each take half of that (SmoothQuant).
    smoothing = (spread / weight_size).sqrt()
    low, high = ((inputs - mean) / smoothing).aminmax(dim=1)
    zero_point = (255 * -low / (high - low + TINY)).median().clamp(32, 224).round()
    return {"mean": mean, "smoothing": smoothing, "zero_point": zero_point}


class Int8Linear(nn.Module):
    """Takes and returns fp32. It keeps no state between calls, so threads can share it."""

    def __init__(self, linear: nn.Linear, mean: Tensor, smoothing: Tensor, zero_point: Tensor) -> None:
        super().__init__()
        self.input_scale, self.input_shift, self.zero_point = 1 / smoothing, -mean / smoothing, int(zero_point)
        # The mean input's share of the output is added exactly. A BLAS product would round by thread count.
        self.bias = linear.bias + (linear.weight * mean).sum(1)
        weight = linear.weight * smoothing
        # Without VNNI, neighbouring products are summed in 16 bits, so two neighbours together must keep the limit.
        largest = torch.maximum(weight.abs().amax(1), (weight[:, 1:] + weight[:, :-1]).abs_().amax(1))
        self.weight_scales = largest.clamp(min=TINY) / WEIGHT_LIMIT
        self.weight_zeros = torch.zeros(linear.out_features, dtype=torch.long)
        rounded = weight.div_(self.weight_scales[:, None]).round_().to(torch.int8)
        self.packed_weight = torch.ops.onednn.qlinear_prepack(rounded, [USUAL_TOKENS, linear.in_features])

    def _round(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """(tokens, width) bytes, and the (tokens, 1) scales that restore them."""
        values = torch.addcmul(self.input_shift, inputs, self.input_scale)
        above = values.amax(1, keepdim=True) / (255 - self.zero_point)
        below = values.amin(1, keepdim=True) / -self.zero_point
        scales = torch.maximum(above, below).clamp_(min=TINY)
        values.mul_(1 / scales).add_(self.zero_point + 0.5)  # the cast truncates
        return values.to(torch.int16).to(torch.uint8), scales  # three times as fast as a direct cast

    def forward(self, inputs: Tensor) -> Tensor:
        blocks = inputs.flatten(0, -2).split(BLOCK_VALUES // inputs.shape[-1])
        rounded, token_scales = map(torch.cat, zip(*map(self._round, blocks), strict=True))
        products = torch.ops.onednn.qlinear_pointwise(
            qx=rounded,
            x_scale=1.0,
            x_zero_point=self.zero_point,
            qw=self.packed_weight,
            w_scale=self.weight_scales,
            w_zero_point=self.weight_zeros,
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )
        return torch.addcmul(self.bias, products, token_scales, out=products).unflatten(0, inputs.shape[:-1])
