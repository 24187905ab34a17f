"""Logits to spans: the exact best over all windows of a question, in memory that does not grow with the context."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np

from qa_utils.data.windows import Question
from qa_utils.metrics import answer_outline, answer_words

LEAST_LENGTH_SPREAD = 0.3  # in log tokens: answers of one length must not rule out all others
MOST_LENGTH_PENALTY = 10.0  # in log-likelihood: nor may any length be all but forbidden
TOP_SPANS = 32  # the best spans, among which an answer's other wordings and occurrences are looked for
BLOCK_ENTRIES = 1 << 17  # spans that are scored at once
ROUNDING = 1e-3  # in logits: more than a score in float32 can lie above its row's total
LIST_CANDIDATES = 500  # the best spans, from which a list is made
BARRED = np.float32(-np.inf)  # the logit of what is not allowed
LOWEST = np.finfo(np.float32).min  # and a floor under all that is


class ScoredSpan(NamedTuple):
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
    The spans form a table, with a row for each first token and a column for each length. It is never held whole.
    """

    def __init__(
        self, question: Question, logits: Sequence[np.ndarray], prior: np.ndarray, max_words: int | None
    ) -> None:
        """`logits` has a (window length, 2) array for each window; `prior` an entry for each allowed length."""
        self.question, self.max_words, self.edges = question, max_words, question.context.edges
        self.runs = _logit_runs(question, logits)
        self.run_bounds = np.array([(first, first + len(own)) for first, own in self.runs])
        self.prior = prior[: max([1, *(len(own) for _, own in self.runs)])]
        self.least_prior = float(self.prior.min())
        if max_words:
            word_starts = [match.start() for match in re.finditer(r"\S+", question.example.context)]
            self.words = np.searchsorted(word_starts, question.offsets[:, 1] - 1, side="right")  # that a token ends in

        self.row_totals = self._quick_row_totals()  # the log-sum-exp of each row's scores; the search fills the gaps
        self.best_logit = -math.inf  # without the prior
        self.best = self._search(TOP_SPANS)
        self.log_total = -math.inf
        if self.best:
            self.log_total = self.best[0].score + math.log(np.exp(self.row_totals - self.best[0].score).sum())

    def _quick_row_totals(self) -> np.ndarray:
        """The totals that a convolution gives, for far less than scoring the rows costs; inf for the others."""
        can_start, width = self.edges.is_edge[:, 0], len(self.prior)
        if self.max_words or not len(can_start):
            return np.where(can_start, np.inf, -np.inf)
        totals, run_counts = np.zeros(len(can_start)), np.zeros(len(can_start), int)
        weights = np.exp(self.prior, dtype=float)
        with np.errstate(all="ignore"):
            for first, own in self.runs:
                starts, ends = np.exp(own, dtype=float).T
                totals[first : first + len(own)] = np.log(starts * np.correlate(ends, weights, "full")[width - 1 :])
                run_counts[first : first + len(own)] += 1
        # It cannot take the best of two windows, leave out spans of bare punctuation, or hold huge logits.
        is_exact = (run_counts == 1) & (self.edges.to_content == 0) & np.isfinite(totals)
        return np.where(can_start, np.where(is_exact, totals, np.inf), -np.inf)

    def _search(self, count: int) -> list[Candidate]:
        """The best spans, and of equals the first. No span outscores its row's total, so most rows need no scoring."""
        totals, width = self.row_totals, len(self.prior)
        block_rows, is_left = max(1, BLOCK_ENTRIES // width), totals > -np.inf
        scores, places = np.empty(0, np.float32), np.empty(0, int)
        floor = _floor(totals[totals < np.inf], count)  # a first guess
        while len(rows := (is_left & (totals >= floor)).nonzero()[0]):
            is_left[rows] = False
            for first in range(0, len(rows), block_rows):
                new_scores, new_places = self._score_rows(rows[first : first + block_rows], count)
                scores, places = np.concatenate([scores, new_scores]), np.concatenate([places, new_places])
                best = np.lexsort([places, -scores])[:count]
                scores, places = scores[best], places[best]
            # Another row matters if it may hold one of the best spans or, once the prior is taken off, the best logit.
            floor = min(_floor(scores, count), self.best_logit + self.least_prior) - ROUNDING
        (firsts, columns), (starts, ends) = np.divmod(places, width), self.edges.offsets.T
        return list(map(Candidate, scores.tolist(), starts[firsts].tolist(), ends[firsts + columns].tolist()))

    def _score_rows(self, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The best scores in these rows, and their places as row * width + column. Sets their totals on the way."""
        block, width = self._block(rows), len(self.prior)
        self.best_logit = max(self.best_logit, float(block.max()))
        block += self.prior
        flat, row_bests = block.ravel(), block.max(1, initial=LOWEST)
        best = (flat >= _floor(row_bests, count)).nonzero()[0]  # sorting all entries would cost more than the rest
        best = best[flat[best] >= _floor(flat[best], count)]
        scores, (row, column) = flat[best], np.divmod(best, width)

        block -= row_bests[:, None]
        sums = np.einsum("rc->r", np.exp(block, out=block))  # at least 1, unless the whole row is barred
        self.row_totals[rows] = row_bests + np.log(np.maximum(sums, 1))
        return scores, rows[row] * width + column

    def _block(self, rows: np.ndarray) -> np.ndarray:
        """Entry [i, k] is the logit of tokens rows[i] to rows[i] + k, and -inf for a span that is not allowed."""
        width = len(self.prior)
        block = np.full((len(rows), width), BARRED)
        begins, stops = rows.searchsorted(self.run_bounds).T
        for run in (begins < stops).nonzero()[0].tolist():
            (first, own), part = self.runs[run], slice(begins[run], stops[run])
            (starts, ends), own_rows = own.T, rows[part] - first
            sums = _ahead(ends, own_rows, width, BARRED)
            sums += starts[own_rows][:, None]
            np.fmax(block[part], sums, out=block[part])  # which also bars a NaN
        to_content = self.edges.to_content[rows]
        short = block[:, : to_content.max()]  # only these can be all punctuation
        short[np.arange(short.shape[1]) < to_content[:, None]] = BARRED
        if self.max_words:
            block[_ahead(self.words, rows, width, 0) >= self.words[rows, None] + self.max_words] = BARRED
        return block

    def ranked(self) -> Iterator[Candidate]:
        """Best first."""
        best, count, done = self.best, TOP_SPANS, 0
        while True:
            yield from best[done:]
            if len(best) < count:
                return
            done, count = count, 8 * count
            best = self._search(count)

    def span(self, candidate: Candidate) -> ScoredSpan:
        """With its softmax probability among all allowed spans."""
        text = self.question.example.context[candidate.start : candidate.end]
        return ScoredSpan(text, candidate.start, candidate.end, math.exp(candidate.score - self.log_total))


def _logit_runs(question: Question, logits: Sequence[np.ndarray]) -> list[tuple[int, np.ndarray]]:
    """The stretches of tokens that a span may lie in, each with its first token and its (tokens, 2) logits."""
    is_edge = question.context.edges.is_edge
    runs = [
        (window.first_token, np.where(is_edge[window.tokens], own[window.context], BARRED))
        for window, own in zip(question.windows, logits, strict=True)
    ]
    if not question.example.is_cell:
        return runs
    best = np.full(is_edge.shape, BARRED)  # a clause may start in one window and end in another
    for first, own in runs:
        np.maximum(best[first : first + len(own)], own, out=best[first : first + len(own)])
    return [(first, best[first:stop]) for first, stop in question.context.regions]


def _floor(values: np.ndarray, count: int) -> float:
    """What the `count` highest values reach, and a barred one does not. `np.partition` is slow on many equal values."""
    return float(max(np.sort(values)[-count], LOWEST) if len(values) >= count else LOWEST)


def _ahead(values: np.ndarray, rows: np.ndarray, width: int, fill: float | np.floating) -> np.ndarray:
    """For each of the rows, which ascend, the `width` values from there on."""
    reached = values[rows[0] : rows[-1] + width]
    padded = np.empty(len(reached) + width, values.dtype)
    padded[: len(reached)], padded[len(reached) :] = reached, fill
    return np.ndarray((len(reached), width), values.dtype, padded, strides=padded.strides * 2)[rows - rows[0]]


def fit_answer_lengths(tokens: np.ndarray) -> list[float] | None:
    logs = np.log(tokens[tokens > 0])
    return [float(logs.mean()), max(float(logs.std()), LEAST_LENGTH_SPREAD)] if logs.size else None


def length_scores(answer_lengths: Sequence[float] | None, width: int) -> np.ndarray:
    """The log-normal likelihood of 1 to `width` tokens. Start and end logits are made apart, so they lack it."""
    if answer_lengths is None:
        return np.zeros(width, np.float32)
    (mean, spread), logs = answer_lengths, np.log(np.arange(1, width + 1, dtype=np.float32))
    return -np.minimum(((logs - mean) / spread) ** 2 / 2, MOST_LENGTH_PENALTY) - logs


def best_spans(scores: SpanScores, count: int) -> list[ScoredSpan]:
    """The best spans with distinct texts."""
    spans: dict[str, ScoredSpan] = {}
    # In a text that repeats itself, nearly every span has one of a few texts.
    for candidate in islice(scores.ranked(), 2000 * count):
        span = scores.span(candidate)
        spans.setdefault(span.answer, span)
        if len(spans) == count:
            break
    return list(spans.values())


def probability_of(answers: Sequence[ScoredSpan], scores: SpanScores) -> float:
    """The probability of all the likely spans that would be scored as one of these answers."""
    wanted = [answer_words(span.answer) for span in answers]
    outlines = {answer_outline(span.answer) for span in answers}
    context, least, total = scores.question.example.context, 1e-3 * answers[0].score, 0.0
    for score, start, end in islice(scores.ranked(), TOP_SPANS * len(answers)):
        if (probability := math.exp(score - scores.log_total)) < least:
            break
        text = context[start:end]
        if answer_outline(text) in outlines and answer_words(text) in wanted:
            total += probability
    return min(1.0, max(total, answers[0].score))


def list_answers(scores: SpanScores, floor: float) -> list[ScoredSpan]:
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
    spans: dict[tuple[str, ...], ScoredSpan] = {}
    for span in map(scores.span, sorted(best[-1][1], reverse=True)):
        spans.setdefault(tuple(answer_words(span.answer)), span)
    return list(spans.values())


def null_logit(logits: Sequence[np.ndarray]) -> float:
    """The score of "no answer": at the first token of the window that doubts it most."""
    return float(min(window_logits[0].sum() for window_logits in logits))
