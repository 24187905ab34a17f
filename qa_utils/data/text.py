"""Rules about plain text that several steps must agree on: sentences, whole words, and equal texts."""

import re
import unicodedata
from collections.abc import Iterator

import sentencex

from qa_utils.data.words import is_whole
from qa_utils.files import digest

PLAIN_MARKS = str.maketrans("‘’‚ʼ“”„«»‐‒–—−", "''''" + '"""""' + "-----")
INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")  # soft hyphen, zero-width and direction marks
FILE_NAME = re.compile(  # with spaces only if it starts as a path does
    r"(\S+|([.~]*/|[a-z]:\\).+)\.(txt|md|pdf|docx?|rtf|html?|csv|tsv|jsonl?|xlsx?)(\?\S*)?", re.IGNORECASE
)


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """Character offsets of each sentence, in order, end exclusive. Only whitespace lies around and between them."""
    spans = []
    for boundary in sentencex.get_sentence_boundaries("en", text):
        start, end = boundary["start_index"], boundary["end_index"]
        sentence = text[start:end]
        if sentence.strip():
            spans.append((end - len(sentence.lstrip()), start + len(sentence.rstrip())))
    return spans


def plain_form(text: str) -> str:
    """The text without case, typographic forms or invisible characters."""
    if text.isascii():
        return text.lower()
    return INVISIBLE.sub("", unicodedata.normalize("NFKD", text).casefold().translate(PLAIN_MARKS))


def whole_occurrences(context: str, text: str) -> Iterator[tuple[int, int]]:
    """Each place where `text` stands as whole words, in any case."""
    for match in re.finditer(re.escape(text), context, re.IGNORECASE):
        if is_whole(context, match.span()):
            yield match.span()


def is_file_name(text: str) -> bool:
    """Whether a text is only a document's name, path or address, such as "lease.txt"."""
    return len(text) < 1000 and bool(FILE_NAME.fullmatch(text.strip()))


def canonical(text: str) -> str:
    return " ".join(text.casefold().split())


def context_key(context: str) -> str:
    """Equal for contexts that differ only in case or spacing."""
    return digest([canonical(context)])
