"""When two contexts are the same, and which questions are held out where there is no dev file."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from qa_utils.cli import log
from qa_utils.data.examples import COPY_MARK, Example
from qa_utils.data.text import context_key, plain_form
from qa_utils.errors import UserError
from qa_utils.files import digest

HELD_OUT_SHARE = 0.2
MIN_HELD_OUT_SHARE, MAX_HELD_OUT_SHARE = 0.1, 0.4  # of the questions; only small or uneven sets reach these

WORD = re.compile(r"[^\W\u3040-\u9fff]+|[\u3040-\u9fff]")  # Chinese and Japanese have no spaces: a character is a word
# Near-duplicates are compared by their trigrams (runs of three words). One changed word changes three of them.
MAX_CHANGED_TRIGRAMS = 6
MAX_CHANGED_SHARE = 0.1
MIN_LENGTH_RATIO = 0.8
MAX_COPIES = 8  # wording that more contexts share is boilerplate


def hold_out(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Split into train and dev by context. A context's own text picks its side, not the order, seed or other rows.

    Dev holds no augmented copy, and train no copy of a dev question.
    """
    originals = {example.id: example for example in examples if COPY_MARK not in example.id}
    if orphan := next((e for e in examples if e.id.partition(COPY_MARK)[0] not in originals), None):
        raise UserError(f"{orphan.where}: augmented copies need their originals or a dev file, or dev would leak")
    keys = dict(zip(originals, context_keys(originals.values()), strict=True))
    sizes = Counter(keys.values())
    if len(sizes) < 2:
        raise UserError(
            f"{examples[0].source}: all questions are about one context, or near copies of it, so none can be "
            "held out for dev; add questions about another, or give a dev file"
        )
    held = _held_out_keys(sizes)
    train = [e for e in examples if keys[e.id.partition(COPY_MARK)[0]] not in held]
    dev = [example for example in originals.values() if keys[example.id] in held]
    log(f"{examples[0].domain} has no dev file: {len(dev):,} of its {len(originals):,} questions are held out")
    return train, dev


def _held_out_keys(sizes: Counter[str]) -> set[str]:
    """The keys in the lowest fifth of the hash range. If that is lopsided, those nearest the border change sides."""
    total = sizes.total()
    held, questions = set(), 0
    for key in sorted(sizes):
        drawn = int(key, 16) / 16 ** len(key) < HELD_OUT_SHARE
        too_few = questions < MIN_HELD_OUT_SHARE * total
        if (drawn or too_few) and questions + sizes[key] <= MAX_HELD_OUT_SHARE * total:
            held.add(key)
            questions += sizes[key]
    return held or {min(sorted(sizes), key=sizes.__getitem__)}


def context_keys(examples: Iterable[Example]) -> list[str]:
    """A hash for each example, equal where the contexts are the same or nearly so.

    Case, spacing and punctuation never count. Nor do a word or two changed, or a few sentences added, in a long text.
    """
    contexts = [example.context for example in examples]
    own_keys, trigrams = {}, {}
    for context in dict.fromkeys(contexts):
        words = WORD.findall(plain_form(context))
        key = own_keys[context] = digest([" ".join(words)])
        # hash() differs between processes, but only the equality of these numbers is used.
        trigrams[key] = np.unique(np.fromiter(map(hash, zip(words, words[1:], words[2:], strict=False)), np.int64))
    groups = {key: {key} for key in trigrams}
    for first, second in _near_duplicates(trigrams):
        merged = groups[first] | groups[second]
        groups.update(dict.fromkeys(merged, merged))
    return [min(groups[own_keys[context]]) for context in contexts]


def _near_duplicates(trigrams: dict[str, np.ndarray]) -> Iterator[tuple[str, str]]:
    """Pairs of keys whose second text has nearly all the trigrams of the first, and not many more."""
    if len(trigrams) < 2:
        return
    keys, sizes = list(trigrams), [len(own) for own in trigrams.values()]
    everything = np.concatenate(list(trigrams.values()))
    order = np.argsort(everything)
    everything = everything[order]
    owners = np.repeat(np.arange(len(keys), dtype=np.int32), sizes)[order]
    run_lengths = np.unique(everything, return_counts=True)[1].astype(np.int32)
    counts = np.empty(len(order), np.int32)  # how many texts have each trigram, in the texts' order
    counts[order] = np.repeat(run_lengths, run_lengths)

    for key, own_counts in zip(keys, np.split(counts, np.cumsum(sizes)[:-1]), strict=True):
        own = trigrams[key]
        allowed = min(MAX_CHANGED_TRIGRAMS, int(MAX_CHANGED_SHARE * len(own)))
        # A text that lacks at most `allowed` of these trigrams has one of any `allowed + 1`: look up the rarest.
        candidates: set[str] = set()
        for index in np.argsort(own_counts)[: allowed + 1]:
            if 1 < own_counts[index] <= MAX_COPIES:
                start = np.searchsorted(everything, own[index])
                candidates.update(keys[owner] for owner in owners[start : start + own_counts[index]])
        for other in candidates - {key}:
            changed = np.setdiff1d(own, trigrams[other], assume_unique=True)
            if len(changed) <= allowed and MIN_LENGTH_RATIO * len(trigrams[other]) <= len(own):
                yield key, other


def learned_key(context: str) -> str:
    """How a model's settings name a held-out context that it has learned."""
    return context_key(context)[:12]


def not_learned(examples: Iterable[Example], learned_contexts: Iterable[str]) -> list[Example]:
    """The questions that can still score a model."""
    learned, key = set(learned_contexts), cache(learned_key)
    return [example for example in examples if not learned or key(example.context) not in learned]
