"""Which windows a question is trained on, and where its answers stand in them."""

from collections.abc import Iterable, Sequence

import numpy as np

from qa_utils.data.answer_spans import Span
from qa_utils.data.text import whole_occurrences
from qa_utils.data.windows import Label, Question, Window, Windower
from qa_utils.errors import UserError


def occurrences(context: str, spans: Sequence[Span]) -> list[Span]:
    """The labelled spans, then every other place where one of their texts stands as whole words, in any case."""
    texts = dict.fromkeys(context[start:end].strip() for start, end in spans)
    return [*spans, *(span for text in texts for span in whole_occurrences(context, text))]


def token_spans(question: Question, spans: Iterable[Span]) -> list[Span]:
    """Character spans as distinct (first token, last token) pairs, without those that hold no token or are not read."""
    regions = question.example.regions
    read = [(start, end) for start, end in spans if any(left < end and start < right for left, right in regions)]
    starts, ends = np.array(read).reshape(-1, 2).T
    printed = np.flatnonzero(question.offsets[:, 0] < question.offsets[:, 1])
    firsts = np.searchsorted(question.offsets[printed, 1], starts, side="right")
    lasts = np.searchsorted(question.offsets[printed, 0], ends, side="left") - 1
    pairs = np.column_stack([firsts, lasts]).tolist()
    return list(dict.fromkeys((printed.item(first), printed.item(last)) for first, last in pairs if first <= last))


def training_windows(question: Question, windower: Windower, every_occurrence: bool, limit: int) -> list[Window]:
    """At most `limit` labelled windows: those that hold the marked answers, and those nearest to the first."""
    example, windows, room = question.example, list(question.windows), windower.room(question)
    labels = _labels(question, every_occurrence)
    if not labels:
        return windows[:limit]
    if not (example.is_cell and every_occurrence):  # only a cell's answer can run from one window into the next
        labels = [(first, min(last, first + room - 1), group, is_marked) for first, last, group, is_marked in labels]

    needed: list[Window] = []
    first_of_each_group = {group: (first, last) for first, last, group, is_marked in reversed(labels) if is_marked}
    for first, last in reversed(first_of_each_group.values()):
        for start, end in [(first, last)] if last - first < room else [(first, first), (last, last)]:
            home = next((window for window in windows if _holds(window, start, end)), None)
            if home is None:  # an answer longer than the overlap can fall between two windows
                begin, stop = next(region for region in question.context.regions if start < region[1])
                home = windower.window(question, max(begin, start - (room - (end - start + 1)) // 2), stop)
                windows.append(home)
            needed.append(home)
    nearest = sorted(windows, key=lambda window: abs(window.first_token - needed[0].first_token))
    kept = list(dict.fromkeys([*needed, *nearest]))[: max(limit, len(set(needed)))]

    for window in kept:
        shift, answers = window.context_start - window.first_token, []
        for first, last, group, is_marked in labels:
            if _holds(window, first, last):
                answers.append(Label(first + shift, last + shift, group, is_marked))
            elif last - first >= room and is_marked and _holds(window, first, first):
                answers.append(Label(first + shift, None, group))
            elif last - first >= room and is_marked and _holds(window, last, last):
                answers.append(Label(None, last + shift, group))
        window.answers = answers
    return sorted(kept, key=lambda window: window.first_token)


def _labels(question: Question, every_occurrence: bool) -> list[tuple[int, int, int, bool]]:
    """First token, last token, group and whether the label marks that very place."""
    example = question.example
    if every_occurrence:
        groups = [occurrences(example.context, spans) for spans in example.answer_groups]
        marked = set(token_spans(question, example.marked_spans))
    else:
        groups = [example.marked_spans[:1]]
        marked = set(token_spans(question, groups[0]))
    if example.spans and not marked:
        raise UserError(f"{example.where}: the answer holds nothing that the model's tokenizer can read")
    return [
        (first, last, group, (first, last) in marked)
        for group, spans in enumerate(groups)
        for first, last in token_spans(question, spans)
    ]


def _holds(window: Window, first: int, last: int) -> bool:
    return window.first_token <= first and last < window.first_token + window.context_length
