"""Logits to spans: the exact best over all windows of a question."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qa_utils.data.windows import Question
from qa_utils.metrics import answer_words

LEAST_LENGTH_SPREAD = 0.3  # in log tokens: answers of one length must not rule out all others
RIVALS = 32  # the best spans, among which an answer's other wordings and occurrences are looked for


class Span(NamedTuple):
    answer: str
    start: int
    end: int
    score: float


def span_scores(question: Question, logits: Sequence[np.ndarray], max_tokens: int, max_words: int | None) -> np.ndarray:
    """Entry [i, k] scores context tokens i to i + k: the best start + end logit in any window, -inf if not allowed.

    `logits` holds a (window length, 2) array for each window.
    """
    width = max(1, min(max_tokens, max(window.context_length for window in question.windows)))
    scores = np.full((len(question.context_ids), width), -np.inf, np.float32)
    if not scores.size:
        return scores
    for window, window_logits in zip(question.windows, logits, strict=True):
        starts, ends = window_logits[window.context].T
        rows = scores[window.first_token : window.first_token + window.context_length]
        np.maximum(rows, starts[:, None] + _ahead(ends, width, -np.inf), out=rows)

    starts, ends = question.offsets.T
    if (blank := starts == ends).any():
        scores[blank[:, None] | _ahead(blank, width, True)] = -np.inf
    if max_words:
        word_starts = [match.start() for match in re.finditer(r"\S+", question.example.context)]
        words = np.searchsorted(word_starts, ends - 1, side="right")  # the word that each token ends in
        scores[_ahead(words, width, 0) - words[:, None] >= max_words] = -np.inf
    return scores


def fit_answer_lengths(tokens: np.ndarray) -> list[float] | None:
    logs = np.log(tokens[tokens > 0])
    return [float(logs.mean()), max(float(logs.std()), LEAST_LENGTH_SPREAD)] if logs.size else None


def length_scores(answer_lengths: Sequence[float] | None, width: int) -> np.ndarray:
    """The log-normal likelihood of 1 to `width` tokens. Start and end logits are made apart, so they lack it."""
    if answer_lengths is None:
        return np.zeros(width, np.float32)
    (mean, spread), logs = answer_lengths, np.log(np.arange(1, width + 1, dtype=np.float32))
    return -(((logs - mean) / spread) ** 2) / 2 - logs


def _ahead(values: np.ndarray, width: int, fill: float) -> np.ndarray:
    """Row i holds values i to i + width - 1."""
    padded = np.full(len(values) + width - 1, fill, values.dtype)
    padded[: len(values)] = values
    return np.ndarray((len(values), width), values.dtype, padded, strides=padded.strides * 2)


def _ranked(flat: np.ndarray) -> Iterator[int]:
    """The allowed entries, best first. Sorting them all would cost more than the rest of decoding."""
    done, size = 0, 2 * RIVALS
    while done < flat.size:
        floor = np.partition(flat, max(0, flat.size - size))[max(0, flat.size - size)]
        top = np.flatnonzero(flat >= floor if floor > -np.inf else flat > floor)
        yield from top[np.argsort(-flat[top], kind="stable")][done:].tolist()
        done, size = len(top) if floor > -np.inf else flat.size, 8 * size


def best_spans(question: Question, scores: np.ndarray, count: int) -> tuple[list[Span], float]:
    """The best spans with distinct texts, each with its softmax probability among all allowed spans.

    Also gives the probability of all the spans that would be scored as the same answer as the best one.
    """
    flat, context, width = scores.ravel(), question.example.context, scores.shape[1]
    best = flat.max(initial=-np.inf)
    if best == -np.inf:
        return [], 0.0
    total = float(np.exp(flat - best).sum())
    spans: dict[str, Span] = {}
    words, same = None, 0.0
    for rank, index in enumerate(_ranked(flat)):
        share = math.exp(flat.item(index) - float(best))
        is_rival = rank < RIVALS and share > 1e-3
        if len(spans) == count and not is_rival:
            break
        first, extra = divmod(index, width)
        start = question.offsets.item(first, 0)
        text = context[start : question.offsets.item(first + extra, 1)]
        start += len(text) - len(text.lstrip())
        text = text.strip()
        if len(spans) < count and text not in spans:
            spans[text] = Span(text, start, start + len(text), share / total)
        if words is None:
            words, same = answer_words(text), share
            hint = re.split(r"\W", text.lower().rpartition(" ")[2])[0]
        elif is_rival and hint in text.lower() and answer_words(text) == words:  # the cheap test first
            same += share
    return list(spans.values()), same / total


def null_margin(logits: Sequence[np.ndarray], scores: np.ndarray) -> float:
    """How far "no answer" leads the best span. It is read at the first token of the window that doubts it most."""
    return float(min(window_logits[0].sum() for window_logits in logits) - scores.max())
