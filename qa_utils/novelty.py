"""Whether a question resembles a domain's training questions. A softmax cannot tell: it must pick some domain."""

from collections.abc import Sequence

import torch
from torch import Tensor

POOLED_PARTS = 3
KEPT_SHARE = 0.95  # of a domain's own questions, on contexts that it has not seen
MOST_QUESTIONS = 256  # of a domain, which bounds its extent's size and cost
FEWEST_CONTEXTS = 8  # an extent from fewer can turn away most of its own domain
FOLDS = 12
RIDGE = 0.3  # times the mean squared distance from the domain's mean
TINY = 1e-6
Extent = dict[str, Tensor]


def _parts(features: Tensor) -> Tensor:
    """(questions, features) to (parts, questions, width). Joined, the widest-ranging part would drown the others."""
    return features.unflatten(1, (POOLED_PARTS, -1)).transpose(0, 1)


def _shape(features: Tensor, centre: Tensor) -> Extent:
    """The mean of a domain's features, and the directions in which they vary, each weighed by how much."""
    parts = _parts(features).double()
    mean = parts.mean(1, keepdim=True)
    offsets = parts - mean
    spreads, mixes = torch.linalg.eigh(offsets @ offsets.mT)
    directions = mixes.mT @ offsets / (spreads + RIDGE * spreads.mean(1, keepdim=True) + TINY).sqrt()[..., None]
    return {"centre": _parts(centre[None]).clone(), "mean": mean.float(), "directions": directions.float()}


def _distances(shape: Extent, features: Tensor) -> Tensor:
    """For each part, the log of a Mahalanobis distance, and of its share of the distance from all domains' centre."""
    parts = _parts(features)
    offsets = parts - shape["mean"]
    unexplained = (offsets.square().sum(2) - (offsets @ shape["directions"].mT).square().sum(2)).clamp(min=TINY)
    return torch.cat([unexplained, unexplained / ((parts - shape["centre"]).square().sum(2) + TINY)]).log().T


def fit_extent(features: Tensor, contexts: Sequence[int], others: Sequence[Tensor]) -> Extent | None:
    """A domain's extent, from its questions' features and the other domains' means. None from too few contexts."""
    if len(set(contexts)) < FEWEST_CONTEXTS:
        return None
    folds = torch.tensor(contexts).unique(return_inverse=True)[1] % FOLDS

    def shape(rows: Tensor) -> Extent:
        return _shape(rows, torch.stack([rows.mean(0), *others]).mean(0))

    # Questions about one context lie close together, so a new question's distance shows only on held-out contexts.
    held_out = torch.cat([_distances(shape(features[folds != k]), features[folds == k]) for k in folds.unique()])
    weights = 1 / held_out.std(0).clamp(min=0.05)
    return shape(features) | {"weights": weights, "limit": (held_out @ weights).quantile(KEPT_SHARE)}


def is_inside(extent: Extent, features: Tensor) -> Tensor:
    return _distances(extent, features) @ extent["weights"] <= extent["limit"]
