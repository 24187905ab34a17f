"""One question about one context: what every reader yields and every script consumes."""

from dataclasses import dataclass
from typing import Any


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

    @property
    def where(self) -> str:
        return f"{self.source}: question {self.id!r}" if self.source else f"question {self.id!r}"

    def to_record(self) -> dict[str, Any]:
        """The project's own JSON Lines record, which is the Hub's SQuAD schema."""
        record: dict[str, Any] = {"id": self.id, "question": self.question, "context": self.context}
        if self.answers is not None:
            record["answers"] = {
                "text": [self.context[start:end] for start, end in self.spans],
                "answer_start": [start for start, _ in self.spans],
            }
        return record
