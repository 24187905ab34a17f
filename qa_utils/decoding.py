"""Logits to spans: the exact best over all windows of a question."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qa_utils.scoring import answer_words
from qa_utils.windows import Question

RIVALS = 32  # the best spans, among which an answer's other wordings and occurrences are looked for


@dataclass(frozen=True, slots=True)
class Span:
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
    blank = starts == ends
    scores[blank[:, None] | _ahead(blank, width, True)] = -np.inf
    if max_words:
        word_starts = [match.start() for match in re.finditer(r"\S+", question.example.context)]
        words = np.searchsorted(word_starts, ends - 1, side="right")  # the word that each token ends in
        scores[_ahead(words, width, 0) - words[:, None] >= max_words] = -np.inf
    return scores


def _ahead(values: np.ndarray, width: int, fill: float) -> np.ndarray:
    """Row i holds values i to i + width - 1."""
    return sliding_window_view(np.concatenate([values, np.full(width - 1, fill, values.dtype)]), width)


def best_spans(question: Question, scores: np.ndarray, count: int) -> list[Span]:
    """The best spans with distinct texts. A span's score is its softmax probability among all allowed spans."""
    flat = scores.ravel()
    best = flat.max(initial=-np.inf)
    if best == -np.inf:
        return []
    total = np.exp(flat - best).sum()
    spans: dict[str, Span] = {}
    candidates = 0
    # Sorting all spans would cost more than the rest of decoding, and repeated texts rarely force a second round.
    while len(spans) < count and candidates < flat.size:
        candidates = min(8 * max(candidates, count), flat.size)
        top = np.argpartition(-flat, candidates - 1)[:candidates]
        for index in top[np.lexsort((top, -flat[top]))].tolist():
            if len(spans) == count or flat[index] == -np.inf:
                return list(spans.values())
            first, extra = divmod(index, scores.shape[1])
            start, end = int(question.offsets[first, 0]), int(question.offsets[first + extra, 1])
            text = question.example.context[start:end]
            start += len(text) - len(text.lstrip())
            text = text.strip()
            spans.setdefault(text, Span(text, start, start + len(text), float(np.exp(flat[index] - best) / total)))
    return list(spans.values())


def text_probability(question: Question, scores: np.ndarray, best: Span) -> float:
    """The probability of all spans that would be scored as the same answer as the best one."""
    flat, words = scores.ravel(), answer_words(best.answer)
    top = np.argpartition(-flat, min(RIVALS, flat.size) - 1)[:RIVALS]
    shares = np.exp(flat[top] - flat[top].max())
    top, shares = top[shares > 1e-3], shares[shares > 1e-3]
    firsts, extras = np.divmod(top, scores.shape[1])
    edges = zip(question.offsets[firsts, 0].tolist(), question.offsets[firsts + extras, 1].tolist(), strict=True)
    same = [answer_words(question.example.context[start:end]) == words for start, end in edges]
    return best.score * max(float(shares[same].sum()), 1)


def null_margin(logits: Sequence[np.ndarray], scores: np.ndarray) -> float:
    """How far "no answer" leads the best span. It is read at the first token of the window that doubts it most."""
    return float(min(window_logits[0].sum() for window_logits in logits) - scores.max())
