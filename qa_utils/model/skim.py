"""The last layer only for tokens that may start or end an answer. The span head can tell one layer early.

Those tokens still attend to their whole window, so their logits are what they would have been.
"""

import torch
from torch import Tensor, nn

from qa_utils.model.attention import PickedTokens
from qa_utils.model.batches import Batch
from qa_utils.model.encoder import LAYERS, PackedLayers, SpanHead, Top

PICKED = 32  # starts, and as many ends, in each window
# A model is skimmed only if, on a sample, nearly all of its best starts and ends ranked high a layer earlier.
CHECKED, WITHIN, LEAST_SHARE = 3, 16, 0.8


def _stack(layers: PackedLayers) -> nn.ModuleList:
    return layers.encoder.get_submodule(LAYERS[layers.encoder.config.model_type])


def _best(logits: Tensor, count: int) -> Tensor:
    """The positions of the best starts and ends: (count, 2)."""
    return logits.topk(min(count, len(logits)), dim=0).indices


def can_skim(top: Top, sample: Batch, trunk_output: Tensor | None) -> bool:
    """Whether, on a batch of one window, the top's head foresees its last layer."""
    if not (isinstance(top.layers, PackedLayers) and isinstance(top.head, SpanHead) and len(_stack(top.layers))):
        return False
    inputs, context = list[Tensor](), sample.windows[0].context
    with _stack(top.layers)[-1].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0])):
        final = _best(top(sample, trunk_output)[context], CHECKED)
    early = _best(top.head(inputs[0], sample)[context], WITHIN)
    return float((final[:, None] == early).any(1).float().mean()) >= LEAST_SHARE


class SkimmingTop(nn.Module):
    """Takes the place of a `Top` with a span head. The last layer is moved out of `layers`."""

    def __init__(self, layers: PackedLayers, head: nn.Module) -> None:
        super().__init__()
        self.layers, self.last, self.head = layers, _stack(layers).pop(-1), head
        if layers.encoder.config.model_type == "distilbert":
            names = "attention.k_lin", "attention.v_lin"
        else:
            names = "attention.self.key", "attention.self.value"
        self.key, self.value = map(self.last.get_submodule, names)

    def forward(self, batch: Batch, trunk_output: Tensor | None) -> Tensor:
        hidden = self.layers(batch, trunk_output)
        picks = []
        for window, early in zip(batch.windows, self.head(hidden, batch).split(batch.lengths), strict=True):
            is_picked = torch.zeros(len(window), dtype=torch.bool)
            is_picked[0] = True  # it stands for "no answer"
            is_picked[window.context][_best(early[window.context], PICKED)] = True
            picks.append(is_picked)
        picked, counts = torch.cat(picks), [int(is_picked.sum()) for is_picked in picks]
        pack = PickedTokens(counts, batch.lengths, self.key(hidden), self.value(hidden))
        picked_logits = self.head(self.last(hidden[picked][None], None, pack=pack)[0], batch)

        # The other tokens get their window's lowest logits, which a blend can still average.
        lowest = torch.stack([own.amin(0) for own in picked_logits.split(counts)])
        logits = lowest.repeat_interleave(batch.tensor(batch.lengths), dim=0)
        logits[picked] = picked_logits
        return logits
