"""Finding an answer's text in its context."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from qa_utils.data.text import is_whole, plain_form

Span = tuple[int, int]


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
    code_points = np.frombuffer(context.encode("utf-32-le", "surrogatepass"), np.uint32)
    return context.translate(table), np.repeat(np.arange(len(context), dtype=np.int32), lengths[code_points])
