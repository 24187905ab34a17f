"""One question about one context: what every reader yields and every script consumes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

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
    def document_length(self) -> int:
        """The characters of the context or, if it joins several documents, of the first that is not blank."""
        documents = (self.context[a : b - 1] for a, b in pairwise([0, *self.breaks, len(self.context) + 1]))
        return next((len(text) for text in documents if text and not text.isspace()), 0)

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
