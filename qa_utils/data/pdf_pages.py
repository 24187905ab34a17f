"""The text of a PDF's pages, less the headers and footers that would split its sentences."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qa_utils.errors import UserError

MAX_PAGES = 5_000
MARGIN_LINES = 4  # at the top and at the bottom of a page
MARGIN_SHARE = 0.4  # of the pages; under a half, since odd and even pages may have different headers
STAMP_WORDS = 8  # a scanner or a filing system may stamp this much text on a scanned page
SCAN_PIXELS = 500_000  # a page at 72 dots an inch
LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}


def read_pdf(path: Path, max_characters: int) -> tuple[list[str], str]:
    """The text of each page, and a status that names the pages that could not be read."""
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it reports each repair, without naming the file
    with path.open("rb") as file:
        reader = pypdf.PdfReader(file)
        if reader.is_encrypted and not reader.decrypt(""):
            raise UserError("locked: it needs a password; save a copy without one")
        if len(reader.pages) > MAX_PAGES:
            raise UserError(f"too long: {len(reader.pages):,} pages, over the limit of {MAX_PAGES:,}; split it")
        texts, broken, characters = [], [], 0
        for number, page in enumerate(reader.pages, 1):
            try:
                texts.append("\n".join([page.extract_text().translate(LIGATURES), *_filled_fields(page)]))
            except Exception:  # pypdf raises errors of every kind on a damaged page, and the others may be whole
                texts.append("")
                broken.append(number)
            characters += len(texts[-1])
            if characters > max_characters:
                raise UserError(f"too long: over the limit of {max_characters:,} characters; split it")
        texts = without_margins(texts)
        pages = enumerate(zip(reader.pages, texts, strict=True), 1)
        scanned = [number for number, (page, text) in pages if number not in broken and _is_scan(page, text)]
    if scanned and len(scanned) == len(texts):
        raise UserError("scanned: its pages are pictures without text; run OCR on it")
    problems = [f"scanned: {_page_list(scanned)} not read; run OCR on it"] if scanned else []
    if broken:
        problems.append(f"broken: {_page_list(broken)} not read")
    if problems and not any(text.strip() for text in texts):
        raise UserError("; ".join(problems))
    return texts, "; ".join(problems)


def _page_list(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 10} more" if len(numbers) > 10 else ""
    return f"{'pages' if len(numbers) > 1 else 'page'} {', '.join(map(str, numbers[:10]))}{more}"


def _filled_fields(page: Any) -> Iterator[str]:
    """What was typed into a form is not among the page's text."""
    for reference in page.annotations or ():
        widget = reference.get_object()
        if not isinstance(widget, dict) or widget.get("/Subtype") != "/Widget":
            continue
        field = widget if "/T" in widget or "/Parent" not in widget else widget["/Parent"]
        if "/V" in field and isinstance(value := field["/V"], str) and value not in ("", "/Off"):
            yield f"{field.get('/TU') or field.get('/T', '')}: {value.removeprefix('/')}"


def _is_scan(page: Any, text: str) -> bool:
    words = len(text.split())
    if words > STAMP_WORDS or len(text.strip()) > 10 * STAMP_WORDS:  # some scripts have no spaces
        return False
    if not words and len(page.images):
        return True
    return any(pixels >= SCAN_PIXELS for pixels in _picture_sizes(page))


def _picture_sizes(holder: Any, depth: int = 0) -> Iterator[int]:
    if depth < 3 and "/Resources" in holder and "/XObject" in holder["/Resources"]:
        for reference in holder["/Resources"]["/XObject"].values():
            item = reference.get_object()
            if item.get("/Subtype") == "/Image":
                yield int(item["/Width"]) * int(item["/Height"])
            else:
                yield from _picture_sizes(item, depth + 1)


def without_margins(pages: Sequence[str]) -> list[str]:
    """Drop the lines that many pages begin or end with. One copy of each stays, since it may hold an answer."""
    lines = [[line.rstrip() for line in page.strip().splitlines()] for page in pages]
    edges = [_edge_lines(page) for page in lines]
    counts: Counter[str] = Counter()
    for number, (page, (top, bottom)) in enumerate(zip(lines, edges, strict=True)):
        counts.update({key for at in top + bottom for key in _keys(page[at], number, len(pages))})
    enough = max(2, MARGIN_SHARE * len(pages))

    bodies, last_seen = [], {}
    for number, (page, (top, bottom)) in enumerate(zip(lines, edges, strict=True)):
        dropped = set()
        for edge in (top, bottom) if number else (bottom,):  # the first page's header splits no sentence
            for at in edge:
                repeated = [key for key in _keys(page[at], number, len(pages)) if counts[key] >= enough]
                if not repeated:
                    break
                dropped.add(at)
                is_page_number = "\0" in repeated[0] and not any(map(str.isalpha, repeated[0]))
                if not is_page_number:
                    last_seen[repeated[0]] = number, at
        bodies.append("\n".join(line for at, line in enumerate(page) if at not in dropped).strip())
    on_first_page = set(bodies[0].splitlines()) if bodies else set()
    for number, at in sorted(set(last_seen.values())):
        if lines[number][at] not in on_first_page:
            bodies[number] += f"\n{lines[number][at]}"
    return bodies


def _edge_lines(page: Sequence[str]) -> tuple[list[int], list[int]]:
    """The first and the last lines that are not blank, each from the edge inwards."""
    filled = [at for at, line in enumerate(page) if line]
    return filled[:MARGIN_LINES], filled[::-1][:MARGIN_LINES]


def _keys(line: str, page_number: int, page_count: int) -> Iterator[str]:
    """The line, and the line with each possible page number as its distance from the true one.

    Lines that differ in any other number, such as each page's total, are content.
    """
    line = " ".join(line.split())
    yield line
    for number in re.finditer(r"(?<![\d.,])\d{1,4}(?![.,]?\d)", line[:200]):
        if int(number[0]) <= page_count + 20:
            yield f"{line[: number.start()]}\0{int(number[0]) - page_number}\0{line[number.end() :]}"
