"""Which windows a question is trained on, and where its answers stand in them."""

from collections.abc import Iterable, Iterator

import numpy as np

from qa_utils.data.examples import Example
from qa_utils.data.text import whole_occurrences
from qa_utils.data.windows import Question, Window, Windower
from qa_utils.errors import UserError


def occurrences(example: Example) -> Iterator[tuple[int, int]]:
    """The labelled spans, then every other place where one of their texts stands as whole words, in any case."""
    yield from example.spans
    context = example.context
    for text in dict.fromkeys(context[start:end].strip() for start, end in example.spans):
        yield from whole_occurrences(context, text)


def token_spans(question: Question, spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Character spans as distinct (first token, last token) pairs, without those that hold no token."""
    starts, ends = np.array(list(spans)).reshape(-1, 2).T
    firsts = np.searchsorted(question.offsets[:, 1], starts, side="right")
    lasts = np.searchsorted(question.offsets[:, 0], ends, side="left") - 1
    pairs = np.column_stack([firsts, lasts]).tolist()
    return list(dict.fromkeys((first, last) for first, last in pairs if first <= last))


def training_windows(question: Question, windower: Windower, every_occurrence: bool, limit: int) -> list[Window]:
    """At most `limit` labelled windows: one that holds the first labelled answer, and those nearest to it."""
    example, windows = question.example, question.windows
    spans = token_spans(question, occurrences(example) if every_occurrence else example.spans[:1])
    if example.spans and not spans:
        raise UserError(f"{example.where}: the answer holds nothing that the model's tokenizer can read")
    if not spans:
        return windows[:limit]

    room = windower.room(question)
    spans = [(first, min(last, first + room - 1)) for first, last in spans]  # no window holds a longer answer

    def inside(window: Window, first: int, last: int) -> bool:
        return window.first_token <= first and last < window.first_token + window.context_length

    first, last = spans[0]
    home = next((window for window in windows if inside(window, first, last)), None)
    if home is None:  # an answer longer than the overlap can fall between two windows
        home = windower.window(question, max(0, first - (room - (last - first + 1)) // 2))
        windows = [*windows, home]
    kept = sorted(windows, key=lambda window: abs(window.first_token - home.first_token))[:limit]
    for window in kept:
        shift = window.context_start - window.first_token
        window.answers = [(first + shift, last + shift) for first, last in spans if inside(window, first, last)]
    return sorted(kept, key=lambda window: window.first_token)
