"""A person's work in an earlier sheet, and how it is carried into the new one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from qa_utils.data import tables
from qa_utils.data.document_files import name_in_sheet
from qa_utils.data.documents import Document
from qa_utils.data.formats import read_records
from qa_utils.data.placing import place_label
from qa_utils.data.sheet_labels import describe, is_edited, label_of, means_none
from qa_utils.data.sheets import COLUMNS, NONE, Row, Written, group_cells, question_key, text_digest, unescape
from qa_utils.data.values import readings, value_of
from qa_utils.errors import UserError

CHANGED = "changed: the document's text is not what it was when this row was written"
MISSING = "missing: the document is no longer at this path"
UNCHECKED = "edited, not checked"
BY_USER = 0  # as a count of rows, which no cell has: the row stays a correction even if its mark is taken away


@dataclass
class Corrections:
    own_columns: dict[str, str] = field(default_factory=dict)
    """The header of each column that the user added, by `column_key`."""
    cells: dict[str, dict[str, list[Row]]] = field(default_factory=dict)
    """By document and question, the cells that hold any of the user's work."""
    moved: dict[str, str] = field(default_factory=dict)
    """The new name of each document that was found elsewhere."""

    @classmethod
    def read(cls, sheet: Path, encoding: str) -> "Corrections":
        if not sheet.exists() or not sheet.stat().st_size:
            return cls()
        rows, own_columns = [], dict[str, str]()
        try:
            for place, record in read_records(str(sheet.absolute()), encoding, {"question"}):
                for header in _checked_header(place, record):
                    if tables.column_key(header) not in ("", *COLUMNS):
                        own_columns.setdefault(tables.column_key(header), unescape(header))
                row = Row.read(place, record)
                if "checked" not in row.cells and row["answer"]:  # a label, which the new column would unmake
                    row = row.with_cells(checked="x")
                if row.document:
                    row = row.with_cells(document=name_in_sheet(sheet.parent / row.document, sheet))
                rows.append(row)
        except UserError as error:
            raise UserError(f"{sheet} exists and cannot be updated, so it is left as it is: {error}") from error
        corrections = cls(own_columns)
        for name, cells in group_cells(rows).items():
            for question, cell in cells.items():
                if is_corrected(cell) or any(row[column] for row in cell for column in own_columns):
                    corrections.cells.setdefault(name, {})[question] = cell
        return corrections

    def missing(self, sheet: Path) -> list[str]:
        return [name for name in self.cells if name and not (sheet.parent / name).exists()]

    def follow_moves(self, sheet: Path, fingerprints: Sequence[tuple[str, str]]) -> None:
        """Give the rows of a missing document to one that has the same text and no such rows of its own."""
        candidates: dict[str, list[str]] = {}
        for name, fingerprint in fingerprints:
            if fingerprint and name not in self.cells:
                candidates.setdefault(fingerprint, []).append(name)
        for old in self.missing(sheet):
            written = (row.written for cell in self.cells[old].values() for row in cell)
            names = next((candidates[each.document] for each in written if each and candidates.get(each.document)), [])
            if names:
                new = next((name for name in names if Path(name).name == Path(old).name), names[0])
                names.remove(new)
                self.moved[old] = new
                cells = self.cells.pop(old).items()
                self.cells[new] = {key: [row.with_cells(document=new) for row in cell] for key, cell in cells}

    def merge(self, name: str, document: Document, fresh: Sequence[list[Row]]) -> list[list[Row]]:
        """A document's cells: each corrected one as it was, and the others with the model's new answers."""
        earlier, cells = dict(self.cells.get(name, {})), []
        for rows in fresh:
            old = earlier.pop(question_key(rows[0]["question"]), [])
            cells.append(_kept(old, document) if is_corrected(old) else self._with_notes(rows, old))
        return cells + [_kept(old, document) for old in earlier.values()]

    def left_over(self, sheet: Path, names: set[str]) -> Iterator[tuple[str, list[list[Row]]]]:
        """The cells of documents that this job did not read."""
        missing = set(self.missing(sheet))
        for name, cells in self.cells.items():
            if name not in names:
                status = MISSING if name in missing else ""
                yield name, [[_with_status(row, status) for row in cell] for cell in cells.values()]

    def unchecked(self) -> list[str]:
        cells = (cell for cells in self.cells.values() for cell in cells.values())
        return [describe(row) for cell in cells for row in cell if _awaits_mark(row, cell)]

    def _with_notes(self, rows: list[Row], old: Sequence[Row]) -> list[Row]:
        """The user's columns stay with their answer or, if that is gone, go to the cell's first row."""
        answers = [text_digest(row["answer"]) for row in rows]
        notes: dict[tuple[int, str], list[str]] = {}
        for row in old:
            answer = text_digest(row["answer"])
            index = answers.index(answer) if answer in answers else 0
            for column in self.own_columns:
                if row[column]:
                    notes.setdefault((index, column), []).append(row[column])
        rows = list(rows)
        for (index, column), texts in notes.items():
            rows[index] = Row({**rows[index].cells, column: "; ".join(dict.fromkeys(texts))})
        return rows


