"""From a corrected sheet to an example for each labelled cell. docs/extracting.md states the rules."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from qa_utils.cli import log
from qa_utils.data.answer_spans import Span
from qa_utils.data.documents import Document, read_document
from qa_utils.data.examples import Example
from qa_utils.data.placing import is_same_value, place_label
from qa_utils.data.sheets import NONE, Row, group_cells, text_digest
from qa_utils.data.values import readings, value_of
from qa_utils.errors import UserError
from qa_utils.files import digest

LISTED = 50  # lines of each kind of problem


def read_sheet(source: str, rows: Iterable[Row], *, encoding: str, domain: str | None, training: bool) -> list[Example]:
    """The labelled cells, in the order of their documents and questions, so that sorting a sheet changes nothing.

    Without `training`, a sheet that has no label at all gives all its cells, to be answered.
    """
    documents = group_cells(rows)
    has_labels = any(_label_rows(cell) for cells in documents.values() for cell in cells.values())
    wants_all = not has_labels and not training
    examples: dict[str, Example] = {}
    unread, changed, problems, unchecked = [], [], [], []
    for name, cells in sorted(documents.items()):
        for row in (row for cell in cells.values() for row in cell):
            if row.mark is None:
                problems.append(f"{describe(row)}: `checked` says {row['checked']!r:.40}; put x, or leave it empty")
            elif "checked" in row.cells and not row["checked"] and is_edited(row):
                unchecked.append(describe(row))
        wanted = [cell for _, cell in sorted(cells.items()) if wants_all or _label_rows(cell)]
        problems += [f"{describe(cell[0])}: {_lack(cell[0])}" for cell in wanted if _lack(cell[0])]
        wanted = [cell for cell in wanted if not _lack(cell[0]) and all(row.mark is not None for row in cell)]
        if not wanted:
            continue
        try:
            document = read_document(Path(source).parent / name, encoding)
        except UserError as error:
            unread.append(f"{name}: {error}")
            continue
        fingerprint = document.fingerprint
        if any(row.written and row.written.document not in ("", fingerprint) for cell in wanted for row in cell):
            changed.append(name)
        for cell in wanted:
            answers, spans, faults = (None, (), []) if wants_all else _cell_labels(cell, document, training)
            problems += faults
            if wants_all or answers is not None:
                question = " ".join(cell[0]["question"].split())
                # The id follows the text, not the path, so that it survives a move. Copies of a file count once.
                id_ = digest([fingerprint, question])[:16]
                example = Example(id_, question, document.text, answers, spans, domain, source, is_cell=True)
                examples.setdefault(id_, example)

    moved = f"paths are relative to {Path(source).absolute().parent}, so move a sheet together with its documents"
    log_list(f"{source}: documents that could not be read, whose labels are left out ({moved})", unread)
    log_list(f"{source}: documents that have changed since their rows were written, so check their labels", changed)
    log_list(f"{source}: labels that could not be placed", problems)
    log_list(f"{source}: rows that were edited but not checked, and so are no labels", unchecked)
    if not examples:
        raise UserError(_why_empty(source, has_labels or wants_all, unread, problems, moved))
    log(f"{source}: {len(examples):,} of its {sum(map(len, documents.values())):,} cells are used")
    return list(examples.values())


def is_edited(row: Row) -> bool:
    """Whether a person added the row's answer or changed it. A date that a spreadsheet respelt is not changed."""
    if row.written is None:
        return bool(row["answer"] or row["value"])
    if row.is_changed("answer") and row.is_changed("value"):
        return not _respells(row["answer"], row.written.value) or not _respells(row["value"], row.written.value)
    if row.is_changed("answer"):
        return not is_same_value(row["answer"], row["value"])
    return row.is_changed("value") and bool(row["value"]) and not is_same_value(row["value"], row["answer"])


def _respells(text: str, value_digest: str) -> bool:
    return any(text_digest(str(value)) == value_digest for value in readings(text))


def log_list(title: str, lines: Sequence[str]) -> None:
    if lines:
        more = [f"and {len(lines) - LISTED:,} more"] if len(lines) > LISTED else []
        log("\n  ".join([f"{title}:", *lines[:LISTED], *more]))


def describe(row: Row) -> str:
    return f"{row.place} ({row.document}, {row['question']!r:.80})"


def _lack(row: Row) -> str:
    return next((f"its {column} is empty" for column in ("document", "question") if not row[column]), "")


def _label_rows(cell: Sequence[Row]) -> list[Row]:
    return [row for row in cell if (row.mark if "checked" in row.cells else label_of(row))]


def label_of(row: Row) -> str:
    """The row's answer or, where a person corrected the value alone, that value."""
    if not row["answer"] or (not row.is_changed("answer") and is_edited(row)):
        return row["value"] if row.is_changed("value") else ""
    return row["answer"]


def accepted(cell: Sequence[Row]) -> list[tuple[Row, str]]:
    """A cell's checked rows or, if it has none, all its rows; each with the value that it stands for."""
    rows = [row for row in cell if row.mark] or cell
    return [
        (row, value_of(label_of(row)) if is_edited(row) or row.is_changed("value") else row["value"]) for row in rows
    ]


def means_none(row: Row, text: str) -> bool:
    """A document may itself say "None", as under "Allergies", and then the offsets show it."""
    label, span = label_of(row), row.span
    return label.upper() == NONE and not (span and text[span[0] : span[1]] == label)


def _cell_labels(
    cell: Sequence[Row], document: Document, training: bool
) -> tuple[tuple[str, ...] | None, tuple[Span, ...], list[str]]:
    """The cell's answers (None if it has no usable label), their spans, and what was wrong."""
    rows, text = _label_rows(cell), document.text
    answering = [row for row in rows if not means_none(row, text)]
    if not answering:
        return (), (), []
    if len(answering) < len(rows):
        return None, (), [f"{describe(rows[0])}: the cell has both NONE and an answer; keep one"]
    spans: set[Span] = set()
    unplaced, faults = [], []
    for row in answering:
        if not label_of(row):
            faults.append(f"{describe(row)}: it is checked but empty; type the answer, or NONE")
            continue
        try:
            spans.update(place_label(label_of(row), text, row.span))
        except UserError as error:
            faults.append(f"{describe(row)}: {error}")
            unplaced.append(label_of(row))
    answers = [text[start:end] for start, end in sorted(spans)] + ([] if training else sorted(unplaced))
    return tuple(dict.fromkeys(answers)) or None, tuple(sorted(spans)), faults


def _why_empty(source: str, has_labels: bool, unread: list[str], problems: list[str], moved: str) -> str:
    if unread:
        return f"{source}: no label can be used. {unread[0]}. Its {moved}"
    if has_labels or problems:
        return f"{source}: no label can be used. {problems[0]}"
    return f"{source} has no labels: each right row needs its `answer` and, under a `checked` column, an x"
