"""The one reader: from any supported file to checked `Example`s. docs/data.md states its rules."""

import ast
import json
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from qa_utils.data.examples import MAX_CONTEXT_CHARACTERS, Example, valid_text
from qa_utils.data.formats import Record, column_key, read_records
from qa_utils.data.sheet_labels import read_sheet
from qa_utils.data.sheets import is_sheet, sheet_rows
from qa_utils.data.text import is_whole
from qa_utils.errors import UserError
from qa_utils.files import digest

NEARBY_CHARACTERS = 200  # how far an offset may be off and still choose between occurrences of its answer
USUAL_COLUMNS = {
    "question": ("question", "query"),
    "context": ("context", "passage", "paragraph", "text"),
    "answer": ("answers", "answer", "answer_text"),
    "answer_start": ("answer_start",),
    "id": ("id", "qid"),
    "domain": ("domain",),
}
PLAIN_MARKS = str.maketrans("‘’“”–—", "''\"\"--")
Span = tuple[int, int]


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
    """The encoding of text files, such as cp1252 or utf-16."""


class _Answer(NamedTuple):
    text: str
    start: int | None = None
    end: int | None = None


@dataclass(slots=True)
class _Labels:
    """What the records of one question say, with dictionaries as ordered sets."""

    known: bool = False
    texts: dict[str, None] = field(default_factory=dict)
    spans: dict[Span, None] = field(default_factory=dict)


def read_examples(
    source: str | Path,
    options: ReadOptions = ReadOptions(),
    *,
    domain: str | None = None,
    training: bool = False,
) -> list[Example]:
    """Read a file, or `hf://datasets/NAME[:CONFIG]:SPLIT`, into one example for each id, in the file's order.

    `domain` goes on the examples that name none. With `training`, each needs a context and a label that lies in it.
    """
    source = str(source)
    named = options.question_column
    question_columns = {"question", column_key(named)} if named else set(USUAL_COLUMNS["question"])
    contexts: dict[str, str] = {}
    questions: dict[str, tuple[str, str, str | None, _Labels]] = {}
    shared_labels: dict[tuple[str, str], _Labels] = {}
    notes: Counter[str] = Counter()
    first_fault = ""
    records = read_records(source, options.encoding, question_columns)
    head = list(islice(records, 1))
    if head and is_sheet(head[0][1], [column_key(options.context_column or "context"), *USUAL_COLUMNS["context"]]):
        rows = sheet_rows(chain(head, records), options.question_column, options.answer_column)
        return read_sheet(source, rows, encoding=options.encoding, domain=domain, training=training)
    for place, record in chain(head, records):
        given_id = ""
        try:
            given_id = _text(_column(record, "id", options), "id").strip()
            question, context = _question_and_context(record, options, contexts, training)
            own_domain = _text(_column(record, "domain", options), "domain").strip()
            id_ = given_id or _content_id(question, context)
            if id_ in questions:
                if _content_id(question, context) != _content_id(*questions[id_][:2]):
                    raise UserError("an earlier, different question has this id (--id_column names another column)")
                question, context = questions[id_][:2]
            cell = _column(record, "answer", options)
            found = _labels(record, cell, context, options, training, notes)
        except UserError as error:
            fault = f"{place}, question {given_id!r}: {error}" if given_id else f"{place}: {error}"
            if not options.skip_bad_records:
                raise UserError(f"{source}, {fault}") from None
            notes["bad records skipped"] += 1
            first_fault = first_fault or f" (first skipped: {fault})"
            continue
        # Rows with one answer each pool their answers, even under different ids. A record that lists its answers is
        # complete: pooling those would score SQuAD's repeated questions more kindly than its scorer does.
        is_row = isinstance(cell, str | int | float) and not str(cell).startswith(("[", "{"))
        labels = questions[id_][3] if id_ in questions else found
        if is_row and id_ not in questions:
            labels = shared_labels.setdefault((question, context), found)
        if labels is not found:
            notes["repeated questions merged"] += 1
            labels.known |= found.known
            labels.texts |= found.texts
            labels.spans |= found.spans
        questions.setdefault(id_, (question, context, own_domain or domain, labels))
    if not questions:
        raise UserError(f"{source} holds no usable questions{first_fault}")
    examples = [
        Example(id_, question, context, tuple(labels.texts) if labels.known else None, tuple(labels.spans), own, source)
        for id_, (question, context, own, labels) in questions.items()
    ]
    if (unlabelled := sum(example.answers is None for example in examples)) < len(examples) or options.answer_column:
        notes["questions without a label"] = unlabelled
    if counts := ", ".join(f"{note}: {count}" for note, count in notes.items() if count):
        print(f"{source}: {len(examples)} questions; {counts}{first_fault}", file=sys.stderr)
    return examples


def _content_id(question: str, context: str) -> str:
    """An id that survives sorting and saving again, and that different questions in pooled files do not share."""
    return digest(" ".join(unicodedata.normalize("NFC", text).split()) for text in (question, context))[:16]


def _column(record: Record, role: str, options: ReadOptions) -> Any:
    named = getattr(options, f"{role}_column")
    if named and column_key(named) in record:
        return record[column_key(named)]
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


def _text(value: Any, role: str) -> str:
    if isinstance(value, float):  # pandas stores whole numbers so in a column with gaps, and the gaps as NaN
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, list | tuple | dict | bytes):
        raise UserError(f"the {role} should be text, not {value!r:.60}")
    return valid_text("" if value is None else str(value), role)


