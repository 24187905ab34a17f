"""extract.py from documents to a sheet, and again into the corrected sheet."""

import csv
import re
from types import SimpleNamespace

import lxml.html
import openpyxl
import pytest
from conftest import call
from making_documents import make_pdf

import adapt
import extract
from qa_utils import Answerer, UserError, load
from qa_utils.data.reader import read_examples
from qa_utils.data.sheets import COLUMNS
from qa_utils.data.workbooks import workbook_rows
from qa_utils.predict import extraction, loading
from qa_utils.predict.decoding import ScoredSpan

PATTERNS = {"Who?": r"Acme|Birch|=\S+|<script>\S+", "When?": r"May \d+, 2014", "Law?": "Ohio"}
LEASE = "Acme lets the shop to Birch. It opens on May 20, 2014 and shuts on 2 June 2015."


class Matcher:
    """Stands in for a model: the answers to a question are the matches of its pattern."""

    def __init__(self):
        self.patterns, self.read, self.stop_at = dict(PATTERNS), [], None

    def answer(self, examples):
        if examples[0].context == self.stop_at:
            raise KeyboardInterrupt
        self.read += dict.fromkeys(example.context for example in examples)
        return [self.answer_one(example) for example in examples]

    def answer_one(self, example):
        matches = re.finditer(self.patterns[example.question], example.context)
        listed = [ScoredSpan(match[0], *match.span(), 0.95 - match.start() / 1000) for match in matches]
        n_best = listed or [ScoredSpan("", 0, 0, 0.4), ScoredSpan(example.context[:3], 0, 3, 0.1)]
        return SimpleNamespace(listed=listed, n_best=n_best, score=n_best[0].score)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/a.txt").write_text(LEASE)
    (tmp_path / "questions.txt").write_text("\n".join(PATTERNS))
    matcher = Matcher()
    monkeypatch.setattr(loading, "load_mixture", lambda *arguments, **keywords: matcher)
    return matcher


@pytest.fixture(params=["answers.csv", "answers.xlsx"])
def sheet(request, tmp_path, model):
    return tmp_path / request.param


def run(sheet, documents="docs"):
    return extract.extract(documents=documents, questions="questions.txt", output_file=sheet)


def rows_of(sheet):
    if sheet.suffix == ".xlsx":
        return [row for _, row in workbook_rows(sheet, lambda row: "question" in row)]
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def column(sheet, name):
    return [row[name] for row in rows_of(sheet)]


def save(sheet, rows):
    header = list(dict.fromkeys(name for row in rows for name in row))
    table = [header, *([row.get(name, "") for name in header] for row in rows)]
    if sheet.suffix == ".csv":
        with sheet.open("w", encoding="utf-8", newline="") as file:
            return csv.writer(file).writerows(table)
    workbook = openpyxl.load_workbook(sheet) if sheet.exists() else openpyxl.Workbook()
    workbook.remove(workbook.worksheets[0])
    tab = workbook.create_sheet("Answers", 0)
    for row in table:
        tab.append(row)
    workbook.save(sheet)


def edit(sheet, changes):
    save(sheet, [row | changes.get(number, {}) for number, row in enumerate(rows_of(sheet))])


def labels(sheet):
    return {example.question: example.answers for example in read_examples(sheet, training=True)}


def test_a_row_for_each_answer_and_one_for_none(sheet):
    result = run(sheet)
    acme, birch, when, law = rows_of(sheet)
    assert tuple(acme) == COLUMNS
    assert [acme["document"], acme["answer"], birch["answer"], birch["review"]] == ["docs/a.txt", "Acme", "Birch", ""]
    assert (when["value"], LEASE[int(when["start"]) : int(when["end"])]) == ("2014-05-20", "May 20, 2014")
    assert (law["answer"], law["review"], law["evidence"]) == ("NONE", "first", "Acme lets the shop to Birch.")
    assert (result.cells, result.to_review_first, result.unread) == (3, 1, {})
    assert not list(sheet.parent.glob(".*"))


def test_what_was_not_read_gets_a_status_and_never_none(sheet, tmp_path, capsys):
    (tmp_path / "docs/a.txt").rename(tmp_path / "docs/broken.pdf")
    make_pdf(tmp_path / "docs/part.pdf", [[], ["Acme signs."]], scans=[1])
    assert list(run(sheet).unread) == ["docs/broken.pdf", "docs/part.pdf"]
    assert column(sheet, "answer") == ["", "", "", "Acme", "", ""]
    assert [status.split(":")[0] for status in column(sheet, "status")] == ["broken"] * 3 + ["scanned"] * 3
    assert column(sheet, "page")[3] == "2"
    assert "docs/part.pdf: scanned: page 1 not read" in capsys.readouterr().err


