"""Which sentences of a context augmentation may change, and where the answers stand afterwards."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from qa_utils.data.examples import Example
from qa_utils.data.text import sentence_spans, whole_occurrences


@dataclass(frozen=True)
class Draft:
    """One copy of a context for the questions that share it: where it may change, and what now stands there."""

    examples: list[Example]
    spans: list[tuple[int, int]]
    sentences: list[str]
    copy: int


def answer_texts(example: Example) -> set[str]:
    """Training counts every occurrence of an answer, so a copy must neither lose one nor gain one."""
    return {example.context[start:end] for start, end in example.spans} | set(example.answers or ())


def make_drafts(examples: Sequence[Example], copies: int) -> Iterator[Draft]:
    """Questions go on sharing their context, unless between them their answers hold every sentence."""
    by_context = defaultdict(list)
    for example in examples:
        by_context[example.context].append(example)
    for context, group in by_context.items():
        spans = [(start, end) for start, end in sentence_spans(context) if len(context[start:end].split()) > 1]
        starts, ends = [start for start, _ in spans], [end for _, end in spans]
        by_held = defaultdict(list)
        for example in group:
            found = [span for text in answer_texts(example) for span in whole_occurrences(context, text)]
            found += example.spans
            touched = (range(bisect_right(ends, start), bisect_left(starts, end)) for start, end in found)
            by_held[frozenset().union(*touched)].append(example)
        all_held = frozenset().union(*by_held)
        for held, sharing in ({all_held: group} if len(all_held) < len(spans) else by_held).items():
            if free := [span for index, span in enumerate(spans) if index not in held]:
                sentences = [context[start:end] for start, end in free]
                yield from (Draft(sharing, free, sentences, copy) for copy in range(1, copies + 1))


def assemble(draft: Draft) -> Iterator[Example]:
    """The draft's questions on its new context, with their offsets moved and checked."""
    context = draft.examples[0].context
    answers = {text for example in draft.examples for text in answer_texts(example)}
    pieces, growth, ends = [], [], [0]
    for (start, end), sentence in zip(draft.spans, draft.sentences, strict=True):
        if any(any(whole_occurrences(sentence, answer)) for answer in answers):
            sentence = context[start:end]
        pieces += [context[ends[-1] : start], sentence]
        growth.append(len(sentence) - (end - start))
        ends.append(end)
    new_context, shifts = "".join(pieces) + context[ends[-1] :], [0, *accumulate(growth)]
    for example in draft.examples:
        spans = []
        for start, end in example.spans:
            shift = shifts[bisect_right(ends, start) - 1]
            if new_context[start + shift : end + shift] != context[start:end]:
                raise RuntimeError(f"{example.where}: augmentation moved the answer")
            spans.append((start + shift, end + shift))
        yield replace(example, context=new_context, spans=tuple(spans))
