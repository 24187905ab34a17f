"""The one reader: from any supported file to checked `Example`s. docs/data.md states its rules."""

import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from qa_utils.cli import counted
from qa_utils.data.answer_cells import cell_text, given_answers, mrqa_spans
from qa_utils.data.answer_spans import Span, find_occurrences, locate
from qa_utils.data.examples import MAX_CONTEXT_CHARACTERS, Example
from qa_utils.data.formats import read_records
from qa_utils.data.layouts import ANSWER_COLUMNS, Record
from qa_utils.data.sheet_labels import read_sheet
from qa_utils.data.sheets import COLUMNS, is_sheet, sheet_rows
from qa_utils.data.tables import Row, column_key
from qa_utils.data.text import is_file_name
from qa_utils.errors import UserError
from qa_utils.files import digest

Records = Iterable[tuple[str, Record]]  # each with its place in the file
USUAL_COLUMNS = {
    "question": ("question", "query"),
    "context": ("context", "passage", "paragraph", "text"),
    "answer": ANSWER_COLUMNS,
    "answer_start": ("answer_start",),
    "id": ("id", "qid"),
    "domain": ("domain",),
}


@dataclass(frozen=True)
class ReadOptions:
    """How to read data files."""

    question_column: str | None = None
    """The column or field of the questions, if it is not "question" or "query"."""
    context_column: str | None = None
    """The column of the contexts, if it is not "context", "passage", "paragraph" or "text"."""
    answer_column: str | None = None
    """The column of the answers, if it is not "answers", "answer" or "answer_text"."""
    answer_start_column: str | None = None
    """The column of the answers' character offsets or (start, end) pairs, if it is not "answer_start"."""
    id_column: str | None = None
    """The column of the question ids, if it is not "id" or "qid". Without one, ids are made."""
    domain_column: str | None = None
    """The column of the domain names, if it is not "domain"."""
    no_answer_marker: str | None = None
    """The answer that marks a question as unanswerable. Give "" if an empty cell does."""
    skip_bad_records: bool = False
    """Leave out and count faulty records, such as one whose answer is not in its context, instead of stopping."""
    encoding: str = "utf-8"
    """The encoding of CSV and TSV files, such as cp1252 or utf-16. JSON is always UTF-8."""
    document_encoding: str = "utf-8"
    """The encoding of the text and Markdown documents that a sheet names."""


class InputRow(NamedTuple):
    """A table's row or a record without an id, kept so that its answer can be written beside it."""

    record: Record
    id: str | None  # of its example; None if it was skipped


@dataclass(slots=True)
class _Labels:
    """What the records of one question say, with dictionaries as ordered sets."""

    known: bool = False
    texts: dict[str, None] = field(default_factory=dict)
    spans: dict[Span, None] = field(default_factory=dict)


class _Question(NamedTuple):
    text: str
    context: str
    domain: str | None
    labels: _Labels


def read_examples(
    source: str | Path,
    options: ReadOptions = ReadOptions(),
    *,
    domain: str | None = None,
    training: bool = False,
    rows: list[InputRow] | None = None,
) -> list[Example]:
    """Read a file, or `hf://datasets/NAME[:CONFIG]:SPLIT`, into one example for each id, in the file's order.

    `domain` goes on the examples that name none. With `training`, each needs a context and a label that lies in it.
    The file's rows are appended to `rows`, if that is given.
    """
    source = str(source)
    named = options.question_column
    question_columns = {"question", named} if named else set(USUAL_COLUMNS["question"])
    records = read_records(source, options.encoding, question_columns)
    head = list(islice(records, 1))
    records = chain(head, records)
    context_column = column_key(options.context_column or "context")
    if head and is_sheet(head[0][1], [context_column, context_column.partition(".")[0], *USUAL_COLUMNS["context"]]):
        sheet = sheet_rows(_whole_sheet_rows(source, records, options), options.question_column, options.answer_column)
        return read_sheet(source, sheet, encoding=options.document_encoding, domain=domain, training=training)
    return _read_questions(source, records, options, domain, training, rows)


