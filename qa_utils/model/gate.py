"""A gate gives each question a probability for each expert, from the question's first window."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils import cached_file

from qa_utils.data.windows import Question, Window, Windower
from qa_utils.errors import UserError
from qa_utils.model.batches import Batch, batches
from qa_utils.model.checkpoints import Checkpoint, Settings
from qa_utils.model.encoder import Network
from qa_utils.model.novelty import NoveltyDetector
from qa_utils.run_dir import GATE_HEAD_FILE

DETECTOR_PREFIX = "extent"  # of a novelty detector's tensors in the head's file; stored gates depend on it
MLP_WIDTH = 64
MOST_DOCUMENTS = 8  # that the gate reads for one question
SAMPLED_FOR_SCALE = 4096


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
        # By the domain's number. A domain without one takes any question.
        self.detectors: dict[int, NoveltyDetector] = {}

    def standardize_on(self, features: Tensor) -> None:
        features = features[:: len(features) // SAMPLED_FOR_SCALE + 1]
        self.mean.copy_(features.mean(0))
        self.scale.copy_((features - self.mean).std() + 1e-6)

    def forward(self, features: Tensor) -> Tensor:
        return self.steps(((features - self.mean) / self.scale).to(next(self.parameters()).dtype)).float()

    def save(self, folder: Path) -> None:
        tensors = self.state_dict()
        for domain, detector in self.detectors.items():
            tensors |= {f"{DETECTOR_PREFIX}.{domain}.{name}": value for name, value in detector.tensors.items()}
        save_file({name: value.contiguous() for name, value in tensors.items()}, folder / GATE_HEAD_FILE)

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "GateHead":
        try:
            weights = load_file(cached_file(checkpoint.name, GATE_HEAD_FILE))
            head = cls(checkpoint.stored.kind, len(weights["mean"]), len(checkpoint.stored.domains))
            for key in [key for key in weights if key.startswith(DETECTOR_PREFIX)]:
                _, domain, name = key.split(".")
                head.detectors.setdefault(int(domain), NoveltyDetector({})).tensors[name] = weights.pop(key)
            head.load_state_dict(weights)
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            raise UserError(f"the gate {checkpoint.name} is broken: cannot load {GATE_HEAD_FILE}: {error}") from error
        return head


@torch.no_grad()
def window_rows(network: Network, windows: Sequence[Window]) -> Tensor:
    """The outputs of a network that gives one row for each window, in the windows' order."""
    packs = list(batches(windows, network.device))
    places = {window: at for at, window in enumerate(window for batch in packs for window in batch.windows)}
    return torch.cat([network(batch) for batch in packs]).cpu()[[places[window] for window in windows]]


@dataclass(frozen=True)
class GatePrediction:
    probabilities: dict[str, float] = field(default_factory=dict)
    is_familiar: bool = True  # whether the question resembles those of the likeliest domain

    @property
    def likeliest(self) -> str:
        return max(self.probabilities, key=self.probabilities.__getitem__)


def gate_windows(question: Question) -> list[tuple[Window, int]]:
    """The first window of each of a question's longest documents, and that document's characters."""
    example = question.example
    if not example.breaks:
        return [(question.windows[0], len(example.context))]
    firsts: dict[tuple[int, int], Window] = {}
    documents = example.documents
    for window in question.windows:
        start = question.offsets.item(window.first_token, 0) if window.context_length else 0
        firsts.setdefault(documents[bisect_right(example.breaks, start)], window)
    # Ranked by their texts alone, so that their order cannot change the route.
    ranked = sorted(firsts, key=lambda span: (span[0] - span[1], example.context[span[0] : span[1]]))
    return [(firsts[start, end], end - start) for start, end in ranked[:MOST_DOCUMENTS]]


@dataclass
class Gate:
    network: Network  # gives pooled features for `head` or, without one, a whole classifier's logits
    head: GateHead | None
    windower: Windower
    settings: Settings

    def predict(self, questions: Sequence[Question]) -> list[GatePrediction]:
        """A question about several documents gets their mean probabilities, and is familiar if half of them are."""
        read = [gate_windows(question) for question in questions]
        counts = [len(own) for own in read]
        windows = [window for own in read for window, _ in own]
        rows = window_rows(self.network, windows)
        tokens = torch.tensor([window.context_length for window in windows])
        characters = torch.tensor([length for own in read for _, length in own])
        logits = self.head(rows) if self.head else rows
        probabilities = torch.stack([own.mean(0) for own in logits.softmax(1).split(counts)])
        likeliest = probabilities.argmax(1).repeat_interleave(torch.tensor(counts))
        familiar = torch.ones(len(rows), dtype=torch.bool)
        for domain, detector in self.head.detectors.items() if self.head else ():
            chosen = likeliest == domain
            familiar[chosen] = detector.is_familiar(rows[chosen], tokens[chosen], characters[chosen])
        return [
            GatePrediction(dict(zip(self.settings.domains, row, strict=True)), 2 * int(own.sum()) >= len(own))
            for row, own in zip(probabilities.tolist(), familiar.split(counts), strict=True)
        ]
