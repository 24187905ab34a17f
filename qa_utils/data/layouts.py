"""From nested JSON (SQuAD, MRQA and the exports of annotation tools) to flat records, a question each."""

from collections.abc import Iterator
from typing import Any

from qa_utils.data.tables import column_key

Record = dict[str, Any]
ANSWER_COLUMNS = ("answers", "answer", "answer_text")
# The fields that hold a list of the next level, and what an item is called in messages.
LEVELS = {"data": "record", "paragraphs": "paragraph", "qas": "entry"}


def flatten(place: str, value: Any, question_columns: set[str], noun: str = "record") -> Iterator[tuple[str, Record]]:
    """Yield each question's place and fields. It inherits those of the levels above, such as a title or a context."""
    if isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from flatten(f"{place}, {noun} {number}".removeprefix("top level, "), item, question_columns)
        return
    record = _by_column_key(value)
    level = next((name for name in LEVELS if isinstance(record.get(name), list)), None)
    if record.keys() == {"header"}:  # MRQA's first line
        return
    if record.keys() & question_columns:
        yield place, _with_marked_spans(record)
    elif level is None:
        yield place, _annotated_task(record)
    else:
        inherited = {name: field for name, field in record.items() if name not in (level, "id", "qid")}
        for inner_place, inner in flatten(place, record[level], question_columns, LEVELS[level]):
            if level == "qas":
                # SQuAD says so when a question has no answer: elsewhere an empty list of answers says it.
                inner = {"is_impossible": False} | inner | {"id": inner.get("qid", inner.get("id"))}
            yield inner_place, inherited | inner


def _by_column_key(value: Any) -> Record:
    if not isinstance(value, dict):
        raise TypeError(f"{value!r:.40} stands where an object should")
    return {column_key(name): field for name, field in value.items()}


def _annotated_task(task: Record) -> Record:
    """The fields of a Label Studio or Argilla task, and what was marked in it, also under each control's own name."""
    if isinstance(task.get("task"), dict):  # Label Studio's storage export: one annotation, around its task
        task = _by_column_key(task["task"]) | {"annotations": [task]}
    if isinstance(task.get("data"), dict):
        fields = task["data"]
        annotations = task.get("annotations") or task.get("completions") or []
        submitted = [each for each in annotations if not each.get("was_cancelled") and not each.get("skipped")]
        marks = [(each.get("from_name", ""), each.get("value")) for done in submitted for each in done["result"]]
    elif isinstance(task.get("fields"), dict):
        fields = (task.get("metadata") or {}) | task["fields"]
        responses = [(name, each) for name, given in (task.get("responses") or {}).items() for each in given]
        submitted = [(name, each) for name, each in responses if each.get("status") not in ("draft", "discarded")]
        marks = [(name, mark) for name, each in submitted for mark in _as_list(each["value"])]
    else:  # doccano may keep the question among its metadata
        metadata = task.get("meta") or task.get("metadata")
        return _with_marked_spans(_by_column_key(metadata) | task if isinstance(metadata, dict) else task)

    record = {"id": task.get("id")} | _by_column_key(fields)
    marked: dict[str, list[Any]] = {}
    for name, mark in marks:
        if isinstance(mark, str) or _is_span(mark):
            marked.setdefault(column_key(name), []).append(mark)
    if submitted:
        spans = [mark for _, mark in marks if _is_span(mark)]
        named = next((marked[name] for name in ANSWER_COLUMNS if name in marked), None)
        # Submitting without marking anything is as ambiguous as an empty cell.
        record["answers"] = named or spans or ""
    return marked | record


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_span(mark: Any) -> bool:
    return isinstance(mark, dict) and "start" in mark and "end" in mark


def _with_marked_spans(record: Record) -> Record:
    """Flat exports (doccano, Label Studio's JSON-MIN) keep their spans under a name of the tool's or user's choice."""
    for name, field in record.items():
        if isinstance(field, list) and field and all(spans := [_marked_span(item) for item in field]):
            record = record | {name: spans}
            if not record.keys() & ANSWER_COLUMNS:
                record["answers"] = spans
        elif field == [] and name in ("label", "entities") and not record.keys() & ANSWER_COLUMNS:
            record = record | {"answers": ""}
    return record


def _marked_span(item: Any) -> Record | None:
    match item:
        case [int(start), int(end), str()] | {"start_offset": start, "end_offset": end}:
            return {"start": start, "end": end}
        case {"start": _, "end": _, "labels": _}:
            return item
    return None