def _question_and_context(
    record: Record, options: ReadOptions, contexts: dict[str, str], training: bool
) -> tuple[str, str]:
    question = _text(_column(record, "question", options), "question").strip()
    value = _column(record, "context", options)
    context = contexts.get(value) if isinstance(value, str) else None
    if context is None:
        context = _text(value, "context")
        if len(context) > MAX_CONTEXT_CHARACTERS:
            raise UserError(
                f"the context has {len(context):,} characters, over the limit of {MAX_CONTEXT_CHARACTERS:,}"
            )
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
    given = [] if cell is None else _answers(cell, _column(record, "answer_start", options), context)
    marker = None if options.no_answer_marker is None else options.no_answer_marker.strip().casefold()
    answers = [answer for answer in given if answer.text.strip().casefold() not in ("", marker)]
    if not answers:
        marked = any(answer.text.strip().casefold() == marker for answer in given)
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
        labels.spans = dict.fromkeys(_mrqa_spans(record["detected_answers"], context))
        return labels
    located = [(answer, _locate(answer, context, notes)) for answer in dict.fromkeys(answers)]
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


def _mrqa_spans(detected: Any, context: str) -> list[Span]:
    try:
        if isinstance(detected, dict):  # the Hub's copy keeps lists by column
            pairs = [
                pair for spans in detected["char_spans"] for pair in zip(spans["start"], spans["end"], strict=True)
            ]
        else:
            pairs = [pair for answer in detected for pair in answer["char_spans"]]
        if pairs and all(0 <= start <= last < len(context) for start, last in pairs):
            return [(int(start), int(last) + 1) for start, last in pairs]
    except (KeyError, TypeError, ValueError):
        pass
    raise UserError("its detected_answers lack char_spans that lie in the context")


def _answers(value: Any, offset: Any, context: str) -> list[_Answer]:
    """The answers in a text, an object with `text` and offsets, a list of either, or a cell that spells those."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and value.strip() not in context:
        value = _literal(value)
    if isinstance(offset, str):
        offset = _literal(offset)
    if isinstance(value, dict):
        value = {column_key(str(name)): item for name, item in value.items()}
        if "start" in value and "end" in value:  # Label Studio, which may leave the text out and escapes line breaks
            start, end = _offset(value["start"]), _offset(value["end"])
            return [_Answer(_text(value.get("text"), "answer").replace("\\n", "\n") or context[start:end], start, end)]
        if "text" not in value:
            raise UserError(f"the answer has no 'text' field, only {list(value)}")
        return _answers(value["text"], value.get("answer_start", value.get("start")), context)
    if isinstance(value, list | tuple):
        offsets = offset[: len(value)] if isinstance(offset, list | tuple) else [offset][: len(value)]
        return [answer for item, start in zip_longest(value, offsets) for answer in _answers(item, start, context)]
    bounds = offset[:2] if isinstance(offset, list | tuple) else [offset]
    return [_Answer(_text(value, "answer"), *map(_offset, bounds))]


def _literal(cell: str) -> Any:
    """The value that a cell spells in JSON or as Python prints it, else the cell."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    # Outside its strings, turn numpy's array(['a'], dtype=object) and ['a' 'b'] into plain lists.
    numpy_syntax = r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)(\s+(?=['"]))?|array|,\s*dtype=\w+"""
    plain = re.sub(numpy_syntax, lambda match: (match[1] or "") + ("," if match[2] else ""), cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(plain.strip())
    return cell


def _offset(value: Any) -> int | None:
    text = _text(value, "answer's offset").strip().removesuffix(".0")
    if text in ("", "-1"):
        return None
    if not re.fullmatch(r"\d{1,18}", text):
        raise UserError(f"the answer's offset should be a whole number of characters, not {text!r:.40}")
    return int(text)


def _locate(answer: _Answer, context: str, notes: Counter[str]) -> list[Span]:
    """The span at the answer's offset or, after a shift, near it; with no usable offset, every occurrence."""
    text, start = answer.text.strip(), answer.start
    if start is not None:
        start += len(answer.text) - len(answer.text.lstrip())
        if context.startswith(text, start):
            return [(start, start + len(text))]
        # Tokenized or shortened text, as SubjQA's: trust a start and an end that frame its first and last word.
        words, framed = text.split(), context[start : answer.end or start]
        if framed.startswith(words[0]) and framed.endswith(words[-1]):
            notes["answers taken from their start and end"] += 1
            return [(start, start + len(framed))]
    spans = [(at, at + len(text)) for at in _find_all(context, text)]
    if not (spans := [span for span in spans if is_whole(context, span)]):
        spans = [span for span in _loose_spans(context, text) if is_whole(context, span)]
        notes["answers matched despite case, spacing or typography"] += bool(spans)
    if start is None or not spans:
        return spans
    nearest = min(spans, key=lambda span: abs(span[0] - start))
    if abs(nearest[0] - start) > NEARBY_CHARACTERS:
        notes["far-off offsets ignored"] += 1
        return spans
    notes["shifted offsets repaired"] += nearest[0] != start
    return [nearest]


def _find_all(haystack: str, needle: str) -> Iterator[int]:
    at = haystack.find(needle)
    while needle and at >= 0:
        yield at
        at = haystack.find(needle, at + len(needle))


def _loose_spans(context: str, text: str) -> list[Span]:
    (folded, origins), needle = _fold(context), _fold(text)[0]
    return [(origins[at], origins[at + len(needle) - 1] + 1) for at in _find_all(folded, needle)]


@lru_cache(maxsize=2)  # a context and an answer
def _fold(text: str) -> tuple[str, list[int]]:
    """The text without case, spaces or typographic forms, and the offset that each of its characters came from."""
    folded = {
        character: "".join(unicodedata.normalize("NFKD", character).casefold().translate(PLAIN_MARKS).split())
        for character in set(text)
    }
    origins = [offset for offset, character in enumerate(text) for _ in folded[character]]
    return "".join(map(folded.__getitem__, text)), origins
