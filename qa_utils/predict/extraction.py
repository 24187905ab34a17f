"""Questions asked of documents, and the answers as a sheet's rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qa_utils.data.documents import Document, read_document
from qa_utils.data.examples import Example
from qa_utils.data.sheets import NONE, Row, Written, text_digest
from qa_utils.data.values import value_of
from qa_utils.errors import UserError

if TYPE_CHECKING:
    from qa_utils.predict.answers import Answer
    from qa_utils.predict.mixture import Mixture

# Short documents are answered together, to fill the model's batches. A stopped job loses one such group at most.
GROUP_CELLS, GROUP_CHARACTERS = 128, 200_000
REVIEW_FIRST, ACCEPT_FROM = 0.5, 0.9  # scores


@dataclass(frozen=True)
class Cell:
    question: str
    score: float  # the probability that the first answer, or having none, is right
    answers: Sequence[tuple[int, int, float]]  # start, end and score; best first
    likeliest: tuple[int, int] | None  # without answers: the place that came closest


@dataclass(frozen=True)
class Answered:
    path: Path
    document: Document  # of a file that could not be read: no text, and the cause as its status
    cells: list[Cell]


def answer_documents(
    mixture: "Mixture", paths: Iterable[Path], questions: Sequence[str], encoding: str
) -> Iterator[Answered]:
    """Read and answer a few documents at a time, in order."""
    group: list[tuple[Path, Document]] = []
    for path in paths:
        try:
            group.append((path, read_document(path, encoding)))
        except UserError as error:
            group.append((path, Document("", status=str(error))))
        characters = sum(len(document.text) for _, document in group)
        if len(group) * len(questions) >= GROUP_CELLS or characters >= GROUP_CHARACTERS:
            yield from _answer_group(mixture, group, questions)
            group = []
    yield from _answer_group(mixture, group, questions)


def _answer_group(
    mixture: "Mixture", group: Sequence[tuple[Path, Document]], questions: Sequence[str]
) -> Iterator[Answered]:
    examples = [
        Example(f"{number} of {path}", question, document.text, is_cell=True)
        for path, document in group
        if document.text
        for number, question in enumerate(questions, 1)
    ]
    answers = iter(mixture.answer(examples) if examples else [])
    for path, document in group:
        if document.text:
            yield Answered(path, document, [_cell(question, next(answers)) for question in questions])
        else:
            yield Answered(path, document, [Cell(question, 0.0, [], None) for question in questions])


def _cell(question: str, answer: "Answer") -> Cell:
    answers = [(int(span.start), int(span.end), float(span.score)) for span in answer.listed]
    likeliest = next(((int(span.start), int(span.end)) for span in answer.n_best if span.answer), None)
    return Cell(question, float(answer.score), answers, None if answers else likeliest)


def review_of(score: float, accept_from: float) -> str:
    """How soon a person should look at a cell. In this spelling, the words sort by urgency."""
    if score >= accept_from:
        return ""
    return "first" if score < REVIEW_FIRST else "next"


def cell_rows(name: str, document: Document, cell: Cell, accept_from: float) -> list[Row]:
    """A row for each answer, or one for none. All have the cell's `review`, so that a filter shows whole cells."""
    rows = []
    for start, end, score in cell.answers:
        answer = document.text[start:end]
        found = {"answer": answer, "value": value_of(answer), "score": f"{score:.3f}"}
        rows.append(found | {"start": str(start), "end": str(end)} | document.source_of((start, end)))
    if not rows and document.status:  # the answer may be in what was not read, so NONE could be false
        rows.append({"answer": "", "value": ""})
    elif not rows:
        rows.append({"answer": NONE, "value": NONE, "score": f"{cell.score:.3f}"})
    if cell.likeliest:
        rows[0] |= document.source_of(cell.likeliest)

    review = "first" if document.status else review_of(cell.score, accept_from)
    shared = {"document": name, "question": cell.question, "review": review, "status": document.status}
    for row in rows:
        written = Written(document.fingerprint, text_digest(row["answer"]), text_digest(row["value"]), len(rows))
        row |= shared | {"fingerprint": str(written)}
    return [Row(row) for row in rows]
