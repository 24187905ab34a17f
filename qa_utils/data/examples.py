"""One question about one context: what every reader yields and every script consumes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from qa_utils.data.text import canonical
from qa_utils.errors import UserError

MAX_CONTEXT_CHARACTERS = 2_000_000
COPY_MARK = "~aug-"  # in the id of an augmented copy, after the id of its original


@dataclass(frozen=True, slots=True)
class Example:
    id: str
    question: str
    context: str
    answers: tuple[str, ...] | None = None
    """Gold texts, for scoring. None: not labelled. Empty: labelled as unanswerable."""
    spans: tuple[tuple[int, int], ...] = ()
    """Where the answers stand in the context, for training: character offsets, end exclusive."""
    domain: str | None = None
    source: str = ""
    """The file that the question came from, for error messages."""
    breaks: tuple[int, ...] = ()
    """Where each further document begins, when `context` joins several. No window or answer crosses a break."""
    is_cell: bool = False
    """A document and a question, as in a sheet: `spans` is then a list of answers, not alternatives."""
    passages: tuple[tuple[int, int], ...] = ()
    """The parts of a long context that were selected for reading. Empty: all of it."""

    @classmethod
    def asked(cls, question: str, contexts: Sequence[str], id: str = "0") -> "Example":
        """A question that a user gave directly, under the reader's limits."""
        context = valid_text("\n".join(contexts), f"context of question {id}")
        if not valid_text(question, f"text of question {id}").strip():
            raise UserError(f"question {id} is empty")
        if len(context) > MAX_CONTEXT_CHARACTERS:
            raise UserError(
                f"question {id}: the context has {len(context):,} characters; the limit is {MAX_CONTEXT_CHARACTERS:,}"
            )
        return cls(id, question, context, breaks=tuple(accumulate(len(text) + 1 for text in contexts[:-1])))

    @property
    def where(self) -> str:
        return f"{self.source}: question {self.id!r}" if self.source else f"question {self.id!r}"

    @property
    def documents(self) -> tuple[tuple[int, int], ...]:
        """Where each of the documents that the context joins stands in it."""
        return tuple((start, stop - 1) for start, stop in pairwise([0, *self.breaks, len(self.context) + 1]))

    @property
    def regions(self) -> tuple[tuple[int, int], ...]:
        """The parts of the context that are read. No window or answer runs from one into the next."""
        return self.passages or self.documents

    @property
    def answer_groups(self) -> list[list[tuple[int, int]]]:
        """The labelled spans of each answer that a model should give: one answer, or each of a cell's list."""
        groups = defaultdict(list)
        for start, end in self.spans:
            groups[canonical(self.context[start:end]) if self.is_cell else ""].append((start, end))
        return list(groups.values())

    @property
    def marked_spans(self) -> list[tuple[int, int]]:
        """The places that the label points to. Where a cell's answer stands several times, that is the first."""
        return [min(group) for group in self.answer_groups] if self.is_cell else list(self.spans)

    def to_record(self) -> dict[str, Any]:
        """The project's own JSON Lines record, which is the Hub's SQuAD schema."""
        record: dict[str, Any] = {"id": self.id, "question": self.question, "context": self.context}
        if self.answers is not None:
            record["answers"] = {
                "text": [self.context[start:end] for start, end in self.spans],
                "answer_start": [start for start, _ in self.spans],
            }
        return record


def valid_text(text: str, role: str) -> str:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise UserError(f"the {role} holds half of a surrogate pair, which is not valid Unicode")
    return text