def test_users_text_stays_text(sheet, tmp_path):
    (tmp_path / "docs/a.txt").unlink()
    (tmp_path / "docs/a #1 <b>.txt").write_text("By =1+1 and <script>alert(1)</script>")
    page = lxml.html.parse(run(sheet).page)
    assert not page.xpath("//script | //b")
    assert page.xpath("//mark[@class='answer']/text()") == ["=1+1", "<script>alert(1)</script>"]
    assert page.xpath("//h2/a/@href") == ["./docs/a%20%231%20%3Cb%3E.txt"]
    if sheet.suffix == ".csv":
        assert column(sheet, "answer")[0] == "'=1+1"
    else:
        cell = openpyxl.load_workbook(sheet)["Answers"]["C2"]
        assert (cell.value, cell.data_type, cell.number_format) == ("=1+1", "s", "@")
    edit(sheet, {0: {"checked": "x", "answer": "'=1+1", "value": "'=1+1", "evidence": ""}})
    assert labels(sheet) == {"Who?": ("=1+1",)}


def test_text_that_looks_like_a_workbooks_own_xml_stays_text(model, tmp_path):
    sheet, text = tmp_path / "answers.xlsx", "<r>Acme R & D</r>"
    (tmp_path / "docs/a.txt").write_text(text)
    run(sheet)
    workbook = openpyxl.load_workbook(sheet)
    workbook.create_sheet("Notes").append([text])
    workbook.save(sheet)
    run(sheet)
    assert column(sheet, "evidence")[0] == text
    assert openpyxl.load_workbook(sheet)["Notes"]["A1"].value == text


def test_the_overview_and_the_page_show_the_corrections(model, tmp_path):
    run(sheet := tmp_path / "answers.xlsx")
    edit(sheet, {1: {"checked": "x"}, 2: {"checked": "x", "answer": "2015-06-02"}})
    workbook = openpyxl.load_workbook(sheet)
    workbook.create_sheet("Mine").append(["budget", 12])
    workbook.save(sheet)
    page = lxml.html.parse(run(sheet).page)
    workbook = openpyxl.load_workbook(sheet)
    assert list(workbook["Overview"].values)[1] == ("docs/a.txt", "Birch", "2015-06-02", "NONE", None)
    assert workbook["Overview"]["A2"].hyperlink.target.replace("\\", "/") == "docs/a.txt"
    assert list(workbook["Mine"].values) == [("budget", 12)]
    assert page.xpath("//mark[@class='answer']/text()") == ["Birch", "2 June 2015"]
    assert page.xpath("string(//div[@class='text'])") == LEASE
    assert {link[1:] for link in page.xpath("//@href[starts-with(., '#')]")} <= set(page.xpath("//@id"))


def test_extracting_again_keeps_the_users_work(sheet, model, capsys):
    run(sheet)
    acme, birch, when, law = rows_of(sheet)
    added = {"document": "docs/a.txt", "question": "What?", "answer": "the shop", "checked": "x"}
    save(sheet, [added, law | {"My notes": "ask"}, when | {"answer": "2015-06-02"}, birch | {"checked": "x"}, acme])
    saved = sheet.read_bytes()
    model.patterns = dict.fromkeys(PATTERNS, "shop")
    for _ in range(2):
        run(sheet)
        assert [(row["answer"], row["checked"], row["My notes"]) for row in rows_of(sheet)] == [
            ("Birch", "x", ""),
            ("Acme", "", ""),
            ("2015-06-02", "", ""),
            ("shop", "", "ask"),
            ("the shop", "x", ""),
        ]
        assert column(sheet, "review")[2] == "edited, not checked"
        assert re.search(r"edited but not checked.*\n.*'When\?'", capsys.readouterr().err)
    assert labels(sheet) == {"Who?": ("Birch",), "What?": ("the shop",)}
    assert (sheet.parent / f".{sheet.name}.backups/1{sheet.suffix}").read_bytes() == saved


@pytest.mark.parametrize("corrected", ["answer", "value"])
def test_a_correction_in_either_column_is_the_label(sheet, corrected):
    run(sheet)
    edit(sheet, {2: {corrected: "2015-06-02", "checked": "x"}})
    for mark in ("x", "x", ""):
        assert labels(sheet) == {"When?": ("2 June 2015",)}
        edit(sheet, {2: {"checked": mark}})
        run(sheet)
        assert column(sheet, "value")[2] == "2015-06-02"


def test_the_latest_correction_wins(sheet):
    run(sheet)
    edit(sheet, {2: {"answer": "6/2/2015", "checked": "x"}})
    run(sheet)
    assert (column(sheet, "answer")[2], column(sheet, "value")[2]) == ("6/2/2015", "2015-06-02")
    edit(sheet, {2: {"value": "2014-05-20"}})
    assert labels(sheet) == {"When?": ("May 20, 2014",)}


