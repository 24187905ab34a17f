"""From a file or a Hub data set to flat records, a question each. A file's content tells its format, not its name."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from qa_utils.data.hub_names import HubName, parse_hub_name
from qa_utils.data.layouts import Record, flatten
from qa_utils.data.tables import Row, column_key, is_header, table_rows
from qa_utils.data.workbooks import workbook_rows
from qa_utils.errors import UserError

Placed = Iterator[tuple[str, Any]]  # each value with its place in the file, such as "line 7"
# A table's title, such as "[Draft] labels", does not match.
JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*[\[\]{]|[\[{]\s*$)')
# A line, a cell or a JSON document is held whole. It may have this many characters, or this many for each byte of
# the file if that is more, so only a compressed file can reach the limit.
MAX_HELD_CHARACTERS, MAX_EXPANSION = 100_000_000, 50


def read_records(source: str, encoding: str, question_columns: set[str]) -> Iterator[tuple[str, Record]]:
    """Yield each question's place and fields, named by `column_key`. `question_columns` mark a table's header.

    A table gives `Row`s, which raise a UserError when a missing or doubled cell is used. `encoding` is for tables.
    """
    question_columns = set(map(column_key, question_columns))
    hub_name = parse_hub_name(source)
    values = _hub_rows(source, hub_name) if hub_name else _file_values(Path(source), encoding, question_columns)
    for place, value in values:
        try:
            yield from [(place, value)] if isinstance(value, Row) else flatten(place, value, question_columns)
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise UserError(f"{source}, {place}: not laid out as any known format ({problem})") from error


def _file_values(path: Path, encoding: str, question_columns: set[str]) -> Placed:
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            limit = max(MAX_HELD_CHARACTERS, MAX_EXPANSION * path.stat().st_size)
            start = file.peek(4096)
            if start.startswith(b"\xd0\xcf\x11\xe0"):
                raise UserError(f"{path} is an old or locked workbook: save it as XLSX or CSV UTF-8, with no password")
            if start.startswith(b"PK\x03\x04"):
                rows = workbook_rows(path, lambda cells: is_header(cells, question_columns))
                yield from ((place, Row(list(cells), list(cells.values()))) for place, cells in rows)
            elif start.startswith(b"PAR1"):
                yield from _parquet_rows(path, file)
            elif JSON_START.match(start):
                yield from _json_values(path, io.TextIOWrapper(file, "utf-8"), limit)
            else:
                yield from _table_values(path, file, encoding, question_columns, limit)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is cut off or damaged: {error}") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error


def _lines(path: Path, text: io.TextIOWrapper, limit: int) -> Iterator[str]:
    while line := text.readline(limit + 1):
        yield _within_limit(path, line, limit).removeprefix("\ufeff")


def _within_limit(path: Path, text: str, limit: int) -> str:
    if len(text) > limit:
        raise UserError(
            f"{path} unpacks to a line or JSON document of over {limit:,} characters; if that is meant, unpack it first"
        )
    return text


def _table_values(path: Path, file: Any, encoding: str, question_columns: set[str], limit: int) -> Placed:
    csv.field_size_limit(min(limit, 2**31 - 1))  # the default is 131,072 characters; contexts have their own limit
    try:
        if codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
            _refuse_utf8(path, file, encoding, limit)
        yield from table_rows(path, _lines(path, io.TextIOWrapper(file, encoding), limit), question_columns)
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding} text ({error}): save it as UTF-8, or give --encoding, such as cp1252 or utf-16"
        ) from error
    except LookupError as error:
        raise UserError(f"cannot read {path}: --encoding {encoding} is not a known text encoding") from error
    except csv.Error as error:
        raise UserError(f"{path}: the table is malformed ({error})") from error


def _refuse_utf8(path: Path, file: Any, encoding: str, limit: int) -> None:
    """One --encoding serves all of a job's tables, and would garble one in UTF-8 without any error."""
    text = io.TextIOWrapper(file, "utf-8")
    with suppress(UnicodeError):
        if sum(not line.isascii() for line in _lines(path, text, limit)):
            raise UserError(
                f"{path} is UTF-8, which --encoding {encoding} would garble: "
                "save all the job's tables as UTF-8, and leave out --encoding"
            )
    text.detach().seek(0)


def _json_values(path: Path, text: io.TextIOWrapper, limit: int) -> Placed:
    # Numbers keep their spelling (an answer of 2.50), and pandas' NaN is an empty field.
    decode: Callable[[str], Any] = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None).decode
    lines = ((number, line) for number, line in enumerate(_lines(path, text, limit), 1) if line.strip())
    number = 1
    try:
        number, line = next(lines)
        try:
            first = decode(line)
        except json.JSONDecodeError:  # not a value a line, so one value over many lines
            yield "top level", decode(_within_limit(path, line + text.read(limit), limit))
            return
        yield f"line {number}", first
        for number, line in lines:
            yield f"line {number}", decode(line.rstrip("\n"))
    except json.JSONDecodeError as error:
        place = f"line {number - 1 + error.lineno}, column {error.colno}"
        raise UserError(f"{path}, {place}: the JSON is cut off or invalid ({error.msg})") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8, as JSON must be ({error}): save it as UTF-8") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}: the JSON cannot be read ({error})") from error


def _numbered(rows: Iterable[Record]) -> Placed:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _parquet_rows(path: Path, file: Any) -> Placed:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
        yield from _numbered(row for batch in batches for row in batch.to_pylist())
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is cut off or damaged: {error}") from error


def _hub_rows(source: str, name: HubName) -> Placed:
    import datasets

    try:
        return _numbered(datasets.load_dataset(name.dataset, name.config, split=name.split))
    except Exception as error:  # the Hub client, its HTTP library and the builders share no base class
        raise UserError(f"cannot load {source}: {error}") from error
