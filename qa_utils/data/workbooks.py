"""The table in an XLSX workbook, as text."""

import warnings
from collections.abc import Callable, Iterator
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from qa_utils.data.tables import HEADER_LINES
from qa_utils.errors import UserError

MAX_CELL_CHARACTERS, MAX_ROWS = 32_767, 1_048_575  # Excel's limits; the header takes one more row


def workbook_rows(path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place and its cells by header, from the first tab that has a header."""
    for title, rows in workbook_tabs(path):
        numbered = enumerate(rows, 1)
        header = next((row for _, row in islice(numbered, HEADER_LINES) if is_header(row)), None)
        if header is None:
            continue
        names = [name.strip().casefold() for name in header if name.strip()]
        if len(set(names)) < len(names):
            raise UserError(f"{path}, tab {title!r}: two columns have the same name")
        for number, row in numbered:
            if any(cell.strip() for cell in row) and row != header:
                cells = dict.fromkeys(filter(str.strip, header), "")
                for index, cell in enumerate(row):
                    name = header[index] if index < len(header) else ""
                    if name.strip() or cell:
                        cells[name if name.strip() else f"column {index + 1}"] = cell
                yield f"row {number}", cells
        return
    raise UserError(f"{path}: no tab has a header with a question column (see --question_column)")


def workbook_tabs(path: Path) -> Iterator[tuple[str, Iterator[list[str]]]]:
    """Each tab's title and rows. A formula gives the result that the spreadsheet last saved."""
    import openpyxl

    def rows(tab: Any) -> Iterator[list[str]]:
        tab.reset_dimensions()  # some programs state a wrong size, and rows past it would be lost
        try:
            for row in tab.iter_rows():
                yield [_cell_text(cell) for cell in row]
        except Exception as error:
            raise UserError(f"{path} is cut off or damaged: {error}") from error

    with path.open("rb") as file:  # given a file, openpyxl does not judge by the name
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions that it would not save
                workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except Exception as error:  # zipfile, the XML parser and openpyxl share no base class
            raise UserError(
                f"{path} is a zip archive but no whole XLSX workbook ({error}): save it as CSV or XLSX, or unpack it"
            ) from error
        for tab in workbook.worksheets:
            yield tab.title, rows(tab)


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value * 100:.15g}%" if "%" in cell.number_format else f"{value:.15g}"
    return str(value).replace("_x000D_", "").replace("_x005F_", "_")  # XLSX's escapes, which openpyxl leaves
