"""Whether a question resembles a domain's training questions. A softmax cannot tell: it must pick some domain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

POOLED_PARTS = 3
KEPT_SHARE = 0.95  # of a domain's own questions, on contexts that it has not seen
MOST_QUESTIONS = 256  # of a domain, which bounds its detector's size and cost
FEWEST_CONTEXTS = 8  # a detector from fewer can turn away most of its own domain
FOLDS = 12
RIDGE = 0.3  # times the mean squared distance from the domain's mean
LENGTH_WEIGHT = 1.8  # of the squared deviation in a document's length, beside six distances of unit spread
LEAST_LENGTH_SPREAD = 0.25  # in log characters: training texts that were cut to one size must not shut out all others
TINY = 1e-6
Tensors = dict[str, Tensor]


def _parts(features: Tensor) -> Tensor:
    """(questions, features) to (parts, questions, width). Joined, the widest-ranging part would drown the others."""
    return features.unflatten(1, (POOLED_PARTS, -1)).transpose(0, 1)


def _shape(features: Tensor, centre: Tensor) -> Tensors:
    """The mean of a domain's features, and the directions in which they vary, each weighed by how much."""
    parts = _parts(features).double()
    mean = parts.mean(1, keepdim=True)
    offsets = parts - mean
    spreads, mixes = torch.linalg.eigh(offsets @ offsets.mT)
    directions = mixes.mT @ offsets / (spreads + RIDGE * spreads.mean(1, keepdim=True) + TINY).sqrt()[..., None]
    return {"centre": _parts(centre[None]).clone(), "mean": mean.float(), "directions": directions.float()}


def _distances(shape: Tensors, features: Tensor) -> Tensor:
    """For each part, the log of a Mahalanobis distance, and of its share of the distance from all domains' centre."""
    parts = _parts(features)
    offsets = parts - shape["mean"]
    unexplained = (offsets.square().sum(2) - (offsets @ shape["directions"].mT).square().sum(2)).clamp(min=TINY)
    return torch.cat([unexplained, unexplained / ((parts - shape["centre"]).square().sum(2) + TINY)]).log().T


def _length_distances(usual: Tensor, lengths: Tensor) -> Tensor:
    """A first window cannot show how long its document is, which sets many domains apart."""
    mean, spread = usual
    return LENGTH_WEIGHT * ((lengths.log1p() - mean) / spread).square()


def _usual_length(lengths: Tensor) -> Tensor:
    return torch.stack([lengths.log1p().mean(), lengths.log1p().std().clamp(min=LEAST_LENGTH_SPREAD)])


@dataclass
class NoveltyDetector:
    """One domain's distances, their weights and their limit."""

    tensors: Tensors

    @classmethod
    def fit(cls, features: Tensor, lengths: Tensor, contexts: Sequence[str], others: Sequence[Tensor]) -> Self | None:
        """From the domain's questions and the other domains' mean features. None from too few contexts."""
        numbers = {context: number for number, context in enumerate(sorted(set(contexts)))}
        count = len(numbers)
        if count < FEWEST_CONTEXTS:
            return None
        folds = torch.tensor([numbers[context] % FOLDS for context in contexts])

        def shape(rows: Tensor) -> Tensors:
            return _shape(rows, torch.stack([rows.mean(0), *others]).mean(0))

        # Questions about one context lie close together, so a new question's distance shows only on held-out contexts.
        held_out = [folds == fold for fold in folds.unique()]
        by_features = torch.cat([_distances(shape(features[~rows]), features[rows]) for rows in held_out])
        by_length = torch.cat([_length_distances(_usual_length(lengths[~rows]), lengths[rows]) for rows in held_out])
        weights = 1 / by_features.std(0).clamp(min=0.05)
        by_length.clamp_(max=LENGTH_WEIGHT * 2**2)  # or one odd length would raise the limit past every other domain
        # A new context is the farthest of all one time in count + 1, so few contexts need a higher quantile.
        limit = (by_features @ weights + by_length).quantile(min(1.0, KEPT_SHARE * (count + 1) / count))
        return cls(shape(features) | {"weights": weights, "length": _usual_length(lengths), "limit": limit})

    def is_familiar(self, features: Tensor, lengths: Tensor) -> Tensor:
        distances = _distances(self.tensors, features) @ self.tensors["weights"]
        if "length" in self.tensors:  # a gate of format 1 has none
            distances += _length_distances(self.tensors["length"], lengths)
        return distances <= self.tensors["limit"]
