"""The rows of a CSV or TSV table, as people save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from qa_utils.errors import UserError

HEADER_LINES = 20  # how far down a table's header may stand, under titles and empty rows


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """One spelling for "Answer Start", "answerStart" and "answer_start"."""
    return re.sub(r"[\s-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())).lower()


class Row(dict[str, Any]):
    """A row's cells by `column_key`. A cell that is missing, or whose name repeats, is a fault only once it is used."""

    def __init__(self, header: Sequence[str], cells: Sequence[Any]) -> None:
        names = [column_key(name) for name in header]
        super().__init__(dict.fromkeys(names, "") | dict(zip(names, cells, strict=False)))
        self.header, self.cells = header, cells
        self.faults = {
            name: f"the row is cut off before {name!r}: {len(cells)} cells under {len(names)} columns"
            for name in names[len(cells) :]
        }
        if len(self) < len(names):
            repeated = [name for name, count in Counter(names).items() if count > 1]
            self.faults |= {name: f"two columns have the same name, {name!r}: rename one" for name in repeated}

    def __getitem__(self, name: str) -> Any:
        if name in self.faults:
            raise UserError(self.faults[name])
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def table_rows(path: Path, lines: Iterator[str], question_columns: set[str]) -> Iterator[tuple[str, Row]]:
    """Yield each row that is not empty with its place, such as "line 7"."""
    head = list(islice(lines, HEADER_LINES))
    above, delimiter = _find_header(path, head, question_columns)
    body: Iterator[str] = chain(head[above:], lines)
    has_quoting = True
    if delimiter == "\t":
        every_line = list(body)
        body, has_quoting = iter(every_line), not _is_unquoted_tsv(every_line)
    rows = csv.reader(
        body,
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in head[above],
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
        strict=True,
    )
    place = f"line {above + 1}"
    try:
        header = next(rows)
        width = max(number for number, name in enumerate(header, 1) if name.strip())
        place = f"line {above + rows.line_num + 1}"
        for cells in rows:
            if cells != header and any(cell.strip() for cell in cells):
                if any(cell.strip() for cell in cells[width:]):
                    raise csv.Error(f"{len(cells)} cells under {width} columns that have a name")
                yield place, Row(header[:width], cells[:width])
            place = f"line {above + rows.line_num + 1}"
    except csv.Error as error:
        raise UserError(
            f"{path}, {place}: the table is cut off or malformed ({error}). "
            f"A cell that holds {delimiter!r}, a quote or a line break must be quoted, and its own quotes doubled"
        ) from error


def _is_unquoted_tsv(lines: list[str]) -> bool:
    """Spreadsheets quote TSV cells, and most programs do not. Then each line is a row, which quoting would break."""
    lines = [line for line in lines if line.strip()]
    width = lines[0].count("\t") + 1
    if any(line.count("\t") + 1 != width for line in lines):
        return False
    try:
        return [len(cells) for cells in csv.reader(lines, delimiter="\t", strict=True)] != [width] * len(lines)
    except csv.Error:
        return True


def is_header(cells: list[str], question_columns: set[str]) -> bool:
    names = {column_key(cell) for cell in cells} - {""}
    return len(names) > 1 and bool(names & question_columns)


def _find_header(path: Path, head: list[str], question_columns: set[str]) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter under which it names the question column."""
    for above, line in enumerate(head):
        for delimiter in ",\t;|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(cells, question_columns):
                return above, delimiter
    start = "".join(head).strip()[:100]
    if not start:
        raise UserError(f"{path} is empty")
    if "\0" in start:
        raise UnicodeError("it holds zero bytes")
    raise UserError(
        f"{path} is not JSON, Parquet or a table whose header names a context column and "
        f"{' or '.join(map(repr, sorted(question_columns)))} (see --question_column). It starts {start!r}"
    )