def _whole_sheet_rows(source: str, records: Records, options: ReadOptions) -> Iterator[tuple[str, Record]]:
    """Refuse a row in which a cell that sheets use is missing or doubled."""
    named = [column_key(name) for name in (options.question_column, options.answer_column) if name]
    used = {*COLUMNS, *USUAL_COLUMNS["question"], *ANSWER_COLUMNS, *named}
    for place, record in records:
        if isinstance(record, Row) and (faulty := used & record.faults.keys()):
            raise UserError(f"{source}, {place}: {record.faults[min(faulty)]}")
        yield place, record


def _read_questions(
    source: str, records: Records, options: ReadOptions, domain: str | None, training: bool, rows: list[InputRow] | None
) -> list[Example]:
    contexts: dict[str, str] = {}  # so that equal contexts are checked and held once
    questions: dict[str, _Question] = {}
    shared_labels: dict[tuple[str, str], _Labels] = {}
    notes: Counter[str] = Counter()
    first_fault = ""
    for place, record in records:
        given_id = ""
        try:
            given_id = cell_text(_column(record, "id", options), "id").strip()
            question, context = _question_and_context(record, options, contexts, training)
            own_domain = cell_text(_column(record, "domain", options), "domain").strip()
            id_ = _unique_id(given_id, question, context, record, questions)
            if id_ in questions:
                question, context = questions[id_].text, questions[id_].context
            cell = _column(record, "answer", options)
            found = _labels(record, cell, context, options, training, notes)
        except UserError as error:
            fault = f"{place}, question {given_id!r}: {error}" if given_id else f"{place}: {error}"
            if not options.skip_bad_records:
                raise UserError(f"{source}, {fault}") from None
            notes["bad records skipped"] += 1
            first_fault = first_fault or f" (first skipped: {fault})"
            id_ = None
        if rows is not None and (isinstance(record, Row) or not given_id):
            rows.append(InputRow(record, id_))
        if id_ is None:
            continue
        # Rows with one answer each pool their answers, even under different ids. A record that lists its answers is
        # complete: pooling those would score SQuAD's repeated questions more kindly than its scorer does.
        has_one_answer = isinstance(cell, str | int | float) and not str(cell).startswith(("[", "{"))
        labels = questions[id_].labels if id_ in questions else found
        if has_one_answer and id_ not in questions:
            labels = shared_labels.setdefault((question, context), found)
        if labels is not found:
            notes["repeated questions merged"] += 1
            labels.known |= found.known
            labels.texts |= found.texts
            labels.spans |= found.spans
        questions.setdefault(id_, _Question(question, context, own_domain or domain, labels))
    if not questions:
        raise UserError(f"{source} holds no usable questions{first_fault}")
    examples = [
        Example(id_, question, context, tuple(labels.texts) if labels.known else None, tuple(labels.spans), own, source)
        for id_, (question, context, own, labels) in questions.items()
    ]
    if (unlabelled := sum(example.answers is None for example in examples)) < len(examples) or options.answer_column:
        notes["questions without a label"] = unlabelled
    if counts := ", ".join(f"{note}: {count}" for note, count in notes.items() if count):
        print(f"{source}: {counted(len(examples), 'question')}; {counts}{first_fault}", file=sys.stderr)
    return examples


def _unique_id(given_id: str, question: str, context: str, record: Record, earlier: dict[str, _Question]) -> str:
    """The record's id. It may repeat an earlier one only for the same question and context."""
    if not given_id:
        return _content_id(question, context)
    candidates = [given_id]
    if "document_id" in record:  # Haystack asks one question, under one id, of many documents
        candidates.append(f"{given_id}/{record['document_id']}")
    for id_ in candidates:
        if id_ not in earlier or _content_id(earlier[id_].text, earlier[id_].context) == _content_id(question, context):
            return id_
    raise UserError("an earlier, different question has this id (--id_column names another column)")


def _content_id(question: str, context: str) -> str:
    """An id that survives sorting and saving again, and that different questions in pooled files do not share."""
    return digest(" ".join(unicodedata.normalize("NFC", text).split()) for text in (question, context))[:16]


def _column(record: Record, role: str, options: ReadOptions) -> Any:
    named = getattr(options, f"{role}_column")
    if named and column_key(named) in record:
        return record[column_key(named)]
    if named and (nested := _nested_field(record, named)) is not None:
        return nested
    # One run may read a spreadsheet that needs the flags beside SQuAD, MRQA or our own records, which do not.
    if not named or "is_impossible" in record or isinstance(record.get("answers"), dict):
        for name in USUAL_COLUMNS[role]:
            if name in record:
                return record[name]
        if role not in ("question", "context"):
            return None
    if role == "answer":  # a file to predict on has the training file's columns, less this one
        return None
    raise UserError(f"no column {named or role!r} among {list(record)}: name it with --{role}_column")


