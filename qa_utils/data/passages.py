"""Which passages of a long context are read: a lexical search, taught by the labels."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from qa_utils.data.answer_spans import Span
from qa_utils.data.examples import Example
from qa_utils.data.text import canonical, sentence_spans

PASSAGE = 1200  # characters: about one window, with room to spare for the question
LONGEST_SENTENCE = 600  # characters; longer ones, such as tables, are ranked in pieces
OPENING = 1800  # characters that fill a first window
TAUGHT_PASSAGES = 3
# A question's own words are a weak guide. How much of a context is read for it: a share, and the most passages.
UNTAUGHT_READING = (0.7, 25)
UNTAUGHT_CELL_READING = (0.4, 10)  # a first sheet has many cells, and is there to be corrected
FEWEST_UNTAUGHT = 4  # passages
TAUGHT_TERMS = 60  # of a question
FEWEST_TEACHING_DOCUMENTS = 2  # one answer's words say little about the next document
# The first six letters of a word serve as its stem. Scripts without spaces get a term for each character.
TERM = re.compile(r"([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff])|(\w{1,6})[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]*")


def terms(text: str) -> set[str]:
    """A text's word stems, and the pairs of neighbouring ones."""
    stems = [character or stem for character, stem in TERM.findall(text.casefold())]
    return {*stems, *map(" ".join, pairwise(stems))}


