"""The input's rows with their answers beside them, as a workbook: in a CSV file, "=1+1" or "-5" would not stay text."""

import io
import json
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import xlsxwriter

from qa_utils.data.reader import InputRow
from qa_utils.data.tables import Row
from qa_utils.data.workbooks import MAX_CELL_CHARACTERS, MAX_ROWS
from qa_utils.predict.answers import Answer

ANSWER_COLUMNS = ("predicted_answer", "predicted_score", "prediction_id")
CUT_MARK = " [cut: too long for a cell]"


class AnsweredFile(NamedTuple):
    rows: list[InputRow]
    answers: dict[str, Answer]  # by the ids in `rows`; an answer's own id may have its file as a prefix


def write_answered_rows(path: Path, files: Sequence[AnsweredFile]) -> None:
    """A worksheet for each file. A row that was skipped keeps its place, without an answer."""
    content = io.BytesIO()  # so that a full disk gives an OSError, and not one of XlsxWriter's own
    with xlsxwriter.Workbook(content, {"in_memory": True}) as workbook:
        workbook.set_properties({"created": datetime(2000, 1, 1)})  # the same answers give the same bytes
        for rows, answers in files:
            for first in range(0, len(rows), MAX_ROWS):
                _write_sheet(workbook.add_worksheet(), rows[first : first + MAX_ROWS], answers)
    path.write_bytes(content.getvalue())


def _write_sheet(sheet: Any, rows: list[InputRow], answers: dict[str, Answer]) -> None:
    cells_by_column = [_cells_by_column(row.record) for row in rows]
    header = list(dict.fromkeys(column for cells in cells_by_column for column in cells))
    for column, name in enumerate([*(name for name, _ in header), *ANSWER_COLUMNS]):
        sheet.write_string(0, column, _as_text(name))
    sheet.freeze_panes(1, 0)
    for number, ((_, id_), cells) in enumerate(zip(rows, cells_by_column, strict=True), 1):
        for column, cell in enumerate(map(cells.get, header)):
            if cell is not None:
                sheet.write_string(number, column, _as_text(cell))
        if id_ in answers:
            sheet.write_string(number, len(header), _as_text(answers[id_].answer))
            sheet.write_number(number, len(header) + 1, answers[id_].score)
            sheet.write_string(number, len(header) + 2, _as_text(answers[id_].id))


def _cells_by_column(record: dict[str, Any]) -> dict[tuple[str, int], Any]:
    """A column is its name and how often that name came before, since a table may repeat one."""
    pairs = zip_longest(record.header, record.cells) if isinstance(record, Row) else record.items()
    seen: Counter[str] = Counter()
    cells = {}
    for name, cell in pairs:
        cells[name, seen[name]] = cell
        seen[name] += 1
    return cells


def _as_text(cell: Any) -> str:
    text = json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else str(cell)
    text = text.encode(errors="replace").decode()  # an unused or skipped cell may hold half of a surrogate pair
    if len(text) > MAX_CELL_CHARACTERS:
        return text[: MAX_CELL_CHARACTERS - len(CUT_MARK)] + CUT_MARK
    return text
