"""Whether a question resembles a domain's training questions. A softmax cannot tell: it must pick some domain."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

POOLED_PARTS = 3
RIDGE = 0.3  # times the mean squared distance from the mean
GENERAL_WEIGHT = 0.75  # of the distance from general text, which discounts what is odd for any domain
MARGIN = 0.28  # how far the limit lies on the way from a domain's own questions to general text
LEAST_KEPT = 0.75  # of the held-out windows, for a domain that is nearly as broad as general text
OLD_LENGTH_WEIGHT = 1.8
TINY = 1e-6
Tensors = dict[str, Tensor]


def _parts(features: Tensor) -> Tensor:
    """(windows, features) to (parts, windows, width). Joined, the widest-ranging part would drown the others."""
    return features.unflatten(1, (POOLED_PARTS, -1)).transpose(0, 1)


def _shape(features: Tensor) -> tuple[Tensor, Tensor]:
    """The features' mean, and the directions in which they vary, each weighed by how much."""
    parts = _parts(features).double()
    mean = parts.mean(1, keepdim=True)
    offsets = parts - mean
    spreads, mixes = torch.linalg.eigh(offsets @ offsets.mT)
    directions = mixes.mT @ offsets / (spreads + RIDGE * spreads.mean(1, keepdim=True) + TINY).sqrt()[..., None]
    return mean.float(), directions.float()


def _part_distances(features: Tensor, mean: Tensor, directions: Tensor) -> Tensor:
    """Squared Mahalanobis distances, as (parts, windows)."""
    offsets = _parts(features) - mean
    return (offsets.square().sum(2) - (offsets @ directions.mT).square().sum(2)).clamp(min=TINY)


def _distances(features: Tensor, mean: Tensor, directions: Tensor) -> Tensor:
    return _part_distances(features, mean, directions).log().sum(0)


def _length_terms(tokens: Tensor) -> Tensor:
    """A mean over fewer tokens is noisier and lies farther out, so the limit is a line in the log of their number."""
    return torch.stack([torch.ones(len(tokens)), tokens.log1p()], 1)


@dataclass
class NoveltyDetector:
    """The shapes of one domain and of general text, and a limit on how much nearer the domain a window must lie."""

    tensors: Tensors

    @classmethod
    def fit(cls, features: Tensor, tokens: Tensor, folds: Tensor, general: Tensor) -> Self:
        """From a domain's windows, with the context tokens and the fold of each, and from windows of general text."""
        (mean, directions), (general_mean, general_directions) = _shape(features), _shape(general)
        # Questions about one context lie close together, so a new question's distance shows only on held-out contexts.
        held_out = torch.empty(len(features))
        for fold in folds.unique():
            held_out[folds == fold] = _distances(features[folds == fold], *_shape(features[folds != fold]))
        scores = held_out - GENERAL_WEIGHT * _distances(features, general_mean, general_directions)
        terms = _length_terms(tokens)
        limit = torch.linalg.lstsq(terms, scores, driver="gelsd").solution
        excess = scores - terms @ limit
        # The narrower a sample, the less its own spread says of its domain, and the farther off general text lies.
        gap = _distances(general, mean, directions).mean() - held_out.mean()
        limit[0] += (MARGIN * gap).clamp(excess.quantile(LEAST_KEPT), excess.max())
        return cls(
            {
                "mean": mean,
                "directions": directions,
                "general_mean": general_mean,
                "general_directions": general_directions,
                "limit_line": limit,
            }
        )

    def is_familiar(self, features: Tensor, tokens: Tensor, characters: Tensor) -> Tensor:
        """`tokens` counts each window's context, and `characters` its whole document."""
        stored = self.tensors
        if "limit_line" not in stored:
            return self._old_distances(features, characters) <= stored["limit"]
        own = _distances(features, stored["mean"], stored["directions"])
        general = _distances(features, stored["general_mean"], stored["general_directions"])
        return own - GENERAL_WEIGHT * general <= _length_terms(tokens) @ stored["limit_line"]

    def _old_distances(self, features: Tensor, characters: Tensor) -> Tensor:
        """As gates of formats 1 to 3 measure: also against the centre of all domains and, from format 2, by length."""
        stored = self.tensors
        own = _part_distances(features, stored["mean"], stored["directions"])
        from_centre = (_parts(features) - stored["centre"]).square().sum(2) + TINY
        distances = torch.cat([own, own / from_centre]).log().T @ stored["weights"]
        if "length" in stored:
            mean, spread = stored["length"]
            distances += OLD_LENGTH_WEIGHT * ((characters.log1p() - mean) / spread).square()
        return distances
