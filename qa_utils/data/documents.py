"""From a text, Markdown, PDF, Word or HTML file to its text, with the page or heading of each place in it."""

import re
import zipfile
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from qa_utils.data.pdf_pages import read_pdf, without_margins
from qa_utils.data.text import sentence_spans
from qa_utils.errors import UserError
from qa_utils.files import digest

MAX_DOCUMENT_CHARACTERS = 10_000_000
MAX_MARKUP_BYTES = 50_000_000  # of a text, Markdown or HTML file, or of the XML in a Word file
TEXT_SUFFIXES, MARKDOWN_SUFFIXES = (".txt", ".text", ""), (".md", ".markdown")
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
SUFFIXES = (*TEXT_SUFFIXES, *MARKDOWN_SUFFIXES, *HTML_SUFFIXES, ".pdf", ".docx")
NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")  # no workbook can hold these
EVIDENCE_REACH = 200  # characters on each side of an answer
OLE_MAGIC = b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True)
class Document:
    text: str
    sections: Sequence[tuple[int, str]] = ()
    """Where each page begins and its number or, in a document without pages, each heading and its words."""
    status: str = ""
    """The parts that could not be read."""

    def page_at(self, offset: int) -> str:
        index = bisect_right(self.sections, offset, key=lambda section: section[0])
        return self.sections[index - 1][1] if index else ""

    def evidence_for(self, span: tuple[int, int]) -> str:
        """The sentences that a span lies in, on one line, and cut short where they run far past it."""
        start, end = span
        first, last = max(0, start - 2 * EVIDENCE_REACH), end + 2 * EVIDENCE_REACH
        sentences = [(first + a, first + b) for a, b in sentence_spans(self.text[first:last])]
        edges = [edge for a, b in sentences if a < end and start < b for edge in (a, b)]
        before, after = self.text[min([start, *edges]) : start], self.text[end : max([end, *edges])]
        if len(before) > EVIDENCE_REACH:
            before = "… " + re.sub(r"^\S{0,30}\s", "", before[-EVIDENCE_REACH:])
        if len(after) > EVIDENCE_REACH:
            after = re.sub(r"\s\S{0,30}$", "", after[:EVIDENCE_REACH]) + " …"
        return " ".join((before + self.text[start:end] + after).split())

    def source_of(self, span: tuple[int, int]) -> dict[str, str]:
        """A span's `page` and `evidence` columns."""
        return {"page": self.page_at(span[0]), "evidence": self.evidence_for(span)}

    @cached_property
    def fingerprint(self) -> str:
        """Of the words alone, so that other line breaks are no change. Empty if nothing was read."""
        return digest([" ".join(self.text.split())])[:10] if self.text else ""


def read_document(path: Path, encoding: str = "utf-8") -> Document:
    """Read a file, or raise a UserError whose message is the cause alone, as a sheet's `status` shows it."""
    try:
        document = _read_by_suffix(path, encoding)
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError("missing: there is no such file") from error
    except OSError as error:
        raise UserError(f"unreadable: {error.strerror or error}") from error
    except Exception as error:  # on damaged files, the parsers raise errors of every kind
        raise UserError(f"broken: not a whole {path.suffix} file ({type(error).__name__}: {error!s:.100})") from error
    _check_length(len(document.text))
    if not document.text.strip():
        raise UserError("empty: it holds no text; if it shows a scan, run OCR on it")
    return Document(NOT_TEXT.sub(" ", document.text), document.sections, document.status)


def _read_by_suffix(path: Path, encoding: str) -> Document:
    suffix, size = path.suffix.lower(), path.stat().st_size
    if suffix not in SUFFIXES or not path.is_file():
        raise UserError("unsupported: save it as PDF, Word (.docx), HTML, Markdown or text (.txt)")
    if not size:
        return Document("")
    if suffix == ".pdf":
        return _from_pages(*read_pdf(path, MAX_DOCUMENT_CHARACTERS))
    if suffix == ".docx":
        return _from_html(_word_as_html(path))
    _check_size(size)
    if suffix in HTML_SUFFIXES:
        from w3lib.encoding import html_to_unicode

        return _from_html(html_to_unicode(None, path.read_bytes())[1])
    text = read_text(path, encoding, "--document_encoding")
    _check_length(len(text))
    if suffix in MARKDOWN_SUFFIXES:
        from markdown_it import MarkdownIt

        return _from_html(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text))
    return _from_pages(without_margins(text.split("\f"))) if "\f" in text else Document(text)


def _check_size(size: int) -> None:
    if size > MAX_MARKUP_BYTES:
        raise UserError(f"too long: over the limit of {MAX_MARKUP_BYTES // 10**6} MB of text and markup; split it")


def _check_length(characters: int) -> None:
    if characters > MAX_DOCUMENT_CHARACTERS:
        raise UserError(f"too long: over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters; split it")


def read_text(path: Path, encoding: str, flag: str) -> str:
    advice = f"save it as UTF-8, or give {flag}, such as cp1252 or utf-16"
    try:
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise UserError(f"unreadable: not {encoding} text; {advice}") from error
    if "\0" in text:
        raise UserError(f"unreadable: it holds zero bytes, so it is not {encoding} text; {advice}")
    return text


def _from_pages(pages: Sequence[str], status: str = "") -> Document:
    starts = accumulate((len(page) + 1 for page in pages[:-1]), initial=0)
    return Document("\n".join(pages), tuple((start, str(number)) for number, start in enumerate(starts, 1)), status)


def _word_as_html(path: Path) -> str:
    import mammoth

    with path.open("rb") as file:
        if file.read(4) == OLE_MAGIC:
            raise UserError("locked: it needs a password, or is an old .doc file; save it as .docx without a password")
        _check_size(sum(part.file_size for part in zipfile.ZipFile(file).infolist() if part.filename.endswith(".xml")))
        return mammoth.convert_to_html(file, convert_image=lambda image: []).value


def _from_html(html: str) -> Document:
    import lxml.html
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.html_engine import Inscriptis
    from inscriptis.model.config import ParserConfig

    if not html.strip():
        return Document("")
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True)
    tree = lxml.html.document_fromstring(html.encode(errors="replace"), parser)
    for hidden in tree.xpath("//del | //s | //strike | //script | //style | //template | //body//*[@hidden]"):
        hidden.drop_tree()
    _check_length(int(tree.xpath("string-length(normalize-space())")))  # before the slow part
    # Inscriptis sets a table's cells side by side, which interleaves their lines. Let each row run on instead.
    for cell in tree.xpath("//td | //th"):
        cell.tag, cell.tail = "span", " " if cell.getnext() is None or cell.find("p") is not None else " | "
    for block in tree.xpath("//table | //tr"):
        block.tag = "div"
    rules = {f"h{level}": ["heading"] for level in range(1, 7)}
    # The default profile pads every <span>, which would cut a word that is partly styled.
    page = Inscriptis(tree, ParserConfig(css=CSS_PROFILES["strict"].copy(), annotation_rules=rules))
    text = page.get_text()
    headings = ((each.start, " ".join(text[each.start : each.end].split())[:200]) for each in page.get_annotations())
    return Document(text, tuple(sorted(heading for heading in headings if heading[1])))
