"""Rules about plain text that several steps must agree on: sentences, whole words, and equal texts."""

import re
from collections.abc import Iterator

import sentencex

from qa_utils.files import digest


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """Character offsets of each sentence, in order, end exclusive. Only whitespace lies around and between them."""
    spans = []
    for boundary in sentencex.get_sentence_boundaries("en", text):
        start, end = boundary["start_index"], boundary["end_index"]
        sentence = text[start:end]
        if sentence.strip():
            spans.append((end - len(sentence.lstrip()), start + len(sentence.rstrip())))
    return spans


def is_whole(context: str, span: tuple[int, int]) -> bool:
    """False for "art" in "party" and "40" in "40,000". Scripts without case may have no spaces, so they pass."""
    inside_number = re.compile(r"(?<=\d)[.,]?\d|(?<=\d[.,])\d")
    return not any(
        inside_number.match(context, edge) or all(c.islower() or c.isupper() for c in context[edge - 1 : edge + 1])
        for edge in span
        if 0 < edge < len(context)
    )


def whole_occurrences(context: str, text: str) -> Iterator[tuple[int, int]]:
    """Each place where `text` stands as whole words, in any case."""
    for match in re.finditer(re.escape(text), context, re.IGNORECASE):
        if is_whole(context, match.span()):
            yield match.span()


def canonical(text: str) -> str:
    return " ".join(text.casefold().split())


def context_key(context: str) -> str:
    """Equal for contexts that differ only in case or spacing."""
    return digest([canonical(context)])
