"""A sheet as an XLSX workbook: the answers, an overview of them, and the tabs that the user added."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from qa_utils.data.sheet_labels import accepted
from qa_utils.data.sheets import COLUMNS, Row, question_key
from qa_utils.data.tables import column_key
from qa_utils.data.workbooks import MAX_CELL_CHARACTERS, MAX_ROWS, workbook_tabs
from qa_utils.errors import UserError

ANSWERS, OVERVIEW = "Answers", "Overview"
MAX_LINKS = 65_530  # Excel's limit for a tab
WIDTHS = {
    "document": 40,
    "question": 34,
    "answer": 46,
    "value": 28,
    "page": 16,
    "evidence": 70,
    "status": 28,
    "fingerprint": 40,
}
LINE_POINTS, MAX_LINES = 15, 12
REVIEW_COLOURS = {"first": "#FAD9D3", "next": "#FFF2CC"}
NUMBER = re.compile(r"0|-?[1-9]\d{0,14}|-?(0|[1-9]\d{0,8})\.\d{0,5}[1-9]")  # those that read back as they were written


def write_workbook(
    path: Path,
    documents: Iterable[tuple[str, Sequence[Sequence[Row]]]],
    questions: Sequence[str],
    own_columns: Mapping[str, str],
    earlier: Path,
) -> None:
    """`documents` gives each one's name and cells. Rows go straight to disk."""
    with _new_workbook(path) as workbook:
        # In a column that is formatted as text, a typed 1/2/2020 or 007 stays as it was typed.
        text = {"num_format": "@", "valign": "top", "text_wrap": True}
        styles = {
            "text": workbook.add_format(text),
            "header": workbook.add_format(text | {"bold": True, "bg_color": "#E8ECF1"}),
            "link": workbook.add_format(text | {"font_color": "#1A5FB4", "underline": 1}),
            "number": workbook.add_format({"valign": "top", "align": "left"}),
        }
        styles |= {level: workbook.add_format(text | {"bg_color": colour}) for level, colour in REVIEW_COLOURS.items()}
        columns = [*COLUMNS, *own_columns]
        answers = _Tab(
            workbook, ANSWERS, styles, [*COLUMNS, *own_columns.values()], [WIDTHS.get(c, 11) for c in columns]
        )
        hidden = COLUMNS.index("fingerprint")
        answers.sheet.set_column(hidden, hidden, WIDTHS["fingerprint"], styles["text"], {"hidden": True})
        overview = _Tab(workbook, OVERVIEW, styles, ["document", *questions, "status"], [30] * (len(questions) + 2))
        for name, cells in documents:
            for row in (row for cell in cells for row in cell):
                answers.add(name, [_styled(row, column) for column in columns[1:]])
            by_question = {question_key(cell[0]["question"]): cell for cell in cells}
            summaries = [_summary(by_question.get(question_key(question), [])) for question in questions]
            statuses = dict.fromkeys(row["status"] for cell in cells for row in cell if row["status"])
            overview.add(name, [*summaries, ("; ".join(statuses)[:MAX_CELL_CHARACTERS], "text")])
        answers.sheet.autofilter(0, 0, answers.rows, len(columns) - 1)
        overview.sheet.autofilter(0, 0, overview.rows, len(questions) + 1)
        overview.sheet.protect(options={"autofilter": True, "format_columns": True, "format_rows": True})
        if earlier.exists() and earlier.stat().st_size:
            _copy_own_tabs(earlier, workbook)


@contextmanager
def _new_workbook(path: Path) -> Iterator[Any]:
    import xlsxwriter

    try:
        with xlsxwriter.Workbook(path, {"constant_memory": True}) as workbook:
            yield workbook
    except xlsxwriter.exceptions.XlsxFileError as error:  # it wraps a full disk in an error of its own
        raise UserError(f"cannot write the workbook in {path.parent}: {error}") from error


class _Tab:
    """A table whose first column links to the documents."""

    def __init__(self, workbook: Any, title: str, styles: dict[str, Any], header: list[str], widths: list[int]) -> None:
        self.sheet, self.styles, self.widths, self.rows = workbook.add_worksheet(title), styles, widths, 0
        self._fit_height(header)
        self.sheet.freeze_panes(1, 1)
        self.sheet.ignore_errors({"number_stored_as_text": "A:XFD"})
        for index, (name, width) in enumerate(zip(header, widths, strict=True)):
            self.sheet.set_column(index, index, width, styles["text"])
            self.sheet.write_string(0, index, name, styles["header"])

    def add(self, document: str, cells: Sequence[tuple[str, str]]) -> None:
        self.rows += 1
        if self.rows > MAX_ROWS or any(len(text) > MAX_CELL_CHARACTERS for text, _ in cells):
            raise UserError(
                f"{document}: a workbook holds {MAX_ROWS:,} rows, and {MAX_CELL_CHARACTERS:,} characters in a cell; "
                "use a .csv as --output_file"
            )
        self._fit_height([document, *(text for text, _ in cells)])
        is_linked = document and self.rows <= MAX_LINKS
        if is_linked:
            self.sheet.write_url(self.rows, 0, f"external:{quote(document)}", self.styles["link"])
        self.sheet.write_string(self.rows, 0, document, self.styles["link" if is_linked else "text"])
        for index, (text, style) in enumerate(cells, 1):
            if style == "number":
                self.sheet.write_number(self.rows, index, float(text), self.styles[style])
            elif text:
                self.sheet.write_string(self.rows, index, text, self.styles[style])

    def _fit_height(self, texts: Sequence[str]) -> None:
        """LibreOffice does not fit rows to their wrapped text on opening."""
        lines = max(
            sum(1 + len(line) // width for line in text.split("\n"))
            for text, width in zip(texts, self.widths, strict=True)
        )
        if lines > 1:
            self.sheet.set_row(self.rows, LINE_POINTS * min(lines, MAX_LINES))


def _styled(row: Row, column: str) -> tuple[str, str]:
    text = row.cells.get(column, "")
    if column in ("score", "start", "end") and re.fullmatch(r"\d{1,9}(\.\d+)?", text):
        return text, "number"
    if column not in COLUMNS and NUMBER.fullmatch(text):
        return text, "number"
    return text, text if column == "review" and text in REVIEW_COLOURS else "text"


def _summary(cell: Sequence[Row]) -> tuple[str, str]:
    values = "\n".join(value for _, value in accepted(cell))[:MAX_CELL_CHARACTERS]
    return values, next((row["review"] for row in cell if row["review"] in REVIEW_COLOURS), "text")


def _copy_own_tabs(earlier: Path, workbook: Any) -> None:
    for title, rows in workbook_tabs(earlier):
        if title.casefold() in (ANSWERS.casefold(), OVERVIEW.casefold()):
            continue
        table = list(rows)
        if any({"document", "question", "fingerprint"} <= set(map(column_key, row)) for row in table[:1]):
            continue  # the answers, under another title
        tab = workbook.add_worksheet(title)
        for number, row in enumerate(table):
            for index, text in enumerate(row):
                if NUMBER.fullmatch(text):
                    tab.write_number(number, index, float(text))
                elif text:
                    tab.write_string(number, index, text)
