"""Fit a gate's novelty detectors, on windows of every length, so that a text's length does not make it unknown."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qa_utils.cli import log
from qa_utils.data.mrqa import sample
from qa_utils.data.windows import Window, Windower
from qa_utils.model.general_texts import general_windows, joined
from qa_utils.model.novelty import NoveltyDetector
from qa_utils.train.dataset import TrainingSet

MOST_QUESTIONS = 256  # of a domain, which bounds its detector's size and cost
FEWEST_CONTEXTS = 8  # a detector from fewer can turn away most of its own domain
FOLDS = 8
RESIZED_COPIES = 64  # of a domain's windows
SIZES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)  # of a copy's context, as shares of a whole window


def fit_detectors(
    features: Tensor,
    data: TrainingSet,
    domains: list[str],
    windower: Windower,
    encode: Callable[[Sequence[Window]], Tensor],
) -> dict[int, NoveltyDetector]:
    """By the domain's number. `features` has a row for each question of `data`, and `encode` gives more such rows."""
    detectors, general = {}, None
    for number, domain in enumerate(domains):
        # An augmented copy lies beside its original, and would make the domain look tighter than it is.
        items = [item for item, name in enumerate(data.domains) if name == domain and data.contexts[item] is not None]
        # Not every nth: a sheet repeats its questions in turn, and some would never be seen.
        items = [items[at] for at in sorted(sample(range(len(items)), MOST_QUESTIONS))]
        contexts = [str(data.contexts[item]) for item in items]
        if len(set(contexts)) < FEWEST_CONTEXTS:
            log(f"{domain} has under {FEWEST_CONTEXTS} contexts, so the gate cannot tell what is unlike it")
            continue
        if general is None:
            general = encode([window for size in SIZES for window in general_windows(windower, size)])
        windows, folds = [data[item][0] for item in items], neighbour_folds(contexts)
        copies, copy_folds = resized_copies(windows, contexts, folds, windower)
        detectors[number] = NoveltyDetector.fit(
            features=torch.cat([features[items], encode(copies)]),
            tokens=torch.tensor([window.context_length for window in windows + copies]),
            folds=torch.tensor(folds + copy_folds),
            general=general,
        )
    return detectors


def neighbour_folds(contexts: Sequence[str]) -> list[int]:
    """Neighbours in a file often come from one source, so they are held out together."""
    places = {context: place for place, context in enumerate(dict.fromkeys(contexts))}
    return [places[context] * FOLDS // len(places) for context in contexts]


def resized_copies(
    windows: Sequence[Window], contexts: Sequence[str], folds: Sequence[int], windower: Windower
) -> tuple[list[Window], list[int]]:
    """Copies of some windows, cut short or continued with other contexts of the same fold, and the fold of each."""
    copies, copy_folds = [], []
    for number in range(RESIZED_COPIES):
        source = number * len(windows) // RESIZED_COPIES
        parts: dict[str, Window] = {}
        for at in [*range(source, len(windows)), *range(source)]:
            if folds[at] == folds[source]:
                parts.setdefault(contexts[at], windows[at])
        copies.append(joined(list(parts.values()), SIZES[number % len(SIZES)], windower))
        copy_folds.append(folds[source])
    return copies, copy_folds
