"""A sheet's rows: what they say, which of them a person has checked or edited, and how they are written as CSV."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qa_utils.data.layouts import Record
from qa_utils.data.tables import column_key
from qa_utils.files import digest

NONE = "NONE"
SHEET_SUFFIXES = (".xlsx", ".csv")
COLUMNS = (
    "document",
    "question",
    "answer",
    "checked",
    "review",
    "value",
    "score",
    "page",
    "evidence",
    "status",
    "start",
    "end",
    "fingerprint",
)
# Spreadsheets write a ticked box as their language's TRUE.
MARKS = {"x", "y", "yes", "ok", "checked", "done", "correct", "1", "✓", "✔", "✅", "☑", "☒", "×"}
MARKS |= {"true", "wahr", "vrai", "verdadero", "ja", "oui", "si", "sí"}
NON_MARKS = {"", "n", "no", "wrong", "0", "-", "☐", "false", "falsch", "faux", "falso", "nein", "non"}
FORMULA_START = re.compile(r"'*\s*[=+\-@]")
FINGERPRINT = re.compile(r"d(\w*)-(\w{6})-(\w{6})-(\d{1,6})")


@dataclass(frozen=True, slots=True)
class Row:
    """The text under each column. A column that the sheet lacks reads as empty."""

    cells: Mapping[str, str]
    place: str = ""

    @classmethod
    def read(cls, place: str, record: Mapping[str, Any]) -> "Row":
        return cls({name: unescape(_as_text(value)) for name, value in record.items() if name}, place)

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "").strip()

    def with_cells(self, **cells: str) -> "Row":
        return Row({**self.cells, **cells}, self.place)

    @property
    def document(self) -> str:
        return self["document"].replace("\\", "/")

    @property
    def span(self) -> tuple[int, int] | None:
        offsets = [re.fullmatch(r"(\d{1,9})(?:[.,]0+)?", self[column]) for column in ("start", "end")]
        return (int(offsets[0][1]), int(offsets[1][1])) if offsets[0] and offsets[1] else None

    @property
    def mark(self) -> bool | None:
        """Whether the row is checked; None if its `checked` says something else, such as "?"."""
        mark = self["checked"].casefold().removesuffix("\ufe0f").removesuffix(".0")
        return mark in MARKS if mark in MARKS or mark in NON_MARKS else None

    @property
    def written(self) -> "Written | None":
        """What extraction wrote in this row; None for a row that a person added."""
        match = FINGERPRINT.fullmatch(self["fingerprint"])
        return Written(match[1], match[2], match[3], int(match[4])) if match else None

    def is_changed(self, column: str) -> bool:
        """Whether `answer` or `value` differs from what extraction wrote."""
        return self.written is None or getattr(self.written, column) != text_digest(self[column])


@dataclass(frozen=True)
class Written:
    """The `fingerprint` column. It travels with its row, so it survives sorting, filtering and saving as CSV."""

    document: str  # the fingerprint of the document's text
    answer: str
    value: str
    rows: int  # of the row's cell

    def __str__(self) -> str:
        return f"d{self.document}-{self.answer}-{self.value}-{self.rows}"  # no spreadsheet takes this for a number


def text_digest(text: str) -> str:
    return digest([" ".join(text.lstrip("' ").split())])[:6]


def question_key(question: str) -> str:
    return " ".join(question.casefold().split())


def is_sheet(columns: Collection[str], context_columns: Collection[str]) -> bool:
    """A sheet names documents in place of holding contexts. One that extraction wrote may gain any other column."""
    return "document" in columns and ("fingerprint" in columns or not set(columns) & set(context_columns))


def sheet_rows(
    records: Iterable[tuple[str, Record]], question_column: str | None, answer_column: str | None
) -> Iterator[Row]:
    """The rows of a table whose questions and answers may stand under other names."""
    question = [column_key(question_column or "question"), "question", "query"]
    answer = [column_key(answer_column or "answer"), "answer", "answers", "answer_text"]
    for place, record in records:
        roles = {
            role: next((record[name] for name in names if name in record), "")
            for role, names in (("question", question), ("answer", answer))
        }
        yield Row.read(place, record | roles)


def group_cells(rows: Iterable[Row]) -> dict[str, dict[str, list[Row]]]:
    """The rows by document and by `question_key`, in the order of their first appearance."""
    documents: dict[str, dict[str, list[Row]]] = {}
    for row in rows:
        document = row.document.removeprefix("./")
        documents.setdefault(document, {}).setdefault(question_key(row["question"]), []).append(row)
    return documents


def write_csv(path: Path, rows: Iterable[Row], own_columns: Mapping[str, str]) -> None:
    # Without the byte order mark, Excel does not read the file as UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(_escaped([*COLUMNS, *own_columns.values()]))
        writer.writerows(_escaped(row.cells.get(column, "") for column in (*COLUMNS, *own_columns)) for row in rows)


def _escaped(cells: Iterable[str]) -> Iterator[str]:
    """An apostrophe stops a spreadsheet from running a cell as a formula. A negative number needs none."""
    for cell in cells:
        is_formula = FORMULA_START.match(cell) and not re.fullmatch(r"-\d+(\.\d+)?", cell)
        yield f"'{cell}" if is_formula else cell


def unescape(cell: str) -> str:
    return cell.removeprefix("'") if FORMULA_START.match(cell) else cell


def _as_text(value: Any) -> str:
    return "" if value is None or value != value else str(value)  # only NaN differs from itself
