"""A corrected sheet as labels, and typed values in both directions."""

import csv
from datetime import date, datetime

import openpyxl
import pytest
from conftest import REPO
from hypothesis import given
from hypothesis import strategies as st

from qa_utils.data.placing import place_label
from qa_utils.data.reader import read_examples
from qa_utils.data.values import value_of
from qa_utils.errors import UserError

LEASE = (
    "This lease of May 20, 2014 is between ACME, INC. and Birch Ltd. It runs for three (3) years.\n"
    "Birch Ltd pays $4,500.00 within 15 days, or 5% more. Pets: None."
)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "a.txt").write_text(LEASE)

    def read(*rows, header=("document", "question", "answer", "checked", "start", "end"), training=True):
        with (tmp_path / "sheet.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *([*row, *[""] * (len(header) - len(row))] for row in rows)])
        return read_examples(tmp_path / "sheet.csv", training=training)

    return read


def labels(examples):
    return {example.question: example.answers for example in examples}


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ("May 20, 2014", "2014-05-20"),
        ("15th day of\nDecember, 1997", "1997-12-15"),
        ("first of Sept. 2020", "2020-09-01"),
        ("20.05.2014", "2014-05-20"),
        ("May 2014", "2014-05"),
        ("three (3) years", "3 years"),
        ("one hundred and eighty days", "180 days"),
        ("thirty (30) business days", "30 business days"),
        ("$4,500", "4500"),
        ("$1.5 million", "1500000"),
        ("five percent (5%)", "5%"),
        ("-5", "-5"),
        *((text, text) for text in ["01/02/2024", "31/02/14", "007", "(30)", "3.10", "three (4) years", "4.500,00"]),
        *((text, text) for text in ["May", "555-1234", "30 days after May 20, 2014", "5 kg"]),
    ],
)
def test_the_value_of_an_answer(answer, value):
    assert value_of(answer) == value


@pytest.mark.parametrize(
    ("typed", "found"),
    [
        ("2014-05-20", "May 20, 2014"),
        ("05/20/14", "May 20, 2014"),
        ("3 years", "three (3) years"),
        ("Acme Inc.", "ACME, INC."),
        ("birch  ltd", "Birch Ltd"),
        ("4500", "$4,500.00"),
        ("five percent", "5%"),
        ("his lease of May 20, 2014 is between ACME", "his lease of May 20, 2014 is between ACME"),
    ],
)
def test_a_typed_label_finds_the_documents_words(typed, found):
    assert {LEASE[start:end] for start, end in place_label(typed, LEASE)} == {found}


@pytest.mark.parametrize("typed", ["2014-05-21", "3 months", "1.5 days", "450", "irch", "..."])
def test_a_label_that_is_only_similar_is_not_placed(typed):
    with pytest.raises(UserError, match="is not in the document"):
        place_label(typed, LEASE)


def test_an_ambiguous_date_is_settled_by_the_document_or_refused():
    assert place_label("01/02/2024", "on 1 February 2024") == [(3, 18)]
    with pytest.raises(UserError, match="type the one that you mean"):
        place_label("01/02/2024", "1 February 2024 or January 2, 2024")


@given(st.dates(date(1900, 1, 1), date(2099, 12, 31)), st.sampled_from(["%B %d, %Y", "%d %b %Y", "%Y/%m/%d"]))
def test_a_dates_value_finds_it_again(day, form):
    written = day.strftime(form)
    assert value_of(written) == day.isoformat()
    assert place_label(day.isoformat(), f"Made {written}.") == [(5, 5 + len(written))]


@given(st.text("0129 ,./-$%()May", max_size=14))
def test_any_answer_has_a_value_and_finds_itself(answer):
    assert isinstance(value_of(answer), str)
    if label := answer.strip():
        assert place_label(label, f"a {label} b", (2, 2 + len(label))) == [(2, 2 + len(label))]


def test_marked_rows_are_a_cells_list_and_the_others_are_rejected(read):
    examples = read(
        ("a.txt", "Who?", "Birch Ltd", "x"),
        ("a.txt", "Law?", "none", "TRUE"),
        ("a.txt", "Who?", "Pets", ""),
        ("a.txt", "When?", "May 20, 2014", "no"),
        (".\\a.txt", "who? ", "Acme Inc.", "✓"),
    )
    assert labels(examples) == {"Law?": (), "Who?": ("ACME, INC.", "Birch Ltd")}
    assert [LEASE[start:end] for start, end in examples[1].spans] == ["ACME, INC.", "Birch Ltd", "Birch Ltd"]
    assert all(example.is_cell and example.context is examples[0].context for example in examples)


