"""Skimming: the last two layers run only for the tokens that a small probe finds likely to start or end an answer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from qa_utils.data.windows import Window, Windower
from qa_utils.files import cache_dir, digest
from qa_utils.model.attention import PickedTokens
from qa_utils.model.batches import Batch, batches
from qa_utils.model.encoder import Network, PackedLayers, SpanHead, Top
from qa_utils.model.general_texts import general_windows
from qa_utils.model.probe import Lesson, fit_probe, likely_tokens
from qa_utils.model.tensor_cache import cached_tensors

RECIPE = 1  # part of the cache's keys: raise it with any change to how a probe is fitted
LESSONS = 16  # of the general texts; the others check the probe
FEWEST_LAYERS = 6  # with fewer, the layers under the probe cannot tell yet where an answer lies
FAMILY = "roberta"  # DistilBERT lost F1 when skimmed, and the others have not been measured


class SkimmingTop(nn.Module):
    """Takes the place of a `Top` with a span head, and shares its weights."""

    def __init__(self, layers: PackedLayers, head: SpanHead, probe: Tensor) -> None:
        super().__init__()
        self.lower, self.head, self.probe = layers.without_last(2), head, probe
        self.second_last, self.last = layers.stack[-2:]
        self.key = self.second_last.get_submodule("attention.self.key")
        self.value = self.second_last.get_submodule("attention.self.value")

    def forward(self, batch: Batch, trunk_output: Tensor | None) -> Tensor:
        hidden = self.lower(batch, trunk_output)
        # A window at a time, since the rounding of a product depends on its size, and could change a pick.
        guesses = [own.float() @ self.probe for own in hidden.split(batch.lengths)]
        picks = [torch.ones(len(window), dtype=torch.bool) for window in batch.windows]  # the question always stays
        for window, guess, is_picked in zip(batch.windows, guesses, picks, strict=True):
            is_picked[window.context] = likely_tokens(guess[window.context])
        counts = [int(is_picked.sum()) for is_picked in picks]

        # In the first of the two layers the picked tokens still attend to their whole window, so it is exact for them.
        whole_windows = PickedTokens(counts, batch.lengths, self.key(hidden), self.value(hidden))
        states = self.second_last(hidden[torch.cat(picks)][None], None, pack=whole_windows)
        states = self.last(states, None, pack=PickedTokens(counts, counts))
        picked_logits = self.head(states[0].float(), batch).split(counts)

        for window, logits, is_picked, exact in zip(batch.windows, guesses, picks, picked_logits, strict=True):
            if window.context_length:  # the other tokens keep the probe's guess of how far they trail the best
                best = exact[window.context_start :][: int(is_picked[window.context].sum())].amax(0)
                logits += best - logits[window.context].amax(0)
            logits[is_picked] = exact
        return torch.cat(guesses)


@torch.inference_mode()
def to_skimming(network: Network, windower: Windower) -> Network | None:
    """A skimming form of a network in eval mode. None if it cannot be skimmed, or its probe fails the check."""
    top = network.top
    if not (isinstance(top, Top) and isinstance(top.layers, PackedLayers) and isinstance(top.head, SpanHead)):
        return None
    config, stack = top.layers.encoder.config, top.layers.stack
    if config.model_type != FAMILY or config.num_hidden_layers < FEWEST_LAYERS or len(stack) < 2:
        return None
    if network.device.type != "cpu":  # a GPU would wait for each window's picks
        return None

    def read(windows: Sequence[Window]) -> list[Lesson]:
        lessons, inputs = [], list[Tensor]()
        with stack[-2].register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0].float())):
            for batch in batches(windows, network.device):
                logits, hidden = network(batch).split(batch.lengths), inputs.pop().split(batch.lengths)
                for window, own_hidden, own_logits in zip(batch.windows, hidden, logits, strict=True):
                    lessons.append(Lesson(own_hidden[window.context], own_logits[window.context]))
        return lessons

    lessons, checks = general_windows(windower, 1 / 4)[:LESSONS], general_windows(windower, 1 / 2)[LESSONS:]
    # A model is known by what it makes of one window, since int8 weights cannot be read back.
    key = digest([RECIPE, windower.key, read(lessons[:1])[0].logits.tolist()])
    probe = cached_tensors(cache_dir("probes") / key, lambda: fit_probe(read(lessons), read(checks)))
    if not probe:
        return None
    return Network(network.trunk, SkimmingTop(top.layers, top.head, probe["weights"]), network.device)
