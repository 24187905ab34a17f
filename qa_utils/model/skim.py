"""Skimming: the last two layers run only for the tokens that a small probe finds likely to start or end an answer."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils import cached_file

from qa_utils.errors import UserError
from qa_utils.model.attention import PickedTokens
from qa_utils.model.batches import Batch
from qa_utils.model.checkpoints import Checkpoint
from qa_utils.model.encoder import Network, PackedLayers, SpanHead, Top
from qa_utils.run_dir import PROBE_FILE

PICKED = 20  # starts, and as many ends, in each window
PROBE_WIDTH = 128
TEMPERATURE = 2.0  # the probe learns the model's logits divided by this, so that it also ranks the runners-up
FEWEST_LAYERS = 6  # with fewer, the layers under the probe cannot tell yet where an answer lies
# The families that can be skimmed, and where a layer keeps the modules that make its keys and values.
KEYS_AND_VALUES = {
    "distilbert": ("attention.k_lin", "attention.v_lin"),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), ("attention.self.key", "attention.self.value")),
}


class Probe(nn.Module):
    """From the tokens' states two layers under the top, a guess at their start and end logits."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean, self.spread = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))
        self.steps = nn.Sequential(nn.Linear(width, PROBE_WIDTH), nn.GELU(), nn.Linear(PROBE_WIDTH, 2))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.steps((hidden.float() - self.mean) / self.spread)

    def save(self, folder: Path) -> None:
        save_file(self.state_dict(), folder / PROBE_FILE)

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "Probe":
        probe = cls(checkpoint.model.config.hidden_size)
        try:
            probe.load_state_dict(load_file(cached_file(checkpoint.name, PROBE_FILE)))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise UserError(f"{checkpoint.name} is broken: cannot load {PROBE_FILE}: {error}") from error
        return probe


def likely_tokens(guesses: Tensor) -> Tensor:
    """A mask of the best starts and ends among one window's context tokens."""
    is_likely = torch.zeros(len(guesses), dtype=torch.bool)
    is_likely[guesses.topk(min(PICKED, len(guesses)), dim=0).indices] = True
    return is_likely


class SkimmingTop(nn.Module):
    """Takes the place of a `Top` with a span head, and shares its weights."""

    def __init__(self, layers: PackedLayers, head: SpanHead, probe: Probe) -> None:
        super().__init__()
        self.lower, self.head, self.probe = layers.without_last(2), head, probe
        self.second_last, self.last = layers.stack[-2:]
        self.key, self.value = map(self.second_last.get_submodule, KEYS_AND_VALUES[layers.encoder.config.model_type])

    def forward(self, batch: Batch, trunk_output: Tensor | None) -> Tensor:
        hidden = self.lower(batch, trunk_output)
        # A window at a time, since the rounding of a product depends on its size, and could change a pick.
        guesses = [self.probe(own) for own in hidden.split(batch.lengths)]
        picks = [torch.ones(len(window), dtype=torch.bool) for window in batch.windows]  # the question always stays
        for window, guess, is_picked in zip(batch.windows, guesses, picks, strict=True):
            is_picked[window.context] = likely_tokens(guess[window.context])
        counts = [int(is_picked.sum()) for is_picked in picks]

        # In the first of the two layers the picked tokens still attend to their whole window, so it is exact for them.
        whole_windows = PickedTokens(counts, batch.lengths, self.key(hidden), self.value(hidden))
        states = self.second_last(hidden[torch.cat(picks)][None], None, pack=whole_windows)
        states = self.last(states, None, pack=PickedTokens(counts, counts))
        picked_logits = self.head(states[0].float(), batch).split(counts)

        outputs = []
        for window, guess, is_picked, exact in zip(batch.windows, guesses, picks, picked_logits, strict=True):
            logits = TEMPERATURE * guess
            if window.context_length:  # the other tokens keep the probe's guess of how far they trail the best
                best = exact[window.context_start :][: int(is_picked[window.context].sum())].amax(0)
                logits += best - logits[window.context].amax(0)
            logits[is_picked] = exact
            outputs.append(logits)
        return torch.cat(outputs)


def skimming_top(network: Network, probe: Probe) -> SkimmingTop | None:
    """None for a network that cannot be skimmed, such as one whose last layers lie in its trunk."""
    top = network.top
    if not (isinstance(top, Top) and isinstance(top.layers, PackedLayers) and isinstance(top.head, SpanHead)):
        return None
    config = top.layers.encoder.config
    if config.model_type not in KEYS_AND_VALUES or config.num_hidden_layers < FEWEST_LAYERS:
        return None
    return SkimmingTop(top.layers, top.head, probe) if len(top.layers.stack) >= 2 else None


def to_skimming(network: Network, probe: Probe | None) -> Network | None:
    """Only for a CPU: a GPU would wait for each window's picks."""
    top = skimming_top(network, probe) if probe and network.device.type == "cpu" else None
    return Network(network.trunk, top, network.device) if top else None
