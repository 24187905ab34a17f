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
    kinds = _KINDS.take(codes)
    if not kinds.all():
        for code in np.unique(codes[kinds == UNSEEN]).tolist():
            _KINDS[code] = _kind(chr(code))
        kinds = _KINDS.take(codes)
    return kinds


def word_edges(kinds: np.ndarray, is_label: bool = False) -> np.ndarray:
    """For each offset, the end included, whether it lies outside every word and number.

    A person's label may also take "5" from "5km", or leave out an Arabic or Hebrew prefix.
    """
    padded = np.concatenate([[SPACE, SPACE], kinds, [SPACE, SPACE]], dtype=np.uint8, casting="unsafe")
    is_mark = padded == MARK
    if is_mark.any():  # a mark counts as the character that it sits on
        marks = np.flatnonzero(is_mark)
        padded[marks] = padded[::-1][_next_where(~is_mark[::-1], len(padded) - 1 - marks)]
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
    is_edge: np.ndarray  # (tokens, 2): whether an answer can start with the token, and whether one can end with it
    to_content: np.ndarray  # how many tokens on lies the first that has more than spaces and punctuation

    @classmethod
    def find(cls, text: str, offsets: np.ndarray) -> "TokenEdges":
        kinds = character_kinds(text)
        is_printed = kinds != SPACE
        starts, ends = offsets.T
        ends = _next_where(kinds != MARK, ends)  # tokenizers that strip accents leave them out of the offsets
        starts = np.minimum(_next_where(is_printed, starts), ends)
        ends = np.maximum(len(text) - _next_where(is_printed[::-1], len(text) - ends), starts)
        offsets, tokens = np.column_stack([starts, ends]), np.arange(len(offsets), dtype=np.int32)
        has_content = _next_where(kinds >= SYMBOL, starts) < ends
        return cls(
            offsets=offsets,
            is_edge=word_edges(kinds).take(offsets) & (starts < ends)[:, None],
            to_content=_next_where(has_content, tokens) - tokens,
        )

    def __getitem__(self, tokens: slice) -> "TokenEdges":
        return TokenEdges(self.offsets[tokens], self.is_edge[tokens], self.to_content[tokens])


def _next_where(wanted: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each place, moved on to the first that is wanted, or to the end. Few have to move, so only those are searched."""
    wanted, places = np.append(wanted, True), places.copy()
    moving = np.flatnonzero(~wanted.take(places))
    run_starts = np.flatnonzero(wanted[1:] & ~wanted[:-1]) + 1
    places[moving] = run_starts[np.searchsorted(run_starts, places[moving])]
    return places