def _checked_header(place: str, record: object) -> Sequence[str]:
    """Refuse a row that could not be written back whole."""
    if not isinstance(record, tables.Row) or not {"document", "question", "answer"} <= record.keys():
        raise UserError("it is no table with a document, a question and an answer column")
    if faults := [fault for name, fault in record.faults.items() if name]:
        raise UserError(f"{place}: {faults[0]}")
    if any(cell.strip() and not name.strip() for name, cell in zip(record.header, record.cells, strict=False)):
        raise UserError(f"{place}: a cell lies in a column without a name; name the column")
    return record.header


def is_corrected(cell: Sequence[Row]) -> bool:
    """Whether a person checked, edited, added or deleted any of a cell's rows."""
    return any(row["checked"] or is_edited(row) or (row.written and row.written.rows != len(cell)) for row in cell)


def _awaits_mark(row: Row, cell: Sequence[Row]) -> bool:
    """An edited row without a mark, or what is left of an unchecked cell whose other rows were deleted."""
    was_reshaped = row.written and (row.written.rows == BY_USER or row.written.rows > len(cell))
    return not row["checked"] and bool(is_edited(row) or (was_reshaped and not any(each.mark for each in cell)))


def _kept(cell: Sequence[Row], document: Document) -> list[Row]:
    rows = []
    for row in cell:
        is_stale = document.text and row.written and row.written.document not in ("", document.fingerprint)
        if row.mark and document.text and label_of(row) and (is_stale or is_edited(row)):
            row = _placed(row, document)
        else:
            row = row.with_cells(status=document.status)
        if any(each.mark for each in cell):
            row = row.with_cells(review="")
        if _awaits_mark(row, cell):
            row = row.with_cells(review=UNCHECKED)
        rows.append(row.with_cells(status=CHANGED, review="first") if is_stale else row)
    return rows


def _with_status(row: Row, status: str) -> Row:
    return row.with_cells(status=status) if status or row["status"] == MISSING else row


def _placed(row: Row, document: Document) -> Row:
    """Bring the other columns in line with a corrected answer. What the user typed stays as it is."""
    cells = {"score": "", "start": "", "end": "", "page": "", "evidence": "", "status": document.status}
    value = NONE
    if not means_none(row, document.text):
        value = value_of(label_of(row))
        try:
            start, end = place_label(label_of(row), document.text, row.span)[0]
        except UserError as error:
            cells["status"] = f"not placed: {error}"
        else:
            cells |= document.source_of((start, end))
            if len(readings(label_of(row))) != 1:  # the document settles a spelling, or an ambiguous date
                value = value_of(document.text[start:end])
            if row.span and start < row.span[1] and row.span[0] < end:  # other offsets would pick an occurrence unasked
                cells |= {"start": str(start), "end": str(end)}
    if not (row["value"] and row.is_changed("value")):
        read_in = row.written.document if row.written else document.fingerprint
        written = Written(read_in, text_digest(row["answer"]), text_digest(value), rows=BY_USER)
        cells |= {"value": value, "fingerprint": str(written)}
    return row.with_cells(**cells)
