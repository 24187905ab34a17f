"""From a file or a Hub data set to flat records, a question each. A file's content tells its format, not its name."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from qa_utils.data.hub_names import HubName, parse_hub_name
from qa_utils.data.workbooks import workbook_rows
from qa_utils.errors import UserError

Record = dict[str, Any]
Placed = Iterator[tuple[str, Any]]  # each value with its place in the file, such as "line 7"
HEADER_LINES = 20  # how far down a table's header may stand, under titles and empty rows


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """One spelling for "Answer Start", "answerStart" and "answer_start"."""
    return re.sub(r"[\s-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())).lower()


def read_records(source: str, encoding: str, question_columns: set[str]) -> Iterator[tuple[str, Record]]:
    """Yield each question's place and fields, named by `column_key`. `question_columns` mark a table's header."""
    hub_name = parse_hub_name(source)
    values = _hub_rows(source, hub_name) if hub_name else _file_values(Path(source), encoding, question_columns)
    for place, value in values:
        try:
            yield from _flatten(place, value)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise UserError(f"{source}, {place}: not laid out as any known format ({problem})") from error


def _flatten(place: str, value: Any, noun: str = "record") -> Iterator[tuple[str, Record]]:
    if isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from _flatten(f"{place}, {noun} {number}".removeprefix("top level, "), item)
        return
    if not isinstance(value, dict):
        raise TypeError(f"{value!r:.40} stands where an object should")
    record = {column_key(name): field for name, field in value.items()}
    data = None if "question" in record else record.get("data")
    if isinstance(data, list):
        yield from _flatten(place, data)
    elif "paragraphs" in record:
        yield from _flatten(place, record["paragraphs"], "paragraph")
    elif "qas" in record:
        for _, question in _flatten(place, record["qas"]):
            # SQuAD says so when a question has no answer: elsewhere its empty list means "not labelled".
            defaults = {"context": record["context"], "is_impossible": False}
            yield place, defaults | question | {"id": question.get("qid", question.get("id"))}
    elif isinstance(data, dict):
        yield place, _label_studio_task(record)
    elif record.keys() != {"header"}:  # MRQA's first line
        yield place, record


def _label_studio_task(task: Record) -> Record:
    record = {"id": task.get("id")} | {column_key(name): field for name, field in task["data"].items()}
    if submitted := [annotation for annotation in task.get("annotations") or [] if not annotation.get("was_cancelled")]:
        values = [result.get("value", {}) for annotation in submitted for result in annotation["result"]]
        # Submitting without marking anything is as ambiguous as an empty cell.
        record["answers"] = [value for value in values if "start" in value] or ""
    return record


def _file_values(path: Path, encoding: str, question_columns: set[str]) -> Placed:
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            magic = file.peek(4)[:4]
            if magic == b"PK\x03\x04":
                yield from workbook_rows(path, lambda row: _is_header(row, question_columns))
                return
            if magic == b"\xd0\xcf\x11\xe0":
                raise UserError(f"{path} is an old or locked workbook: save it as XLSX or CSV UTF-8, with no password")
            if magic == b"PAR1":
                yield from _parquet_rows(path, file)
                return
            with io.TextIOWrapper(file, encoding) as text:
                yield from _text_values(path, text, question_columns)
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding} text ({error}): save it as UTF-8, or give --encoding, such as cp1252 or utf-16"
        ) from error
    except LookupError as error:
        raise UserError(f"cannot read {path}: --encoding {encoding} is not a known text encoding") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is cut off or damaged: {error}") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error


def _text_values(path: Path, text: io.TextIOWrapper, question_columns: set[str]) -> Placed:
    head = [text.readline().removeprefix("\ufeff")]
    while head[-1].isspace():
        head.append(text.readline())
    if not head[-1]:
        raise UserError(f"{path} is empty")
    if "\0" in head[-1]:
        raise UnicodeError("it holds zero bytes")
    if head[-1].lstrip().startswith(("{", "[")):
        return _json_values(path, head, text)
    return _table_rows(path, chain(head, text), question_columns)


def _json_values(path: Path, head: list[str], rest: io.TextIOWrapper) -> Placed:
    # Numbers keep their spelling (an answer of 2.50), and pandas' NaN is an empty field.
    decode: Callable[[str], Any] = json.JSONDecoder(parse_float=str, parse_constant=lambda _: None).decode
    lines_before = 0
    try:
        try:
            first = decode(head[-1])
        except json.JSONDecodeError:  # not a value a line, so one value over many lines
            yield "top level", decode("".join(head) + rest.read())
            return
        yield f"line {len(head)}", first
        for lines_before, line in enumerate(rest, len(head)):
            if not line.isspace():
                yield f"line {lines_before + 1}", decode(line.rstrip("\n"))
    except json.JSONDecodeError as error:
        place = f"line {lines_before + error.lineno}, column {error.colno}"
        raise UserError(f"{path}, {place}: the JSON is cut off or invalid ({error.msg})") from error
    except (RecursionError, ValueError) as error:
        if isinstance(error, UnicodeError):
            raise
        raise UserError(f"{path}: the JSON cannot be read ({error})") from error


def _table_rows(path: Path, lines: Iterator[str], question_columns: set[str]) -> Placed:
    csv.field_size_limit(2**31 - 1)  # the default is 131,072 characters; contexts have their own limit
    head = list(islice(lines, HEADER_LINES))
    above, delimiter = _find_header(path, head, question_columns)
    padded = f"{delimiter} " in head[above]
    rows = csv.reader(chain(head[above:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True)
    place = f"line {above + 1}"
    try:
        header = next(rows)
        names = [column_key(name) for name in header]
        if len(set(names) - {""}) < len(names) - names.count(""):
            raise csv.Error("two columns have the same name")
        place = f"line {above + rows.line_num + 1}"
        for row in rows:
            if row != header and any(cell.strip() for cell in row):
                if any(cell.strip() for cell in row[len(names) :]) or any(names[len(row) :]):
                    raise csv.Error(f"{len(row)} cells under {len(names)} columns")
                yield place, dict(zip(names, row, strict=False))
            place = f"line {above + rows.line_num + 1}"
    except csv.Error as error:
        raise UserError(
            f"{path}, {place}: the table is cut off or malformed ({error}). "
            f"A cell that holds {delimiter!r}, a quote or a line break must be quoted, and its own quotes doubled"
        ) from error


def _is_header(cells: list[str], question_columns: set[str]) -> bool:
    names = {column_key(cell) for cell in cells} - {""}
    return len(names) > 1 and bool(names & question_columns)


def _find_header(path: Path, head: list[str], question_columns: set[str]) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter under which it names the question column."""
    for above, line in enumerate(head):
        for delimiter in ",\t;|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if _is_header(cells, question_columns):
                return above, delimiter
    raise UserError(
        f"{path} is not JSON, Parquet or a table whose header names a context column and "
        f"{' or '.join(map(repr, sorted(question_columns)))} (see --question_column). It starts {head[0][:100]!r}"
    )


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