def test_without_a_checked_column_every_answer_is_a_label(read):
    rows = [("a.txt", "Who?", "Birch Ltd"), ("a.txt", "Law?", "NONE"), ("a.txt", "When?", "")]
    examples = read(*rows, header=("Document", "Question", "Answer"))
    assert labels(examples) == {"Law?": (), "Who?": ("Birch Ltd",)}
    assert read(*reversed(rows), header=("Document", "Question", "Answer")) == examples


def test_offsets_choose_an_occurrence_but_the_text_wins(read):
    second, none = LEASE.rindex("Birch"), LEASE.index("None")
    confirmed, trimmed, replaced, literal = read(
        ("a.txt", "1", "Birch Ltd", "x", second, second + 9),
        ("a.txt", "2", "Birch", "x", second, second + 9),
        ("a.txt", "3", "Pets", "x", second, second + 9),
        ("a.txt", "4", "None", "x", none, none + 4),
    )
    assert (confirmed.spans, trimmed.spans) == (((second, second + 9),), ((second, second + 5),))
    assert (replaced.answers, literal.answers) == (("Pets",), ("None",))


def test_problems_are_listed_together_and_the_rest_is_used(read, capsys):
    rows = [
        ("a.txt", "Who?", "Birch Ltd", "x"),
        ("a.txt", "Who?", "Acne, Inc.", "x"),
        ("a.txt", "Both?", "NONE", "x"),
        ("a.txt", "Both?", "Pets", "x"),
        ("a.txt", "Empty?", "", "x"),
        ("a.txt", "Unsure?", "Pets", "?"),
        ("a.txt", "Forgotten?", "Pets", ""),
        ("", "Where?", "Pets", "x"),
        ("gone.txt", "Who?", "Pets", "x"),
    ]
    assert labels(read(*rows)) == {"Who?": ("Birch Ltd",)}
    printed = capsys.readouterr().err
    assert "line 3 (a.txt, 'Who?'): 'Acne, Inc.' is not in the document; nearest: 's between ACME, INC." in printed
    for problem in [
        "both NONE and",
        "checked but empty",
        "says '?'",
        "Forgotten?",
        "document is empty",
        "gone.txt: mis",
    ]:
        assert problem in printed
    assert labels(read(*rows, training=False)) == {"Who?": ("Birch Ltd", "Acne, Inc.")}


def test_a_sheet_without_usable_labels_says_why(read):
    with pytest.raises(UserError, match="has no labels"):
        read(("a.txt", "Who?", "Birch Ltd", ""))
    with pytest.raises(UserError, match=r"docs/a.txt: missing.*move a sheet together with its documents"):
        read(("docs/a.txt", "Who?", "Birch Ltd", "x"))
    assert labels(read(("a.txt", "Who?"), training=False)) == {"Who?": None}


def test_a_table_with_a_context_column_is_no_sheet(read):
    (example,) = read(("a.txt", "Who?", "NONE", "NONE did"), header=("document", "question", "answer", "context"))
    assert (example.is_cell, example.answers) == (False, ("NONE",))


def test_a_workbook_whose_cells_became_dates_and_numbers(read, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["my notes"])
    tab = workbook.create_sheet("Labels")
    rows = [("When?", datetime(2014, 5, 20), True), ("Rent?", 4500, 1), ("Fee?", 0.05, "x"), ("Who?", "Pets", False)]
    for row in [["A title"], [], ["document", "question", "answer", "checked"], *(["a.txt", *row] for row in rows)]:
        tab.append(row)
    tab["C6"].number_format = "0%"
    workbook.save(tmp_path / "sheet.xlsx")
    examples = read_examples(tmp_path / "sheet.xlsx", training=True)
    assert labels(examples) == {"When?": ("May 20, 2014",), "Rent?": ("$4,500.00",), "Fee?": ("5%",)}


def test_every_label_of_the_sample_sheet_is_placed(capsys):
    examples = read_examples(REPO / "sample_data/corrected.csv", training=True)
    assert (len(examples), sum(len(example.answers) for example in examples)) == (40, 42)
    assert "could not" not in capsys.readouterr().err
