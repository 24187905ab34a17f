"""Finding an answer's text in its context."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qa_utils.data.text import plain_form
from qa_utils.data.words import is_whole
from qa_utils.errors import UserError

Span = tuple[int, int]
NEARBY_CHARACTERS = 200  # how far an offset may be off and still choose between occurrences of its answer


class GivenAnswer(NamedTuple):
    text: str
    start: int | None = None
    end: int | None = None


def locate(context: str, answer: GivenAnswer, notes: Counter[str]) -> list[Span]:
    """The span at the answer's offset or, after a shift, near it; with no usable offset, every occurrence."""
    text, start, end = answer.text.strip(), answer.start, answer.end
    if start is not None:
        start += len(answer.text) - len(answer.text.lstrip())
        if context.startswith(text, start):
            return [(start, start + len(text))]
        for recounted in _recount(context, start, added_cr=True):
            if context.startswith(text, recounted) and is_whole(context, (recounted, recounted + len(text))):
                notes["shifted offsets repaired"] += 1
                return [(recounted, recounted + len(text))]
        if end is not None and _is_shortened(text, context[start:end]):
            notes["answers taken from their start and end"] += 1
            return [(start, min(end, len(context)))]
    spans = find_occurrences(context, text)
    exact = [(first, last) for first, last in spans if context[first:last] == text]
    notes["answers matched despite case, spacing or typography"] += bool(spans) and not exact
    spans = exact or spans
    if start is None or not spans:
        return spans
    nearest = min(spans, key=lambda span: abs(span[0] - start))
    if abs(nearest[0] - start) > NEARBY_CHARACTERS:
        notes["far-off offsets ignored"] += 1
        return spans
    notes["shifted offsets repaired"] += nearest[0] != start
    return [nearest]


def marked_span(context: str, start: int | None, end: int | None) -> Span:
    """The place of a span that has no text to check it against, however its tool counted the characters."""
    readings: set[Span] = set()
    if start is not None and end is not None:
        recounted = zip(_recount(context, start), _recount(context, end), strict=True)
        readings = {span for span in [(start, end), *recounted] if span[0] < span[1] <= len(context)}
    if not readings:
        raise UserError(f"the span from {start} to {end} has no text, and does not lie in its context")
    if len(readings) > 1:
        readings = {
            (first, last)
            for first, last in readings
            if is_whole(context, (first, last)) and context[first:last] == context[first:last].strip()
        }
    if len(readings) != 1:
        raise UserError(
            f"the span from {start} to {end} has no text, and its place depends on whether emoji count twice (UTF-16) "
            "and carriage returns count at all. Export the spans with their text"
        )
    return readings.pop()


def _recount(context: str, offset: int, added_cr: bool = False) -> list[int]:
    """The offset in characters, had it been counted in UTF-16 units, without the CR of CRLF, or both.

    `added_cr` also tries a count with a CR before each LF, which a table's cells lose when they are read.
    """
    before = context[: 2 * offset + 1]  # leaving out CRs halves a count at most
    code_points = _code_points(before)
    is_cr = code_points == ord("\r")
    is_lf = code_points == ord("\n")
    line_ends = [0, -(is_cr & np.roll(is_lf, -1)).astype(int), *([is_lf] if added_cr else [])]
    offsets = []
    for extra_units in (0, code_points > 0xFFFF):
        for extra_for_line_ends in line_ends:
            counted = np.cumsum(np.ones(len(before), int) + extra_units + extra_for_line_ends)
            past_the_end = max(0, offset - int(counted[-1])) if before else offset
            offsets.append(int(np.searchsorted(np.r_[0, counted], offset - past_the_end)) + past_the_end)
    return offsets


def _is_shortened(text: str, marked: str) -> bool:
    """Whether `text` is `marked`, tokenized or with inner words left out, as SubjQA's answers are."""
    words, marked_words = (re.findall(r"\w+(?:[.,]\d+)*", each.replace(" n't", "n't")) for each in (text, marked))
    remaining = iter(marked_words)
    same_ends = marked.startswith(text.split()[0]) and marked.endswith(text.split()[-1])
    return same_ends and all(word in remaining for word in words)  # `in` consumes the iterator, so order counts


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def find_occurrences(context: str, text: str) -> list[Span]:
    """Every place where `text` stands as whole words, despite case, spacing, typography and invisible characters.

    The spans are in order, with exclusive ends. The last context stays prepared, so search one context at a time.
    """
    folded, origins = _fold(context)
    needle = "".join(plain_form(text).split())
    spans: list[Span] = []
    for at in _positions(folded, needle):
        last = at + len(needle) - 1
        span = int(origins[at]), int(origins[last]) + 1
        # One character can fold to several ("é" to "e" and an accent), and a match must take all of them.
        splits_character = (at > 0 and origins[at - 1] == origins[at]) or (
            last + 1 < len(origins) and origins[last + 1] == origins[last]
        )
        overlaps = bool(spans) and span[0] < spans[-1][1]
        if not splits_character and not overlaps and is_whole(context, span):
            spans.append(span)
    return spans


def _positions(haystack: str, needle: str) -> Iterator[int]:
    at = haystack.find(needle)
    while needle and at >= 0:
        yield at
        at = haystack.find(needle, at + 1)


@lru_cache(maxsize=1)
def _fold(context: str) -> tuple[str, np.ndarray]:
    """The context's plain form without spaces, and the offset that each of its characters came from."""
    table = {ord(character): "".join(plain_form(character).split()) for character in set(context)}
    lengths = np.zeros(max(table, default=0) + 1, np.uint8)
    lengths[list(table)] = [len(folded) for folded in table.values()]
    return context.translate(table), np.repeat(np.arange(len(context), dtype=np.int32), lengths[_code_points(context)])
