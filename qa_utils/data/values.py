"""Dates, numbers and durations in English text: what an answer stands for, and where a typed value stands."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from dateutil import parser as date_parser
from text_to_num import alpha2digit, text2num

# The patterns only say where a value may stand. The libraries decide whether it is one, and which.
MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
DAY = r"(?:\d{1,2}(?:\s?(?:st|nd|rd|th))?|(?:(?:twenty|thirty)[- ])?(?:first|second|third|[a-z]{3,9}th))"
NUMBER_WORD = (
    r"(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million|billion)\b"
)
DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,6}|\d{1,18})(?:\.\d{1,9})?(?![.,]?\d)"
CURRENCY = r"(?:(?:US)?[$€£¥]|USD|EUR|GBP)"
MEASURE = rf"(?:%|per\s?cent\b|dollars\b|euros\b|{CURRENCY}(?!\s?\d))"
VALUE = re.compile(
    rf"""(?<!\w)(?<!\d[.,])(?:
        (?P<iso>\d{{4}}[-/.]\d\d?[-/.]\d\d?)(?:[ T]00:00:00)?
      | (?P<numeric>\d\d?(?P<mark>[-/.])\d\d?(?P=mark)(?:\d{{4}}|\d\d))
      | (?P<worded>(?:{DAY}(?:\s+day)?(?:\s+of)?[\s.-]+{MONTH}|{MONTH}\s+{DAY})[\s,-]+\d{{4}}|\d\d?-{MONTH}-\d\d)
      | (?P<month>{MONTH}(?:\s+of)?[\s,]+\d{{4}}|(?:19|20)\d\d-(?:0[1-9]|1[0-2]))
      | (?P<minus>[-−])?(?:{CURRENCY}\s?)?
        (?:(?P<digits>{DIGITS})(?:\s+(?P<scale>thousand|million|billion)\b)?
          | (?P<words>{NUMBER_WORD}(?:[\s-]+(?:and\s+)?{NUMBER_WORD}){{0,12}}))
        (?:\s*{MEASURE})?(?:\s*\((?:{CURRENCY}\s?)?(?P<repeated>{DIGITS})\s?%?\))?(?:\s*{MEASURE})?
        (?:[\s-]*(?P<working>(?:business|working)\s+)?(?:(?:calendar|consecutive|full)\s+)?
           (?P<unit>second|minute|hour|day|week|month|year)s?)?
    )(?!\w)""",
    re.IGNORECASE | re.VERBOSE,
)
LONGEST_VALUE = 200  # characters


class Value(NamedTuple):
    amount: Decimal | str  # a number, or an ISO date
    unit: str = ""  # "%", or a unit of time

    def __str__(self) -> str:
        if self.unit in ("", "%"):
            return f"{self.amount}{self.unit}"
        return f"{self.amount} {self.unit}{'' if self.amount == 1 else 's'}"


def readings(text: str) -> tuple[Value, ...]:
    """What the whole text may stand for: nothing, one value, or two if it is ambiguous, as 01/02/2024 is."""
    text = " ".join(text.split()).strip(" \"'“”‘’,;:").removesuffix(".")
    if len(text) > LONGEST_VALUE:
        return ()
    if text.startswith("(") and text.endswith(")"):
        inner = readings(text[1:-1])
        # Accountants, and so spreadsheets, read (30) as minus 30.
        negated = [Value(-each.amount) for each in inner if isinstance(each.amount, Decimal) and not each.unit]
        return (*inner, *negated)
    match = VALUE.fullmatch(text)
    return _readings(match) if match else ()


def value_of(answer: str) -> str:
    """An answer as an ISO date, a number or a duration. Any other answer, and an ambiguous one, stays as it is."""
    found = readings(answer)
    is_code = re.fullmatch(r"0\d+", answer)  # such as a postcode, whose zeros matter
    return str(found[0]) if len(found) == 1 and not is_code else " ".join(answer.split())


@lru_cache(maxsize=1)
def values_in(text: str) -> list[tuple[tuple[int, int], tuple[Value, ...]]]:
    """The span and the readings of each value in a text."""
    return [(match.span(), found) for match in VALUE.finditer(text) if (found := _readings(match))]


def _readings(match: re.Match[str]) -> tuple[Value, ...]:
    if match["digits"] or match["words"]:
        return _quantity(match)
    return tuple(Value(date) for date in dict.fromkeys(_dates(match)))


def _dates(match: re.Match[str]) -> Iterator[str]:
    text = match["iso"] or re.sub(r"\bday\b|(?<=\d)\s?(?:st|nd|rd|th)\b", " ", match[0], flags=re.IGNORECASE)
    text = alpha2digit(" ".join(text.split()), "en", threshold=0) if match["worded"] else text
    for day_first in (False, True) if match["numeric"] else (False,):
        with suppress(ValueError, OverflowError):
            date = date_parser.parse(text, dayfirst=day_first, default=datetime(2000, 1, 1)).date().isoformat()
            # dateutil reads 31/02/14 as 14 February 2031, but the year of this form comes last.
            if not match["numeric"] or date[2:4] == text[-2:]:
                yield date[:7] if match["month"] else date


def _quantity(match: re.Match[str]) -> tuple[Value, ...]:
    if match["digits"]:
        amount = Decimal(match["digits"].replace(",", ""))
        if match["scale"]:
            scaled = amount * text2num(f"one {match['scale'].lower()}", "en")
            amount = Decimal(f"{scaled.normalize():f}")
    else:
        try:
            amount = Decimal(text2num(" ".join(match["words"].lower().split()), "en"))
        except ValueError:
            return ()
    if match["repeated"] and Decimal(match["repeated"].replace(",", "")) != amount:
        return ()
    if match["unit"]:
        unit = ("business " if match["working"] else "") + match["unit"].lower()
    else:
        unit = "%" if re.search(r"%|cent\b", match[0], re.IGNORECASE) else ""
    return (Value(-amount if match["minus"] else amount, unit),)
