"""One HTML page that shows each answer highlighted in its document. It loads nothing, and has no script."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote

from qa_utils.data.documents import Document
from qa_utils.data.placing import place_label
from qa_utils.data.sheet_labels import accepted, label_of, means_none
from qa_utils.data.sheets import Row
from qa_utils.errors import UserError
from qa_utils.report.pages import render

MAX_PAGE_CHARACTERS = 20_000_000  # of documents' text; a browser is slow beyond it


@dataclass(frozen=True)
class Entry:
    """An answer in the list beside a document."""

    row: Row
    value: str
    span: tuple[int, int] | None
    is_answer: bool  # if not, the span is the likeliest place
    anchor: str


def write_page(
    path: Path,
    sheet_name: str,
    names: Sequence[str],
    documents: Iterable[tuple[str, Document, Sequence[Sequence[Row]]]],
) -> None:
    room = MAX_PAGE_CHARACTERS
    with path.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
        file.write(render("answers_head.html", title=sheet_name, names=names))
        for number, (name, document, cells) in enumerate(documents):
            listed = [_entries(cell, document.text, f"a{number}-{index}") for index, cell in enumerate(cells)]
            has_text = 0 < len(document.text) <= room
            room -= len(document.text) if has_text else 0
            pieces = _pieces(document.text, [entry for cell in listed for entry in cell]) if has_text else ()
            link = f"./{quote(name)}"  # no name can then be taken for a scheme, such as javascript:
            file.write(
                render(
                    "answers_document.html",
                    number=number,
                    name=name,
                    link=link,
                    document=document,
                    cells=listed,
                    pieces=pieces,
                    has_text=has_text,
                )
            )


def _entries(cell: Sequence[Row], text: str, prefix: str) -> list[Entry]:
    entries = []
    for index, (row, value) in enumerate(accepted(cell)):
        is_answer = bool(label_of(row)) and not means_none(row, text)
        quoted = label_of(row) if is_answer else row["evidence"].strip("… ")
        try:
            span = place_label(quoted, text, row.span)[0] if quoted else None
        except UserError:  # the row's status says so
            span = None
        entries.append(Entry(row, value, span, is_answer, f"{prefix}-{index}"))
    return entries


def _pieces(text: str, entries: Sequence[Entry]) -> Iterator[tuple[str, list[Entry], list[str]]]:
    """The text, cut wherever a highlight begins or ends: each piece, its highlights, and the anchors at its start."""
    placed = [(entry.span, entry) for entry in entries if entry.span]
    edges = sorted({0, len(text), *(edge for span, _ in placed for edge in span)})
    for start, end in pairwise(edges):
        covering = [(span, entry) for span, entry in placed if span[0] <= start < span[1]]
        anchors = [entry.anchor for span, entry in covering if span[0] == start]
        yield text[start:end], [entry for _, entry in covering], anchors
