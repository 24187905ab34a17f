"""A gate gives each question a probability for each expert, from the question's first window."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils import cached_file

from qa_utils.checkpoints import Checkpoint, Settings
from qa_utils.cli import UserError
from qa_utils.network import Network
from qa_utils.novelty import Extent, is_inside
from qa_utils.packing import Batch, batches
from qa_utils.windows import Question, Window, Windower

HEAD_FILE = "gate_head.safetensors"
MLP_WIDTH = 64


class Pooling(nn.Module):
    """Hidden states to a row for each window: its first token, and the means over its question and its context."""

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        states, tokens = hidden.float(), torch.arange(len(hidden), device=hidden.device)
        starts = batch.tensor([(at, at + w.context_start) for at, w in zip(batch.starts, batch.windows, strict=True)])
        means = nn.functional.embedding_bag(tokens, states, starts.flatten(), mode="mean").unflatten(0, starts.shape)
        return nn.functional.normalize(torch.cat([states[starts[:, :1]], means], 1), dim=2).flatten(1)


class GateHead(nn.Module):
    """Pooled features to a logit for each expert: linear for the kind "head", with a hidden layer for "mlp"."""

    def __init__(self, kind: str, features: int, experts: int) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(torch.zeros(features)), nn.Buffer(torch.ones(()))
        hidden = [nn.Linear(features, MLP_WIDTH), nn.GELU()] if kind == "mlp" else []
        output = nn.Linear(MLP_WIDTH if hidden else features, experts)
        for parameter in output.parameters():
            nn.init.zeros_(parameter)  # start from equal weights
        self.steps = nn.Sequential(*hidden, output)
        self.extents: dict[int, Extent] = {}  # by the domain's number; a domain without one takes any question

    def standardize_on(self, features: Tensor) -> None:
        self.mean.copy_(features.mean(0))
        self.scale.copy_((features - self.mean).std() + 1e-6)

    def forward(self, features: Tensor) -> Tensor:
        return self.steps(((features - self.mean) / self.scale).to(next(self.parameters()).dtype)).float()

    def save(self, folder: Path) -> None:
        extents = {f"extent.{at}.{key}": value for at, each in self.extents.items() for key, value in each.items()}
        save_file({key: value.contiguous() for key, value in (self.state_dict() | extents).items()}, folder / HEAD_FILE)

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "GateHead":
        try:
            weights = load_file(cached_file(checkpoint.name, HEAD_FILE))
            head = cls(checkpoint.stored.kind, len(weights["mean"]), len(checkpoint.stored.domains))
            for key in [key for key in weights if key.startswith("extent.")]:
                _, domain, name = key.split(".")
                head.extents.setdefault(int(domain), {})[name] = weights.pop(key)
            head.load_state_dict(weights)
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            raise UserError(f"the gate {checkpoint.name} is broken: cannot load {HEAD_FILE}: {error}") from error
        return head


@torch.no_grad()
def window_rows(network: Network, windows: Sequence[Window]) -> Tensor:
    """The outputs of a network that gives one row for each window, in the windows' order."""
    packs = list(batches(windows, network.device))
    places = {window: at for at, window in enumerate(window for batch in packs for window in batch.windows)}
    return torch.cat([network(batch) for batch in packs]).cpu()[[places[window] for window in windows]]


@dataclass(frozen=True)
class Verdict:
    probabilities: dict[str, float] = field(default_factory=dict)
    is_familiar: bool = True  # whether the question resembles those of the likeliest domain

    @property
    def likeliest(self) -> str:
        return max(self.probabilities, key=self.probabilities.__getitem__)


@dataclass
class Gate:
    network: Network  # gives pooled features for `head` or, without one, a whole classifier's logits
    head: GateHead | None
    windower: Windower
    settings: Settings

    def verdicts(self, questions: Sequence[Question]) -> list[Verdict]:
        rows = window_rows(self.network, [question.windows[0] for question in questions])
        lengths = torch.tensor([question.example.document_length for question in questions])
        logits = self.head(rows) if self.head else rows
        familiar = torch.ones(len(rows), dtype=torch.bool)
        for domain, extent in self.head.extents.items() if self.head else ():
            chosen = logits.argmax(1) == domain
            familiar[chosen] = is_inside(extent, rows[chosen], lengths[chosen])
        return [
            Verdict(dict(zip(self.settings.domains, row, strict=True)), is_familiar)
            for row, is_familiar in zip(logits.softmax(1).tolist(), familiar.tolist(), strict=True)
        ]