def test_a_date_that_a_spreadsheet_respelt_is_no_edit(sheet, model, capsys):
    run(sheet)
    edit(sheet, {2: {"answer": "20-May-14", "value": "05/20/14"}})
    model.patterns["When?"] = "2 June 2015"
    run(sheet)
    assert column(sheet, "answer")[2] == "2 June 2015"
    assert "edited" not in capsys.readouterr().err


def test_a_deleted_row_stays_deleted(sheet):
    run(sheet)
    save(sheet, rows_of(sheet)[1:])
    run(sheet)
    assert (column(sheet, "answer")[0], column(sheet, "review")[0]) == ("Birch", "edited, not checked")


def test_a_table_of_labels_stays_labels(sheet):
    save(sheet, [{"document": "docs/a.txt", "question": "Who?", "answer": "birch"}])
    run(sheet)
    assert labels(sheet) == {"Who?": ("Birch",)}


def test_a_moved_changed_or_missing_document_is_named(sheet, tmp_path, capsys):
    run(sheet)
    edit(sheet, {1: {"checked": "x"}})
    (tmp_path / "docs").rename(tmp_path / "moved")
    run(sheet, "moved")
    assert "docs/a.txt -> moved/a.txt" in capsys.readouterr().err
    assert set(column(sheet, "document")) == {"moved/a.txt"}

    (tmp_path / "moved/a.txt").write_text(f"Amended. {LEASE}")
    assert labels(sheet) == {"Who?": ("Birch",)}
    assert re.search(r"have changed.*\n  moved/a.txt", capsys.readouterr().err)
    run(sheet, "moved")
    assert column(sheet, "status")[1].startswith("changed")

    (tmp_path / "moved/a.txt").unlink()
    (tmp_path / "moved/b.txt").write_text("Ohio")
    run(sheet, "moved")
    assert [(row["checked"], row["status"][:7]) for row in rows_of(sheet)][-1] == ("x", "missing")


def test_a_stopped_job_continues_with_what_is_left_or_changed(model, tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "GROUP_CELLS", 1)
    (tmp_path / "docs/b.txt").write_text("Birch")
    (tmp_path / "docs/c.txt").write_text("Ohio")
    model.stop_at = "Ohio"
    with pytest.raises(KeyboardInterrupt):
        run(sheet := tmp_path / "answers.csv")
    (tmp_path / "docs/b.txt").write_text("Acme")
    model.stop_at, model.read = None, []
    run(sheet)
    assert model.read == ["Acme", "Ohio"]
    assert [answer for answer in column(sheet, "answer") if answer != "NONE"][2:] == ["May 20, 2014", "Acme", "Ohio"]


def test_the_sheet_may_lie_among_the_documents(model, tmp_path):
    for name in ("one.csv", "one.csv", "two.xlsx"):
        assert run(tmp_path / name, ".").documents == 1


@pytest.mark.parametrize(("name", "message"), [("answers.csv", "left as it is"), ("answers.html", "would be replaced")])
def test_other_files_are_never_overwritten(model, tmp_path, name, message):
    (tmp_path / name).write_text("name,age\nAda,3\n")
    with pytest.raises(UserError, match=message):
        run(tmp_path / "answers.csv")
    assert ((tmp_path / name).read_text(), model.read) == ("name,age\nAda,3\n", [])


def test_one_question_of_many_documents(model, tmp_path):
    make_pdf(tmp_path / "docs/b.pdf", [["A"], ["Birch signs."]])
    (tmp_path / "docs/c.pdf").write_text("broken")
    with pytest.warns(UserWarning, match="c.pdf: broken"):
        found = Answerer(model).ask_documents("Who?", "docs", top_k=2)
    assert [(each.answer, each.document.name, each.page) for each in found] == [
        ("Acme", "a.txt", ""),
        ("Birch", "b.pdf", "2"),
    ]


def test_the_whole_loop_on_the_sample_with_a_tiny_model(tmp_path, tiny_model):
    sheet, run_dir = tmp_path / "answers.xlsx", tmp_path / "run"
    call(extract, sample=True, generalist=tiny_model, output_file=sheet)
    assert len({(row["document"], row["question"]) for row in rows_of(sheet)}) == 50
    count = sum(name < "sample/documents/h" for name in column(sheet, "document"))  # the rows of four documents
    edit(sheet, {number: {"checked": "x"} for number in range(count)})
    checked = column(sheet, "answer")[:count]
    call(adapt, train_file=sheet, run_dir=run_dir, model_name_or_path=tiny_model, num_train_epochs=1)
    call(extract, sample=True, run_dir=run_dir, output_file=sheet)
    assert column(sheet, "answer")[:count] == checked
    for found in load(run_dir).ask_documents("Who?", tmp_path / "sample/documents/bakery_oven.txt"):
        assert found.document.read_text(encoding="utf-8")[found.start : found.end] == found.answer