class SentenceIndex:
    """A context's sentences, and the terms in each."""

    def __init__(self, context: str) -> None:
        spans = list(_sentence_pieces(context))
        self.starts, self.ends = np.array(spans, int).reshape(-1, 2).T
        self.holders = defaultdict(list)
        for number, (start, end) in enumerate(spans):
            for term in terms(context[start:end]):
                self.holders[term].append(number)
        lengths = self.ends - self.starts
        self.length_norms = 1 + 0.3 * lengths / max(1, lengths.sum() / max(1, len(spans)))

    def scores(self, weights: dict[str, float]) -> np.ndarray:
        """BM25 with each term counted once in a sentence."""
        scores = np.zeros(len(self.starts))
        for term, weight in weights.items():
            if holders := self.holders.get(term):
                scores[holders] += weight * math.log(1 + len(scores) / len(holders))
        return scores / self.length_norms

    def passage(self, span: Span) -> Span:
        """Whole sentences around a span. More follow than precede it, because a clause often goes on."""
        spare = max(0, PASSAGE - (span[1] - span[0]))
        first = np.searchsorted(self.starts, span[0] - spare // 3)
        start = min([span[0], *self.starts[first : first + 1].tolist()])
        last = np.searchsorted(self.ends, start + PASSAGE, side="right") - 1
        return start, max([span[1], *self.ends[last : last + 1].tolist()])


def _sentence_pieces(context: str) -> Iterable[Span]:
    piece = re.compile(rf"\S.{{0,{LONGEST_SENTENCE}}}(?<=\S)(?!\S)|\S{{1,{LONGEST_SENTENCE}}}", re.DOTALL)
    for first, stop in sentence_spans(context):
        yield from (match.span() for match in piece.finditer(context, first, stop))


@lru_cache(maxsize=2)  # all questions about a document come together
def _index(context: str) -> SentenceIndex:
    return SentenceIndex(context)


@dataclass(frozen=True)
class Profile:
    """What the labels taught about one question."""

    terms: dict[str, float]  # the share of the documents whose answers hold each term
    opening_share: float  # the share of the documents with an answer in their first passage
    answer_characters: int  # of its longest answer


def teach(cells: Sequence[Example]) -> Profile | None:
    """From one question's labelled cells. None if too few have an answer."""
    answered = [cell for cell in cells if cell.spans]
    if len(answered) < FEWEST_TEACHING_DOCUMENTS:
        return None
    counts = Counter(term for cell in answered for term in _answer_terms(cell))
    common = sorted(counts, key=lambda term: (-counts[term], term))[:TAUGHT_TERMS]
    return Profile(
        terms={term: counts[term] / len(answered) for term in common if counts[term] > 1},
        opening_share=sum(min(cell.spans)[1] <= PASSAGE for cell in answered) / len(answered),
        answer_characters=max(end - start for cell in answered for start, end in cell.spans),
    )


def _answer_terms(cell: Example) -> set[str]:
    """The words of the answers and just around them: a name or a date is found by what stands beside it."""
    return set().union(*(terms(cell.context[max(0, start - 60) : end + 30]) for start, end in cell.marked_spans))


@dataclass
class Selector:
    profiles: dict[str, Profile] = field(default_factory=dict)  # by the canonical text of a question

    def add(self, profiles: dict[str, Profile]) -> None:
        """Where two domains have the same question, it is searched for in the ways of both."""
        for question, new in profiles.items():
            old = self.profiles.get(question, new)
            self.profiles[question] = Profile(
                terms=dict(Counter(old.terms) | Counter(new.terms)),
                opening_share=max(old.opening_share, new.opening_share),
                answer_characters=max(old.answer_characters, new.answer_characters),
            )

    def select(self, example: Example) -> Example:
        """The example with its `passages` set, unless all of it is to be read."""
        return _with_passages(example, self.profiles.get(canonical(example.question)))

    def learn(self, examples: Sequence[Example], include_answers: bool = True) -> list[Example]:
        """Learn from the cells among training examples. Returns the examples, with the passages to train on."""
        by_question = defaultdict(list)
        for example in examples:
            if example.is_cell:
                by_question[canonical(example.question)].append(example)
        for question, cells in by_question.items():
            if profile := teach(cells):
                self.add({question: profile})

        def for_training(cell: Example) -> Example:
            # A cell must not teach its own search, or training would see easier passages than answering does.
            others = [other for other in by_question[canonical(cell.question)] if other.context != cell.context]
            return _with_passages(cell, teach(others[:50]), needed=cell.marked_spans if include_answers else ())

        return [for_training(example) if example.is_cell else example for example in examples]


def _with_passages(example: Example, profile: Profile | None, needed: Sequence[Span] = ()) -> Example:
    """Each document is searched on its own, so that their order and number change nothing."""
    if example.passages:
        return example
    passages = tuple(
        (first + start, first + end)
        for first, stop in example.documents
        for start, end in _search(example.context[first:stop], example, profile, needed)
    )
    return example if passages == example.documents else replace(example, passages=passages)


def _search(text: str, example: Example, profile: Profile | None, needed: Sequence[Span]) -> list[Span]:
    if profile is None:
        share, most = UNTAUGHT_CELL_READING if example.is_cell else UNTAUGHT_READING
        budget = int(np.clip(share * len(text), FEWEST_UNTAUGHT * PASSAGE, most * PASSAGE))
    elif profile.opening_share > 0.9:
        budget = (TAUGHT_PASSAGES - 1) * PASSAGE
    else:
        budget = TAUGHT_PASSAGES * PASSAGE
    if len(text) <= budget + PASSAGE or not len((index := _index(text)).starts):
        return [(0, len(text))]
    chosen: list[Span] = []

    def read(start: int, end: int) -> None:
        chosen[:] = _merged([*chosen, index.passage((max(0, start), min(end, len(text))))], text)

    def is_read(start: int, end: int) -> bool:
        return any(first <= start and end <= stop for first, stop in chosen)

    if not example.is_cell:  # the gate must find the first window that it was trained on
        read(0, int(index.ends[np.searchsorted(index.ends[:-1], OPENING)]))
    elif profile is None or profile.opening_share > 0.3:
        read(0, int(index.ends[0]))
    for span in needed:
        if not is_read(*span):
            read(*span)

    weights = Counter(dict.fromkeys(terms(example.question), 0.5 if profile else 1.0))
    weights.update(profile.terms if profile else {})
    scores = index.scores({term: weight / len(term.split()) for term, weight in sorted(weights.items())})
    # An answer that is longer than a passage may run on from the best sentence in either direction.
    margin = profile.answer_characters if profile and profile.answer_characters > PASSAGE else 0
    for sentence in np.argsort(-scores, kind="stable").tolist():
        if sum(end - start for start, end in chosen) > budget - PASSAGE / 2:
            break
        start, end = int(index.starts[sentence]) - margin, int(index.ends[sentence]) + margin
        if not is_read(start, end):
            read(start, end)
        margin = 0
    return chosen


def _merged(spans: list[Span], text: str) -> list[Span]:
    """Join passages that overlap, or that only spaces keep apart."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and not text[merged[-1][1] : start].strip():
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged
