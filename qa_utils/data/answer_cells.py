"""What an answer field says: its texts and offsets, in any of the forms that tools write them."""

import ast
import json
import math
import re
from collections import Counter
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import numpy as np

from qa_utils.data.answer_spans import GivenAnswer, Span, locate, marked_span
from qa_utils.data.examples import valid_text
from qa_utils.data.tables import column_key
from qa_utils.errors import UserError


def cell_text(value: Any, role: str) -> str:
    if isinstance(value, float):  # pandas stores whole numbers as floats in a column with gaps, and the gaps as NaN
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, list | tuple | dict | bytes):
        raise UserError(f"the {role} should be text, not {value!r:.60}")
    return valid_text("" if value is None else str(value), role)


def given_answers(value: Any, offset: Any, context: str, strict: bool) -> list[GivenAnswer | None]:
    """The answers in a text, an object with `text` and offsets, a list of either, or a cell that spells those.

    Unless `strict`, offsets that make no sense are ignored, since prediction needs none. A span without text
    that cannot be placed then gives None.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")) and value.strip() not in context:
        value = _literal(value)
    if isinstance(offset, str):
        offset = _literal(offset)
    if isinstance(value, dict):
        value = {column_key(str(name)): item for name, item in value.items()}
        if "start" in value and "end" in value:
            return [_marked_answer(value, context, strict)]
        if "text" not in value:
            raise UserError(f"the answer has no 'text' field, only {list(value)}")
        return given_answers(value["text"], value.get("answer_start", value.get("start")), context, strict)
    if isinstance(value, list | tuple):
        offsets = offset if isinstance(offset, list | tuple) else [offset]
        pairs = zip_longest(value, offsets[: len(value)])
        return [answer for item, start in pairs for answer in given_answers(item, start, context, strict)]
    bounds = offset[:2] if isinstance(offset, list | tuple) else [offset]
    return [GivenAnswer(cell_text(value, "answer"), *(_offset(bound, strict) for bound in bounds))]


def _marked_answer(span: dict[str, Any], context: str, strict: bool) -> GivenAnswer | None:
    """A span from an annotation tool, which may leave its text out."""
    start, end = _offset(span["start"], strict), _offset(span["end"], strict)
    if text := cell_text(span.get("text"), "answer"):
        unescaped = text if text in context else text.replace("\\n", "\n")  # Label Studio escapes line breaks
        return GivenAnswer(unescaped, start, end)
    try:
        start, end = marked_span(context, start, end)
    except UserError:
        if strict:
            raise
        return None
    return GivenAnswer(context[start:end], start, end)


def mrqa_spans(detected: Any, context: str, notes: Counter[str]) -> list[Span]:
    """The spans of MRQA's `detected_answers`, whose ends are inclusive; none if they make no sense."""
    spans = []
    try:
        if isinstance(detected, dict):  # the Hub's copy keeps lists by column
            lists = [list(zip(each["start"], each["end"], strict=True)) for each in detected["char_spans"]]
            answers = list(zip_longest(detected.get("text", []), lists))
        else:
            answers = [(answer.get("text"), answer["char_spans"]) for answer in detected]
        for text, pairs in answers:
            for start, last in np.reshape(pairs, (-1, 2)).tolist():
                start, last = int(float(start)), int(float(last))
                fits = 0 <= start <= last < len(context)
                if fits and (not text or _letters(context[start : last + 1]) == _letters(text)):
                    spans.append((start, last + 1))
                elif text:
                    spans += locate(context, GivenAnswer(text, max(0, start)), notes)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, OverflowError):
        return []
    return spans


def _letters(text: str) -> str:
    """MRQA's texts differ from their spans in case, articles and punctuation."""
    return re.sub(r"\b(?:a|an|the)\b|[\W_]", "", text.lower())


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


def _offset(value: Any, strict: bool) -> int | None:
    text = str(value).strip().removesuffix(".0")
    if re.fullmatch(r"\d{1,18}", text):
        return int(text)
    if strict and text not in ("", "-1", "None", "nan"):
        raise UserError(f"the answer's offset should be a whole number of characters, not {text!r:.40}")
    return None
