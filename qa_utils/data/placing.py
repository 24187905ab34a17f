"""Where in its document a typed label stands. People type values and tidy spellings, not quotations."""

import re
from functools import lru_cache

from qa_utils.data.answer_spans import Span, find_occurrences
from qa_utils.data.values import readings, values_in
from qa_utils.errors import UserError

PUNCTUATION = re.compile(r"(?<!\d)[^\w\s]|[^\w\s](?!\d)")  # but not between digits: 1.5 is not 15
QUOTATION_CHARACTERS = 40
SHOWN_CHARACTERS = 60


def place_label(label: str, text: str, hint: Span | None = None) -> list[Span]:
    """The occurrence of `label` that `hint` confirms, or else all that are spelt alike. Raises UserError for none."""
    if hint and text[hint[0] : hint[1]] == label:
        return [hint]
    if hint and hint[1] <= len(text) and is_same_value(label, text[hint[0] : hint[1]]):
        return [hint]
    spans = find_occurrences(text, label)
    if readings(label):
        equal = _equal_values(label, text)
        spans = _at_hint(spans, hint) or _at_hint(equal, hint) or spans or _unambiguous(label, text, equal)
    elif not spans:
        spans = _despite_punctuation(label, text) or _cut_quotation(label, text)
    if not spans:
        raise UserError(f"{label[:SHOWN_CHARACTERS]!r} is not in the document; nearest: {_nearest(label, text)!r}")
    spans = _at_hint(spans, hint) or spans
    spellings = [text[start:end] for start, end in spans]
    chosen = label if label in spellings else spellings[0]
    return [span for span, spelling in zip(spans, spellings, strict=True) if spelling == chosen]


def is_same_value(first: str, second: str) -> bool:
    return not set(readings(first)).isdisjoint(readings(second))


def _at_hint(spans: list[Span], hint: Span | None) -> list[Span]:
    """An answer that was trimmed or extended still overlaps the row's old offsets."""
    return [span for span in spans if hint and span[0] < hint[1] and hint[0] < span[1]][:1]


def _equal_values(label: str, text: str) -> list[Span]:
    wanted = set(readings(label))
    return [span for span, found in values_in(text) if wanted.intersection(found)]


def _unambiguous(label: str, text: str, spans: list[Span]) -> list[Span]:
    """Refuse to choose between different dates, as when 01/02/2024 is typed and both readings occur."""
    spans = [(start, end) for start, end in spans if len(readings(text[start:end])) == 1] or spans
    meanings = {readings(text[start:end]): text[start:end] for start, end in spans}
    if len(meanings) > 1:
        raise UserError(f"{label!r} may be {' or '.join(map(repr, meanings.values()))}; type the one that you mean")
    return spans


def _despite_punctuation(label: str, text: str) -> list[Span]:
    spans = find_occurrences(_without_punctuation(text), PUNCTUATION.sub(" ", label))
    # Take the full stop of "Inc." along if the label has it.
    closed = PUNCTUATION.fullmatch(label[-1])
    return [(start, end + 1 if closed and text.startswith(label[-1], end) else end) for start, end in spans]


def _cut_quotation(label: str, text: str) -> list[Span]:
    """A passage that was copied less its first or last letters. A short label inside a word is another word."""
    start = text.find(label) if len(label) >= QUOTATION_CHARACTERS else -1
    return [(start, start + len(label))] if start >= 0 else []


@lru_cache(maxsize=1)
def _without_punctuation(text: str) -> str:
    return PUNCTUATION.sub(" ", text)


def _nearest(label: str, text: str) -> str:
    from rapidfuzz import fuzz

    match = fuzz.partial_ratio_alignment(label[:SHOWN_CHARACTERS], text, processor=str.lower)
    return " ".join(text[max(0, match.dest_start - 10) : match.dest_end + 10].split()) if match else ""
