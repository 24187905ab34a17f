"""Logits to spans: the exact best over all windows of a question, in memory that does not grow with the context."""

import heapq
import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np

from qa_utils.data.windows import Question
from qa_utils.metrics import answer_words

LEAST_LENGTH_SPREAD = 0.3  # in log tokens: answers of one length must not rule out all others
MOST_LENGTH_PENALTY = 10.0  # in log-likelihood: nor may any length be all but forbidden
TOP_SPANS = 32  # the best spans, among which an answer's other wordings and occurrences are looked for
BLOCK_ENTRIES = 1 << 18  # spans that are scored at once
LIST_CANDIDATES = 500  # the best spans, from which a list is made


class Span(NamedTuple):
    answer: str
    start: int
    end: int
    score: float


class Candidate(NamedTuple):
    score: float  # start logit + end logit + length prior
    start: int  # characters
    end: int


class SpanScores:
    """All allowed spans of a question. Each has its best start + end logit in any window, plus the length prior.

    An allowed span is whole words, holds more than punctuation, and lies in one window or, for a cell, one passage.
    """

    def __init__(
        self, question: Question, logits: Sequence[np.ndarray], prior: np.ndarray, max_words: int | None
    ) -> None:
        """`logits` has a (window length, 2) array for each window; `prior` an entry for each allowed length."""
        self.question, self.max_words, edges = question, max_words, question.context.edges
        self.runs = _logit_runs(question, logits)
        self.run_starts = np.array([first for first, _ in self.runs])
        self.run_stops = np.array([first + len(own) for first, own in self.runs])
        self.prior = prior[: max(1, (self.run_stops - self.run_starts).max(initial=1))]
        if max_words:
            word_starts = [match.start() for match in re.finditer(r"\S+", question.example.context)]
            self.words = np.searchsorted(word_starts, edges.offsets[:, 1] - 1, side="right")  # that each token ends in
        tokens = np.arange(len(edges.offsets))
        self.to_content = np.minimum.accumulate(np.where(edges.has_content, tokens, len(tokens))[::-1])[::-1] - tokens
        self.block_rows = max(1, BLOCK_ENTRIES // len(self.prior))

        self.best_logit = self.log_total = -math.inf  # the first without the prior
        self.block_bests: dict[int, list[Candidate]] = {}  # the best of each block, by its first row
        for first in range(0, len(tokens), self.block_rows):
            block = self._block(first)
            if (best := float(block.max())) > -math.inf:
                self.best_logit = max(self.best_logit, best)
                block += self.prior
                self.block_bests[first] = bests = self._best_in(block, first, 2 * TOP_SPANS)
                block_total = bests[0].score + math.log(np.exp(block - bests[0].score).sum())
                self.log_total = float(np.logaddexp(self.log_total, block_total))

    def _block(self, first: int) -> np.ndarray:
        """Entry [i, k] is the logit of tokens first + i to first + i + k, and -inf for a span that is not allowed."""
        stop, width = min(first + self.block_rows, len(self.to_content)), len(self.prior)
        block = np.full((stop - first, width), -np.inf, np.float32)
        for run in np.flatnonzero((self.run_starts < stop) & (self.run_stops > first)).tolist():
            origin, own = self.runs[run]
            own, row = own[max(0, first - origin) :], max(0, origin - first)
            rows = block[row : row + len(own)]
            np.maximum(rows, own[: len(rows), :1] + _ahead(own[:, 1], len(rows), width, -np.inf), out=rows)
        bare = np.flatnonzero(self.to_content[first:stop])
        block[bare] = np.where(np.arange(width) < self.to_content[first + bare, None], -np.inf, block[bare])
        if self.max_words:
            words = self.words[first:]
            block[_ahead(words, len(block), width, 0) - words[: len(block), None] >= self.max_words] = -np.inf
        return block

    def _best_in(self, block: np.ndarray, first: int, count: int) -> list[Candidate]:
        """Sorting all entries would cost more than the rest of decoding."""
        row_bests = block.max(1)
        rows = np.sort(np.argsort(-row_bests, kind="stable")[:count])  # the best entries lie in as many rows at most
        flat = block[rows].ravel()
        floor = np.partition(flat, max(0, flat.size - count))[max(0, flat.size - count)]
        top = np.flatnonzero(flat >= floor if floor > -np.inf else flat > floor)
        top = top[np.argsort(-flat[top], kind="stable")[:count]]
        firsts, offsets = first + rows[top // block.shape[1]], self.question.offsets
        starts, ends = offsets[firsts, 0], offsets[firsts + top % block.shape[1], 1]
        return list(map(Candidate, flat[top].tolist(), starts.tolist(), ends.tolist()))

    def _ranked_in(self, first: int) -> Iterator[Candidate]:
        best, count, done = self.block_bests[first], 2 * TOP_SPANS, 0
        while True:
            yield from best[done:]
            if len(best) < count:
                return
            done, count = count, 8 * count
            best = self._best_in(self._block(first) + self.prior, first, count)

    def ranked(self) -> Iterator[Candidate]:
        """Best first."""
        return heapq.merge(*map(self._ranked_in, self.block_bests), key=lambda candidate: -candidate.score)

    def span(self, candidate: Candidate) -> Span:
        """With its softmax probability among all allowed spans."""
        text = self.question.example.context[candidate.start : candidate.end]
        return Span(text, candidate.start, candidate.end, math.exp(candidate.score - self.log_total))


def _logit_runs(question: Question, logits: Sequence[np.ndarray]) -> list[tuple[int, np.ndarray]]:
    """The stretches of tokens that a span may lie in, each with its first token and its (tokens, 2) logits."""
    edges = question.context.edges
    barred = np.where(np.column_stack([edges.can_start, edges.can_end]), np.float32(0), np.float32(-np.inf))
    runs = [
        (window.first_token, own[window.context] + barred[window.first_token :][: window.context_length])
        for window, own in zip(question.windows, logits, strict=True)
    ]
    if not question.example.is_cell:
        return runs
    best = np.full(barred.shape, -np.inf, np.float32)  # a clause may start in one window and end in another
    for first, own in runs:
        np.maximum(best[first : first + len(own)], own, out=best[first : first + len(own)])
    return [(first, best[first:stop]) for first, stop in question.context.regions]


def _ahead(values: np.ndarray, rows: int, width: int, fill: float) -> np.ndarray:
    """Row i holds values i to i + width - 1."""
    padded = np.full(rows + width - 1, fill, values.dtype)
    padded[: len(values)] = values[: len(padded)]
    return np.ndarray((rows, width), values.dtype, padded, strides=padded.strides * 2)


def fit_answer_lengths(tokens: np.ndarray) -> list[float] | None:
    logs = np.log(tokens[tokens > 0])
    return [float(logs.mean()), max(float(logs.std()), LEAST_LENGTH_SPREAD)] if logs.size else None


def length_scores(answer_lengths: Sequence[float] | None, width: int) -> np.ndarray:
    """The log-normal likelihood of 1 to `width` tokens. Start and end logits are made apart, so they lack it."""
    if answer_lengths is None:
        return np.zeros(width, np.float32)
    (mean, spread), logs = answer_lengths, np.log(np.arange(1, width + 1, dtype=np.float32))
    return -np.minimum(((logs - mean) / spread) ** 2 / 2, MOST_LENGTH_PENALTY) - logs


def best_spans(scores: SpanScores, count: int) -> list[Span]:
    """The best spans with distinct texts."""
    spans: dict[str, Span] = {}
    # In a text that repeats itself, nearly every span has one of a few texts.
    for candidate in islice(scores.ranked(), 2000 * count):
        span = scores.span(candidate)
        spans.setdefault(span.answer, span)
        if len(spans) == count:
            break
    return list(spans.values())


def probability_of(answers: Sequence[Span], scores: SpanScores) -> float:
    """The probability of all the likely spans that would be scored as one of these answers."""
    wanted, total = [answer_words(span.answer) for span in answers], 0.0
    for candidate in islice(scores.ranked(), TOP_SPANS * len(answers)):
        span = scores.span(candidate)
        if span.score < 1e-3 * answers[0].score:
            break
        if answer_words(span.answer) in wanted:
            total += span.score
    return min(1.0, max(total, answers[0].score))


def list_answers(scores: SpanScores, floor: float) -> list[Span]:
    """The separate spans that together lead `floor` by most, best first, and each text once.

    Starts and ends are scored apart, so a span from one answer's start to the next one's end is as good as either.
    Summing over the list lets the two beat it.
    """
    candidates = list(takewhile(lambda each: each.score > floor, islice(scores.ranked(), LIST_CANDIDATES)))
    candidates.sort(key=lambda candidate: candidate.end)
    ends = [candidate.end for candidate in candidates]
    best: list[tuple[float, list[Candidate]]] = [(0.0, [])]  # entry i: among the first i candidates
    for candidate in candidates:
        lead, chosen = best[bisect_right(ends, candidate.start)]
        best.append(max(best[-1], (lead + candidate.score - floor, [*chosen, candidate])))
    spans: dict[tuple[str, ...], Span] = {}
    for span in map(scores.span, sorted(best[-1][1], reverse=True)):
        spans.setdefault(tuple(answer_words(span.answer)), span)
    return list(spans.values())


def null_logit(logits: Sequence[np.ndarray]) -> float:
    """The score of "no answer": at the first token of the window that doubts it most."""
    return float(min(window_logits[0].sum() for window_logits in logits))
