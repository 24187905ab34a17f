"""The whole-word rule: the places in a text at which an answer may begin or end."""

import sys
import unicodedata
from dataclasses import dataclass

import numpy as np

UNSEEN, SPACE, PUNCTUATION, SEPARATOR, MARK, SYMBOL, DIGIT, CASED_LETTER, UNCASED_LETTER = range(9)
# Scripts that put no spaces between words, or none before a particle. Each of their characters is a SYMBOL.
UNSPACED_SCRIPTS = (
    "CJK",
    "HIRAGANA",
    "KATAKANA",
    "HALFWIDTH",
    "IDEOGRAPHIC",
    "HANGUL",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
)
_KINDS = np.zeros(sys.maxunicode + 1, np.uint8)  # by code point, filled as characters are met


def _kind(character: str) -> int:
    category = unicodedata.category(character)
    if character.isspace() or category == "Cc":
        return SPACE
    if category[0] == "M" or category == "Cf":  # accents, vowel signs, soft hyphens and zero-width characters
        return MARK
    if category[0] == "P":
        return SEPARATOR if character in ".," else PUNCTUATION
    if category == "Nd":
        return DIGIT
    if category[0] != "L" or unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS):
        return SYMBOL
    return CASED_LETTER if character.islower() or character.isupper() else UNCASED_LETTER


def character_kinds(text: str) -> np.ndarray:
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    kinds = _KINDS[codes]
    if not kinds.all():
        for code in np.unique(codes[kinds == UNSEEN]).tolist():
            _KINDS[code] = _kind(chr(code))
        kinds = _KINDS[codes]
    return kinds


def word_edges(kinds: np.ndarray, is_label: bool = False) -> np.ndarray:
    """For each offset, the end included, whether it lies outside every word and number.

    A person's label may also take "5" from "5km", or leave out an Arabic or Hebrew prefix.
    """
    padded = np.concatenate([[SPACE, SPACE], kinds, [SPACE, SPACE]], dtype=np.uint8, casting="unsafe")
    is_mark = padded == MARK
    if is_mark.any():  # a mark counts as the character that it sits on
        padded = padded[np.maximum.accumulate(np.where(is_mark, 0, np.arange(len(padded))))]
    is_digit, is_separator = padded == DIGIT, padded == SEPARATOR
    in_number = is_digit.copy()
    in_number[1:-1] |= is_digit[:-2] & is_separator[1:-1] & is_digit[2:]
    in_word = padded == CASED_LETTER if is_label else padded >= DIGIT
    before, after = slice(1, -2), slice(2, -1)
    is_inside = (in_word[before] & in_word[after]) | (in_number[before] & in_number[after])
    return ~(is_inside | (is_mark[after] & (padded[before] != SPACE)))


def is_whole(context: str, span: tuple[int, int]) -> bool:
    """Whether a label is whole words: false for "art" in "party" and for "40" in "40,000"."""
    for offset in span:
        first = max(0, offset - 4)
        if not word_edges(character_kinds(context[first : offset + 2]), is_label=True)[offset - first]:
            return False
    return True


@dataclass(frozen=True)
class TokenEdges:
    """Tokens as parts of answers."""

    offsets: np.ndarray  # (tokens, 2): without the spaces around a token, and with the accents after it
    can_start: np.ndarray
    can_end: np.ndarray
    has_content: np.ndarray  # more than spaces and punctuation

    @classmethod
    def find(cls, text: str, offsets: np.ndarray) -> "TokenEdges":
        kinds, places = character_kinds(text), np.arange(len(text) + 1)

        def next_where(wanted: np.ndarray) -> np.ndarray:
            return np.minimum.accumulate(np.where(np.append(wanted, True), places, len(text))[::-1])[::-1]

        last_printed = np.maximum.accumulate(np.where(np.append(True, kinds != SPACE), places, 0))
        starts, ends = offsets.T
        ends = next_where(kinds != MARK)[ends]  # tokenizers that strip accents leave them out of the offsets
        starts = np.minimum(next_where(kinds != SPACE)[starts], ends)
        ends = np.maximum(last_printed[ends], starts)
        edges, is_printed = word_edges(kinds), starts < ends
        return cls(
            offsets=np.column_stack([starts, ends]),
            can_start=is_printed & edges[starts],
            can_end=is_printed & edges[ends],
            has_content=next_where(kinds >= SYMBOL)[starts] < ends,
        )

    @classmethod
    def join(cls, parts: "list[TokenEdges]") -> "TokenEdges":
        return cls(
            offsets=np.concatenate([part.offsets for part in parts]),
            can_start=np.concatenate([part.can_start for part in parts]),
            can_end=np.concatenate([part.can_end for part in parts]),
            has_content=np.concatenate([part.has_content for part in parts]),
        )
