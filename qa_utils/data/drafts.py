"""Which sentences of a context augmentation may change, and where the answers stand afterwards."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from qa_utils.data.answer_spans import Span
from qa_utils.data.examples import Example
from qa_utils.data.text import sentence_spans, whole_occurrences


@dataclass(frozen=True)
class Draft:
    """An augmented copy of one context, in the making."""

    examples: list[Example]  # the questions that will share the copy
    spans: list[Span]  # where the sentences that may change stand in the original context
    sentences: list[str]  # their current wording
    copy: int  # counted from 1


def answer_texts(example: Example) -> set[str]:
    """Training counts every occurrence of these texts, so a copy must neither lose one nor gain one."""
    return {example.context[start:end] for start, end in example.spans} | set(example.answers or ())


def make_drafts(examples: Sequence[Example], copies: int) -> Iterator[Draft]:
    """Questions on one context share a draft, unless their answers together leave no sentence free to change."""
    by_context = defaultdict(list)
    for example in examples:
        by_context[example.context].append(example)  # by the exact text, since they will share character offsets
    for context, group in by_context.items():
        spans = [(start, end) for start, end in sentence_spans(context) if len(context[start:end].split()) > 1]
        by_protected = defaultdict(list)
        for example in group:
            by_protected[_sentences_with_answers(example, spans)].append(example)
        all_protected = frozenset().union(*by_protected)
        groups = {all_protected: group} if len(all_protected) < len(spans) else by_protected
        for protected, questions in groups.items():
            if free := [span for index, span in enumerate(spans) if index not in protected]:
                sentences = [context[start:end] for start, end in free]
                for copy in range(1, copies + 1):
                    yield Draft(examples=questions, spans=free, sentences=sentences, copy=copy)


def _sentences_with_answers(example: Example, sentences: list[Span]) -> frozenset[int]:
    """The indices of the sentences that overlap an answer, or any other occurrence of its text."""
    occurrences = [span for text in answer_texts(example) for span in whole_occurrences(example.context, text)]
    indices: set[int] = set()
    for start, end in [*occurrences, *example.spans]:
        first = bisect_right(sentences, start, key=lambda span: span[1])
        stop = bisect_left(sentences, end, key=lambda span: span[0])
        indices.update(range(first, stop))
    return frozenset(indices)


def assemble(draft: Draft) -> Iterator[Example]:
    """The draft's questions on its new context, with their offsets moved and checked."""
    context = draft.examples[0].context
    answers = {text for example in draft.examples for text in answer_texts(example)}
    pieces, length_changes, ends = [], [], [0]
    for (start, end), sentence in zip(draft.spans, draft.sentences, strict=True):
        if any(any(whole_occurrences(sentence, answer)) for answer in answers):
            sentence = context[start:end]  # undo a rewording that adds an occurrence of an answer
        pieces += [context[ends[-1] : start], sentence]
        length_changes.append(len(sentence) - (end - start))
        ends.append(end)
    new_context, shifts = "".join(pieces) + context[ends[-1] :], [0, *accumulate(length_changes)]
    for example in draft.examples:
        spans = []
        for start, end in example.spans:
            shift = shifts[bisect_right(ends, start) - 1]
            if new_context[start + shift : end + shift] != context[start:end]:
                raise RuntimeError(f"{example.where}: augmentation moved the answer")
            spans.append((start + shift, end + shift))
        yield replace(example, context=new_context, spans=tuple(spans))
