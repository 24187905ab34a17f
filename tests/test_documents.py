"""Files to text, pages and statuses."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from making_documents import make_docx, make_pdf, pdf_object
from pypdf import PdfWriter
from pypdf.generic import ArrayObject, NameObject, TextStringObject

from qa_utils.data import documents, pdf_pages
from qa_utils.data.document_files import find_documents, name_in_sheet, read_questions
from qa_utils.data.documents import Document, read_document
from qa_utils.data.pdf_pages import without_margins
from qa_utils.errors import UserError


def words(document):
    return " ".join(document.text.split())


def page_of(document, text):
    return document.page_at(document.text.index(text))


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding="utf-8"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_document(tmp_path / name, encoding)

    return read


def test_text_is_the_same_however_it_was_saved(read):
    assert read("a.txt", "\ufeffcafé\r\nau lait").text == read("b.TXT", "café\nau lait").text == "café\nau lait"
    assert read("c.txt", "café".encode("cp1252"), "cp1252").text == "café"
    assert read("d.txt", "a\x02b\ufffec").text == "a b c"
    assert page_of(read("e.txt", "one\ftwo"), "two") == "2"


def test_markdown_loses_its_markup_and_keeps_its_headings(read):
    document = read("a.md", "Intro\n\n# Rent\n\nIt is **$40** a ~~day~~ week.\n\nLate fees\n---\n\n[None](x.html)")
    assert words(document) == "Intro Rent It is $40 a week. Late fees None"
    assert [page_of(document, text) for text in ("Intro", "$40", "None")] == ["", "Rent", "Late fees"]


def test_html_gives_what_a_reader_sees(read):
    document = read(
        "a.html",
        "<title>t</title><style>p {}</style><h2>Café</h2><p>Due in <del>30</del> 4<span>5</span> days<script>x</script>"
        "<p hidden>old</p><table><tr><td>one<br>two<td>three<br>four<tr><td>Total<td>9</table><footer>Acme</footer>",
    )
    assert words(document) == "Café Due in 45 days one two | three four Total | 9 Acme"
    assert page_of(document, "Total") == "Café"
    assert words(read("b.htm", '<meta charset="windows-1252"><p>€5'.encode("cp1252"))) == "€5"


def test_word_has_its_tracked_changes_accepted(tmp_path):
    body = (
        '<w:p><w:pPr><w:pStyle w:val="Heading1"/></w:pPr><w:r><w:t>Term</w:t></w:r></w:p>'
        "<w:p><w:del><w:r><w:delText>two</w:delText></w:r></w:del><w:ins><w:r><w:t>three</w:t></w:r></w:ins>"
        '<w:r><w:t xml:space="preserve"> years</w:t></w:r></w:p>'
    )
    document = read_document(make_docx(tmp_path / "a.docx", body))
    assert (words(document), page_of(document, "three")) == ("Term three years", "Term")


def test_headers_and_footers_split_no_sentence_and_stay_once(tmp_path):
    bodies = ["The rent is", "due on the first", "day of each month."]
    pages = [["Acme lease", body, "Ref. AB-77", f"Page {number} of 3"] for number, body in enumerate(bodies, 1)]
    document = read_document(make_pdf(tmp_path / "a.pdf", pages))
    assert "The rent is due on the first day of each month." in words(document)
    assert document.text.count("Acme lease") == document.text.count("Ref. AB-77") == 1
    assert [page_of(document, body) for body in bodies] == ["1", "2", "3"]


def test_lines_that_differ_in_a_number_are_content():
    pages = [
        f"Invoice {1000 + number}\nfor {item}\nTotal: {total}" for number, item, total in [(1, "a", 7), (2, "b", 3)]
    ]
    assert without_margins(pages) == pages


@given(st.lists(st.lists(st.sampled_from(["a", "b b", "c", "d", "e", ""]), max_size=6), min_size=1, max_size=6))
def test_no_line_is_lost_with_the_margins(pages):
    kept = without_margins(["\n".join(page) for page in pages])
    assert len(kept) == len(pages)
    assert set("\n".join(kept).split()) == {word for page in pages for line in page for word in line.split()}


def test_a_scanned_page_is_named_and_a_blank_one_is_not(tmp_path):
    pages = [["The rent is due."], [], [], ["Scanned by phone"], ["A figure and its caption, " * 4]]
    document = read_document(make_pdf(tmp_path / "a.pdf", pages, scans=[3, 4, 5]))
    assert document.status == "scanned: pages 3, 4 not read; run OCR on it"


def test_a_filled_form_field_is_read(tmp_path):
    writer = PdfWriter(clone_from=make_pdf(tmp_path / "a.pdf", [["Form"]]))
    field = pdf_object({"/Subtype": "/Widget", "/T": TextStringObject("Tenant"), "/V": TextStringObject("Acme")})
    writer.pages[0][NameObject("/Annots")] = ArrayObject([field])
    writer.write(tmp_path / "b.pdf")
    assert words(read_document(tmp_path / "b.pdf")) == "Form Tenant: Acme"


def test_a_pdf_is_locked_only_if_it_needs_a_password(tmp_path):
    assert words(read_document(make_pdf(tmp_path / "a.pdf", [["open"]], password=""))) == "open"
    with pytest.raises(UserError, match=r"^locked"):
        read_document(make_pdf(tmp_path / "b.pdf", [["shut"]], password="secret"))
    with pytest.raises(UserError, match=r"^scanned"):
        read_document(make_pdf(tmp_path / "c.pdf", [[], []], scans=[1, 2]))


@pytest.mark.parametrize(
    ("name", "content", "status"),
    [
        ("a.pdf", b"%PDF-1.4 cut off", "broken"),
        ("a.docx", b"PK\x03\x04 cut off", "broken"),
        ("a.docx", b"\xd0\xcf\x11\xe0 and more", "locked"),
        ("a.pdf", b"", "empty"),
        ("a.html", b"<img src=scan.png>", "empty"),
        ("a.txt", "café".encode("cp1252"), "unreadable.*--document_encoding"),
        ("a.txt", "text".encode("utf-16-le"), "unreadable"),
        ("a.png", b"\x89PNG", "unsupported"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(read, name, content, status):
    with pytest.raises(UserError, match=f"^{status}"):
        read(name, content)


def test_limits(read, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_CHARACTERS", 20)
    monkeypatch.setattr(documents, "MAX_MARKUP_BYTES", 1000)
    monkeypatch.setattr(pdf_pages, "MAX_PAGES", 2)
    with pytest.raises(UserError, match="limit of 20 characters"):
        read("a.txt", "x" * 21)
    with pytest.raises(UserError, match="3 pages"):
        read_document(make_pdf(tmp_path / "a.pdf", [["a"], ["b"], ["c"]]))
    with pytest.raises(UserError, match="MB of text and markup"):
        read_document(make_docx(tmp_path / "a.docx", "<w:p/>" * 1000))


def test_evidence_is_the_sentence():
    assert Document("It rains. The rent is\n$40 a week. Pay it.").evidence_for((22, 25)) == "The rent is $40 a week."


@given(st.text("ab .\né日", min_size=1, max_size=900), st.data())
def test_evidence_holds_its_answer_and_little_more(text, data):
    start = data.draw(st.integers(0, len(text) - 1))
    end = data.draw(st.integers(start + 1, len(text)))
    evidence = Document(text).evidence_for((start, end))
    assert " ".join(text[start:end].split()) in evidence
    assert len(evidence) <= end - start + 2 * documents.EVIDENCE_REACH + 4


def test_a_folder_gives_each_document_once(tmp_path):
    for name in ["b.txt", "sub/a.pdf", "photo.png", ".git/config", "~$b.docx", "old.xlsx", "questions.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    found = find_documents([tmp_path, tmp_path / "b.txt"], leave_out=[tmp_path / "questions.txt"])
    assert [name_in_sheet(path, tmp_path / "out/a.csv") for path in found] == [
        "../b.txt",
        "../photo.png",
        "../sub/a.pdf",
    ]
    with pytest.raises(UserError, match="no such file or folder"):
        find_documents([tmp_path / "typo"])


def test_a_name_leads_to_its_document_from_a_linked_folder(tmp_path):
    (tmp_path / "far/away").mkdir(parents=True)
    (tmp_path / "out").symlink_to(tmp_path / "far/away")
    (tmp_path / "a.txt").touch()
    assert (tmp_path / "out" / name_in_sheet(tmp_path / "a.txt", tmp_path / "out/a.csv")).exists()


def test_questions(tmp_path):
    (tmp_path / "q.txt").write_bytes("\ufeffWho?\r\n\r\n When  is it? \r\nwho?".encode())
    assert read_questions(tmp_path / "q.txt", "utf-8") == ["Who?", "When is it?"]
    (tmp_path / "q.txt").write_text("\n")
    with pytest.raises(UserError, match="has 0 questions"):
        read_questions(tmp_path / "q.txt", "utf-8")