def _nested_field(value: Any, path: str) -> Any:
    """The field that a name such as "document.text" leads to, if there is one."""
    for name in map(column_key, path.split(".")):
        if not isinstance(value, dict):
            return None
        value = next((item for key, item in value.items() if column_key(key) == name), None)
    return value


def _question_and_context(
    record: Record, options: ReadOptions, contexts: dict[str, str], training: bool
) -> tuple[str, str]:
    question = cell_text(_column(record, "question", options), "question").strip()
    value = _column(record, "context", options)
    context = contexts.get(value) if isinstance(value, str) else None
    if context is None:
        context = cell_text(value, "context")
        if len(context) > MAX_CONTEXT_CHARACTERS:
            raise UserError(
                f"the context has {len(context):,} characters, over the limit of {MAX_CONTEXT_CHARACTERS:,}"
            )
        if is_file_name(context):
            raise UserError(f"the context is the name of a file, {context.strip()!r}: put the file's text in its place")
        contexts[context] = context
    if not question:
        raise UserError("the question is empty")
    if training and (not context or context.isspace()):
        raise UserError("the context is empty")
    return question, context


def _labels(
    record: Record, cell: Any, context: str, options: ReadOptions, training: bool, notes: Counter[str]
) -> _Labels:
    if str(record.get("is_impossible")).strip().lower() in ("true", "1", "yes"):
        return _Labels(known=True)
    given = [] if cell is None else given_answers(cell, _column(record, "answer_start", options), context, training)
    if None in given:
        notes["labels ignored, because their spans cannot be placed"] += 1
        return _Labels()
    marker = None if options.no_answer_marker is None else options.no_answer_marker.strip()
    answers = [each for each in given if each and each.text.strip() and not _is_marker(each.text, marker, context)]
    if not answers:
        marked = any(each and each.text.strip() for each in given)
        empty_list = cell is not None and not given and record.get("is_impossible") in (None, "")
        if marked or empty_list or (marker == "" and (cell is not None or _has_answer_column(record, options))):
            return _Labels(known=True)
        if training and _has_answer_column(record, options):
            raise UserError(
                'the answer is empty. Fill it in, or give --no_answer_marker "" if that means unanswerable, '
                "or --skip_bad_records if it means not labelled"
            )
        if training:
            raise UserError(f"training needs answers: name their column, among {list(record)}, with --answer_column")
        return _Labels()
    labels = _Labels(True, dict.fromkeys(answer.text.strip() for answer in answers))
    if record.get("detected_answers"):
        labels.spans = dict.fromkeys(mrqa_spans(record["detected_answers"], context, notes))
        if training and not labels.spans:
            raise UserError("its detected_answers lack char_spans that hold their text in the context")
        return labels
    located = [(answer, locate(context, answer, notes)) for answer in dict.fromkeys(answers)]
    labels.spans = dict.fromkeys(span for _, spans in located for span in spans)
    # Where the context spells an answer differently, a model that finds the very span must still score.
    labels.texts |= dict.fromkeys(context[start:end] for start, end in labels.spans)
    for answer, spans in located:
        # Beside an answer that was found, one with no offset is another accepted wording.
        if not spans and training and (answer.start is not None or not labels.spans):
            raise UserError(
                f"the answer {answer.text!r:.80} is not in its context. Correct it, "
                "or give --no_answer_marker if it means unanswerable, or --skip_bad_records to leave such records out"
            )
        notes["answers not in their context, kept for scoring"] += not spans
    return labels


def _has_answer_column(record: Record, options: ReadOptions) -> bool:
    named = options.answer_column
    return any(column_key(name) in record for name in ([named] if named else USUAL_COLUMNS["answer"]))


def _is_marker(text: str, marker: str | None, context: str) -> bool:
    """The marker may be typed in another case, unless that is a true answer, as "none" is in "Fees: none."."""
    text = text.strip()
    if marker is None or text.casefold() != marker.casefold():
        return False
    return text == marker or not find_occurrences(context, text)
