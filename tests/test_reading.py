import csv
import gzip
import io
import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from qa_utils.data.answer_spans import find_occurrences
from qa_utils.data.examples import Example
from qa_utils.data.reader import MAX_CONTEXT_CHARACTERS, ReadOptions, read_examples
from qa_utils.errors import UserError

CONTEXT = 'The café opened in 1956; its owner, Zoë, sells "rye" bread.\nIt seats 40.'
QUESTIONS = [("a", "When did it open?", "1956", 19), ("b", "Who owns it?", "Zoë", 36)]
EXPECTED = [Example(i, q, CONTEXT, (a,), ((at, at + len(a)),)) for i, q, a, at in QUESTIONS]
RECORDS = [example.to_record() for example in EXPECTED]
EXPORTS = Path(__file__).parent / "exports"
HEADER = ["question", "context", "answer"]
PROPERTY = settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def read(tmp_path):
    def read(content, training=True, **flags):
        path = tmp_path / "data"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [replace(e, source="") for e in read_examples(path, ReadOptions(**flags), training=training)]

    return read


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(*rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def squad(*qas):
    return json.dumps({"version": "v2.0", "data": [{"paragraphs": [{"context": CONTEXT, "qas": qas}]}]}, indent=1)


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


def task(id_, question, *annotations):
    return {"id": id_, "data": {"text": CONTEXT, "question": question}, "annotations": annotations}


def marked(start, end, **value):
    return {"result": [{"type": "labels", "value": {"start": start, "end": end, "labels": ["Answer"], **value}}]}


def row(answer, start=None, context=CONTEXT):
    return lines({"question": "Q?", "context": context, "answer": answer, "answer_start": start})


def mrqa(id_, question, text, start):
    detected = [{"text": text, "char_spans": [[start, start + len(text) - 1]]}]
    return {"id": "other", "qid": id_, "question": question, "answers": [text], "detected_answers": detected}


SHEET = table(HEADER, *[(q, CONTEXT, a) for _, q, a, _ in QUESTIONS])
FILES = {
    "own": lines(*RECORDS),
    "list": json.dumps(RECORDS, indent=2),
    "wrapped list": json.dumps({"data": RECORDS}),
    "squad": squad(
        *[{"id": i, "question": q, "answers": [{"text": a, "answer_start": s}]} for i, q, a, s in QUESTIONS]
    ),
    "mrqa": lines({"header": {}}, {"context": CONTEXT, "qas": [mrqa(*question) for question in QUESTIONS]}),
    "tsv": table(["id", *HEADER], *[(i, q, CONTEXT, a) for i, q, a, _ in QUESTIONS], delimiter="\t"),
    "pandas": table(["", *RECORDS[0]], *[(n, *record.values()) for n, record in enumerate(RECORDS)]),
    "label studio": json.dumps([task(i, q, marked(s, s + len(a), text=a)) for i, q, a, s in QUESTIONS]),
    "label studio, no text": json.dumps([task(i, q, marked(s, s + len(a))) for i, q, a, s in QUESTIONS]),
    "label studio, minimal": json.dumps(
        [
            {"id": i, "text": CONTEXT, "question": q, "answer": [{"start": s, "end": s + len(a), "text": a}]}
            for i, q, a, s in QUESTIONS
        ]
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_text_format_gives_the_same_examples(read, name):
    text = FILES[name]
    for content in text, gzip.compress(text.encode()), "\ufeff\n" + text.replace("\n", "\r\n") + "\r\n":
        assert read(content) == read(content, training=False) == EXPECTED


def test_parquet(read):
    assert read(parquet(RECORDS)) == EXPECTED
    gaps = [{"id": 7.0, "question": "Q?", "context": CONTEXT, "answer": "Zoë", "answer_start": float("nan")}]
    assert [(e.id, e.spans) for e in read(parquet(gaps))] == [("7", ((36, 39),))]


@pytest.mark.parametrize(
    ("source", "call"),
    [("hf://datasets/o/n:dev", ("o/n", None, "dev")), (Path("hf://datasets/n:de:dev[:5]"), ("n", "de", "dev[:5]"))],
)
def test_hub_data_set(monkeypatch, source, call):
    import datasets

    stored = {call: datasets.Dataset.from_list(RECORDS)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config, split: stored[name, config, split])
    assert [replace(example, source="") for example in read_examples(source)] == EXPECTED
    with pytest.raises(UserError, match="cannot load hf://datasets/other:dev"):
        read_examples("hf://datasets/other:dev")
    with pytest.raises(UserError, match="NAME:SPLIT"):
        read_examples("hf://datasets/no_split")


@pytest.mark.parametrize(
    "content",
    [
        table(HEADER, *[(q, CONTEXT, a) for _, q, a, _ in QUESTIONS], delimiter=";"),
        table(HEADER, *[(f" {q} ", CONTEXT, f"{a} ") for _, q, a, _ in QUESTIONS]),
        "My questions,,\n,,\n" + SHEET + ",,\n\n",
        "sep=,\n" + SHEET,
        SHEET.replace("question,context,answer", "Question, CONTEXT, Answer Text"),
        SHEET + SHEET,
    ],
)
def test_a_sheet_as_people_save_it(read, content):
    assert read(content) == read(SHEET)


def test_made_ids_follow_the_content(read):
    first, second = read(SHEET)
    assert first.context is second.context
    assert first.id != second.id
    assert read(table(HEADER, (second.question, CONTEXT + " ", "Zoë")))[0].id == second.id
    assert read(table(HEADER, (second.question, "Zoë does.", "Zoë")))[0].id not in (first.id, second.id)


def test_column_flags_and_marker(read):
    flags = {"question_column": "Frage", "context_column": "doc", "answer_column": "gold", "id_column": "key"}
    flags |= {"answer_start_column": "at", "domain_column": "area", "no_answer_marker": "NONE"}
    content = table(
        ["key", "frage", "doc", "gold", "at", "area"], [1, "Q?", "a b a", "a", 4, "x"], [2, "R?", "a", "NONE", "", ""]
    )
    assert read(content, **flags) == [Example("1", "Q?", "a b a", ("a",), ((4, 5),), "x"), Example("2", "R?", "a", ())]
    for name in "own", "squad", "mrqa":
        assert read(FILES[name], **flags) == EXPECTED


@pytest.mark.parametrize("role", ["question", "context", "answer", "answer_start", "id", "domain"])
def test_a_mistyped_column_is_not_replaced_by_the_usual_one(read, role):
    with pytest.raises(UserError, match=f"--{role}_column"):
        read(SHEET, **{f"{role}_column": "typo"})


def test_domain_and_source(tmp_path):
    path = tmp_path / "mixed"
    path.write_text(lines(RECORDS[0] | {"domain": "own"}, RECORDS[1]))
    assert [(e.domain, e.source) for e in read_examples(path, domain="d")] == [("own", str(path)), ("d", str(path))]


def test_repeated_rows_merge_and_every_id_stays(read, capsys):
    rows = [("Q?", CONTEXT, answer) for answer in ("1956", "NONE", "in 1956")]
    (example,) = read(table(HEADER, *rows), no_answer_marker="NONE")
    assert (example.answers, example.spans) == (("1956", "in 1956"), ((19, 23), (16, 23)))
    assert "repeated questions merged: 2" in capsys.readouterr().err
    numbered = table(["id", *HEADER], *[(n, *cells) for n, cells in enumerate(rows)])
    assert read(numbered, no_answer_marker="NONE") == [replace(example, id=id_) for id_ in "012"]


def test_squad_repeats_keep_their_own_answers(read):
    qas = [{"id": i, "question": "Q?", "answers": [{"text": a, "answer_start": s}]} for i, _, a, s in QUESTIONS]
    assert [(e.id, e.answers) for e in read(squad(*qas))] == [("a", ("1956",)), ("b", ("Zoë",))]


def test_mrqa_trains_on_spans_and_scores_against_answers(read):
    question = mrqa("a", "Q?", "1956", 19) | {"answers": ["the year 1956"]}
    hub = question | {"context": CONTEXT, "detected_answers": {"char_spans": [{"start": [19], "end": [22]}]}}
    for record in {"context": CONTEXT, "qas": [question]}, hub:
        assert [(e.answers, e.spans) for e in read(lines(record))] == [(("the year 1956",), ((19, 23),))]


@pytest.mark.parametrize(
    "content",
    [
        squad({"id": "a", "question": "Q?", "answers": [], "is_impossible": True}),
        row({"text": [], "answer_start": []}),
        row("{'text': array([], dtype=object), 'answer_start': array([], dtype=int32)}"),
    ],
)
def test_unanswerable(read, content):
    assert read(content)[0].answers == ()


@pytest.mark.parametrize(
    "content",
    [
        table(HEADER, ("Q?", CONTEXT, " ")),
        row(None),
        row({"text": [""], "answer_start": [-1]}),
        squad({"id": "a", "question": "Q?", "answers": []}),
        json.dumps([task(1, "Q?", {"result": []})]),
    ],
)
def test_an_empty_answer_is_unanswerable_only_on_request(read, content):
    assert read(content, training=False)[0].answers is None
    assert read(content, no_answer_marker="")[0].answers == ()
    with pytest.raises(UserError, match="the answer is empty"):
        read(content)


def test_a_skipped_label_studio_task_is_never_unanswerable(read):
    content = json.dumps([task(1, "Q?", marked(19, 23) | {"was_cancelled": True})])
    assert read(content, training=False, no_answer_marker="")[0].answers is None


@pytest.mark.parametrize(
    ("context", "answer", "start", "spans", "note"),
    [
        ("art, party, art", "art", None, [(0, 3), (12, 15)], ""),
        ("40,000 or 140 or 40.", "40", None, [(17, 19)], ""),
        ("他在北京工作", "北京", None, [(2, 4)], ""),
        ("see [1] or 2", "[1]", None, [(4, 7)], ""),
        ("in 1956", 1956, "3.0", [(3, 7)], ""),
        ("party", "art", 1, [(1, 4)], ""),
        ("a cat, a cat", " cat ", 8, [(9, 12)], ""),
        ("a b", "['a' 'b']", None, [(0, 1), (2, 3)], ""),
        ("a a", "{'text': array(['a'], dtype=object), 'answer_start': array([2])}", None, [(2, 3)], ""),
        ("a cat, a cat", "cat", 7, [(9, 12)], "shifted offsets repaired: 1"),
        ("a cat, a cat", "cat", 900, [(2, 5), (9, 12)], "far-off offsets ignored: 1"),
        ("by Zoe\u0308\n O’Neil.", "zoë o'neil", None, [(3, 15)], "despite case, spacing or typography: 1"),
        ("So it's good.", "it 's good", "(3, 12)", [(3, 12)], "from their start and end: 1"),
    ],
)
def test_locating_answers(read, capsys, context, answer, start, spans, note):
    (example,) = read(row(answer, start, context))
    assert list(example.spans) == spans
    assert all(context[start:end] in example.answers for start, end in spans)
    report = capsys.readouterr().err
    assert note in report if note else not report


def test_prediction_keeps_what_training_refuses(read):
    assert [(e.answers, e.spans) for e in read(row("Paris"), training=False)] == [(("Paris",), ())]
    assert [e.context for e in read(row(None, context=None) + row(None), training=False)] == ["", CONTEXT]
    with pytest.raises(UserError, match="the question is empty"):
        read(table(HEADER, (" ", CONTEXT, "")), training=False)


def test_skipping_bad_records(read, capsys):
    assert read(row("Paris") + FILES["own"], skip_bad_records=True) == EXPECTED
    assert "bad records skipped: 1 (first skipped: line 1: the answer 'Paris'" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"no usable questions.*Paris"):
        read(row("Paris"), skip_bad_records=True)


BAD_FILES = {
    "is empty": " \n",
    "no usable questions": table(HEADER),
    r"line \d+, column \d+: the JSON is cut off": FILES["squad"][:-40],
    r"line 2, column \d+: the JSON is cut off": FILES["own"][:-9],
    "line 4: the table is cut off": SHEET[:-12],
    "cut off or damaged: Compressed": gzip.compress(FILES["own"].encode())[:-20],
    "cut off or damaged: .*Parquet": parquet(RECORDS)[:-20],
    "4 cells under 3 columns": "question,context,answer\nQ?,one, two,two\n",
    "same name": table([*HEADER, "Answer"], "abbb"),
    "not utf-8 text .*invalid.*--encoding": SHEET.encode("cp1252"),
    "not utf-8 text .*zero bytes": row("a", context="a").encode("utf-16-le"),
    "save it as CSV": b"PK\x03\x04....",
    "not JSON, Parquet or a table": "Some notes.\n",
    "not laid out as any known format": '{"data": [{"paragraphs": [{"qas": [7]}]}]}',
    "JSON cannot be read": "[" * 100_000,
    "line 2, question 'a': an earlier, different question": lines(RECORDS[0], RECORDS[1] | {"id": "a"}),
    "the context is empty": row("a", context=" "),
    "the context should be text": row("a", context=["a"]),
    "surrogate": row("a", context="a \ud83d"),
    "over the limit of 2,000,000": table(HEADER, ("Q?", "a" * (MAX_CONTEXT_CHARACTERS + 1), "a")),
    "line 6: the answer 'Paris' is not in its context": SHEET + "Q?,Rome,Paris\n",
    "the answer 'art' is not in its context": row("art", context="a party"),
    "the answer 'Rome' is not in its context": row({"text": ["1956", "Rome"], "answer_start": [19, 3]}),
    "whole number": row("1956", "soon"),
    "char_spans": lines({"context": "short", "qas": [mrqa("a", "Q?", "1956", 19)]}),
    "training needs answers": table(HEADER[:2], ("Q?", CONTEXT)),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_input_names_the_file_and_the_cause(read, message):
    with pytest.raises(UserError, match=f"/data.*{message}"):
        read(BAD_FILES[message])


def test_a_missing_file_is_not_looked_up_on_the_hub():
    with pytest.raises(UserError, match="cannot read owner/name:train: No such file"):
        read_examples("owner/name:train")


def test_encoding_flag(read):
    for encoding in "cp1252", "utf-16":
        assert read(SHEET.encode(encoding), encoding=encoding) == read(SHEET)
    with pytest.raises(UserError, match="not a known text encoding"):
        read(SHEET, encoding="nonsense")


def test_a_context_at_the_limit(read):
    context = "a " * (MAX_CONTEXT_CHARACTERS // 2 - 2) + "last"
    assert read(table(HEADER, ("Q?", context, "last")))[0].spans == ((len(context) - 4, len(context)),)


@pytest.mark.parametrize(
    ("context", "label"),
    [
        ("Signed on January 5, 2019.", "January 9, 2019"),
        ("Signed on January 19, 2019.", "January 9, 2019"),
        ("The price is 1,500,000 euros.", "is 1,000 euros"),
    ],
)
def test_stale_offsets_never_replace_a_label_with_other_words(read, context, label):
    with pytest.raises(UserError, match="not in its context"):
        read(row(label, f"(10, {len(context) - 1})", context))
    amended = f"{context} Amended: {label}."
    assert read(row(label, f"(10, {len(context) - 1})", amended))[0].answers == (label,)


def test_a_shortened_label_takes_its_whole_span(read):
    assert read(row("bass is clear", "(4, 25)", "The bass, too, is clear"))[0].spans == ((4, 23),)


def test_the_marker_swallows_no_true_answer(read):
    content = row("none", context="Fees: none.") + row("NONE", context="None yet. NONE") + row("None", context="Free.")
    assert [example.answers for example in read(content, no_answer_marker="NONE")] == [("none",), (), ()]


@pytest.mark.parametrize("invisible", "\u00ad\u200b\u200d\u2060\ufeff")
def test_invisible_characters_hide_no_answer_and_end_no_word(read, invisible):
    context = f"The land{invisible}lord pays."
    assert read(row("landlord", context=context))[0].spans == ((4, 13),)
    assert find_occurrences(context, "lord") == []


def test_an_occurrence_keeps_its_accent():
    assert find_occurrences("café cafe\u0301 cafe", "cafe") == [(11, 15)]
    assert find_occurrences("café cafe\u0301 cafe", "CAFÉ") == [(0, 4), (5, 10)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("argilla_nested.json", {"r1": "Mara Quill"}),
        ("doccano.jsonl", {"1": "Mara Quill"}),
        ("haystack_shared_id.json", {"3": "Mara Quill", "3/8": "Tomas Reed"}),
        ("label_studio_completions.json", {"1": "Mara Quill"}),
        ("label_studio_storage.json", {"1": "Mara Quill"}),
        ("mrqa_flat_spans.jsonl", {"f1": "Tarn Island"}),
    ],
)
def test_annotation_exports(name, expected):
    examples = read_examples(EXPORTS / name, training=True)
    assert {e.id: e.context[start:end] for e in examples for start, end in e.spans} == expected
    assert {e.id: answer for e in examples for answer in e.answers} == expected


@pytest.mark.parametrize("training", [True, False])
def test_a_files_name_is_not_taken_for_a_context(training):
    with pytest.raises(UserError, match=r"record 1.*the name of a file, '/data/upload"):
        read_examples(EXPORTS / "label_studio_file_path.json", training=training)


@pytest.mark.parametrize(
    "fields",
    [
        {"question": "Q?", "label": [{"start": 19, "end": 23, "text": "1956", "labels": ["Answer"]}]},
        {"question": "Q?", "reply": [{"start": 19, "end": 23, "labels": ["Answer"]}]},
        {"question": "Q?", "entities": [{"label": "Answer", "start_offset": 19, "end_offset": 23}]},
        {"meta": {"question": "Q?"}, "labels": [[19, 23, "Answer"]]},
    ],
)
def test_flat_exports_name_their_spans_freely(read, fields):
    assert [(e.answers, e.spans) for e in read(lines({"text": CONTEXT} | fields))] == [(("1956",), ((19, 23),))]


def doccano(context, start, end):
    return lines({"question": "Q?", "text": context, "label": [[start, end, "Answer"]]})


COUNTS = {
    "characters": len,
    "UTF-16": lambda text: len(text.encode("utf-16-le")) // 2,
    "without CR": lambda text: len(text.replace("\r\n", "\n")),
}


@PROPERTY
@given(st.lists(st.sampled_from(["😀 ", "\r\n", "so ", "it is "]), max_size=12), st.sampled_from(list(COUNTS)))
def test_a_span_without_text_is_read_rightly_or_refused(read, pieces, count):
    before = "".join(pieces)
    start = COUNTS[count](before)
    try:
        assert read(doccano(before + "Mara Quill runs it.", start, start + 10))[0].answers == ("Mara Quill",)
    except UserError as error:
        assert "UTF-16" in str(error) and ("😀" in before or "\r" in before)


@pytest.mark.parametrize(("piece", "count"), [("😀", "UTF-16"), ("x\r\n", "without CR")])
def test_offsets_that_were_counted_otherwise(read, piece, count):
    before = piece * 30 + " Bo paid. Then "
    context, start = before + "Bo left, and so did Cy, Di, Ed and Bo.", COUNTS[count](before)
    assert read(row("Bo", start, context))[0].spans == ((len(before), len(before) + 2),)
    start = COUNTS[count](piece * 2 + " ")
    assert read(doccano(piece * 2 + " Mara Quill runs it.", start, start + 10))[0].answers == ("Mara Quill",)


@pytest.mark.parametrize("spans", [[[19.0, 22.0]], [[16, 19]], [[900, 903]]])
def test_mrqa_spans_are_checked_against_their_text(read, spans):
    question = mrqa("a", "Q?", "1956", 19) | {"detected_answers": [{"text": "1956", "char_spans": spans}]}
    assert read(lines({"context": CONTEXT, "qas": [question]}))[0].spans == ((19, 23),)


def test_a_prediction_needs_no_sound_offsets(read):
    odd = lines({"context": "short", "qas": [mrqa("a", "Q?", "1956", 19)]}) + row("1956", "soon")
    assert [e.answers for e in read(odd + doccano("short", 50, 54), training=False)] == [("1956",), ("1956",), None]
    with pytest.raises(UserError, match="does not lie in its context"):
        read(doccano("short", 2, 54))


def test_column_flags_reach_nested_layouts(read):
    qas = [{"key": "k", "frage": "Q?", "gold": [{"text": "1956", "answer_start": 19}]}]
    nested = json.dumps({"data": [{"title": "cafés", "paragraphs": [{"body": CONTEXT, "qas": qas}]}]})
    flags = {"question_column": "frage", "answer_column": "gold", "id_column": "key", "domain_column": "title"}
    assert read(nested, context_column="body", **flags) == [
        Example("k", "Q?", CONTEXT, ("1956",), ((19, 23),), "cafés")
    ]
    assert read(lines({"question": "Q?", "doc": {"body": "a"}, "answer": "a"}), context_column="doc.body")[0].spans
    spans = [{"from_name": name, "value": {"start": s, "end": e}} for name, s, e in [("year", 19, 23), ("who", 36, 39)]]
    assert read(json.dumps([task(1, "Q?", {"result": spans})]), answer_column="who")[0].answers == ("Zoë",)


def test_the_encoding_flag_garbles_no_utf8_file(read):
    assert read(json.dumps(RECORDS, ensure_ascii=False), encoding="cp1252") == EXPECTED
    for content in SHEET, "\ufeff" + SHEET, gzip.compress(SHEET.encode()):
        with pytest.raises(UserError, match="is UTF-8, which --encoding cp1252 would garble"):
            read(content, encoding="cp1252")


@pytest.mark.parametrize(
    "contexts", [['"Stop, said Bo.', 'Bo is 6 feet 2"'], ['"Stop," said Bo.', "Bo left."], ['"Bo left.', "Bo came."]]
)
def test_quotes_in_a_plain_tsv_are_text(read, contexts):
    content = "question\tcontext\tanswer\n" + "".join(f"Q?\t{context}\tBo\n" for context in contexts)
    assert [example.context for example in read(content)] == contexts


@pytest.mark.parametrize("ending", ["", ","])
def test_a_cell_under_no_name_is_not_dropped(read, ending):
    with pytest.raises(UserError, match=r"line 2.*under 2 columns that have a name.*must be quoted"):
        read(f"question,context,\nWho?,First Bo, then Cy.{ending}\n", training=False)


@pytest.mark.parametrize(
    "content",
    [
        "question,context,answer,note,Note\nQ?,Bo left.,Bo,a,b\n",
        "question,context,answer,note\nQ?,Bo left.,Bo\n",
        "question,context,answer,paragraphs,qas\nQ?,Bo left.,Bo,3,1\n",
        "[Draft] labels\nquestion,context,answer\nQ?,Bo left.,Bo\n",
        lines({"question": "Q?", "context": "Bo left.", "answer": "Bo", "paragraphs": ["Bo left."]}),
    ],
)
def test_what_is_not_used_does_not_matter(read, content):
    assert read(content) == read("question,context,answer\nQ?,Bo left.,Bo\n")


def test_a_row_needs_the_cells_that_are_used(read):
    with pytest.raises(UserError, match="line 2: the row is cut off before 'answer'"):
        read("question,context,answer\nQ?,Bo le", training=False)


@pytest.mark.parametrize(
    ("start", "piece"),
    [(b"", b"a"), (b'{"context": "', b"a"), (b"[\n{\n", b" \n"), (b'question,context\nQ?,"', b"a\n")],
)
def test_a_small_gzip_file_cannot_fill_the_memory(read, monkeypatch, start, piece):
    monkeypatch.setattr("qa_utils.data.formats.MAX_HELD_CHARACTERS", 100_000)
    monkeypatch.setattr("qa_utils.data.formats.MAX_EXPANSION", 1)
    content = gzip.compress(start) + gzip.compress(piece * 1_000_000) * 30
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"over 100,000 characters|larger than field limit"):
            read(content)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


PIECES = st.text("ab É北😀\n\t,;\"'[]{}\\", max_size=12)


@PROPERTY
@given(PIECES, PIECES.filter(str.strip), PIECES, st.sampled_from(",;\t"))
def test_any_span_survives_a_table_and_our_own_record(read, before, answer, after, delimiter):
    context, start = before + answer + after, len(before) + len(answer) - len(answer.lstrip())
    content = table([*HEADER, "answer_start"], ("Q?", context, answer, len(before)), delimiter=delimiter)
    (example,) = read(content)
    assert (example.context, example.spans) == (context, ((start, start + len(answer.strip())),))
    assert read(lines(example.to_record())) == [example]


KEYS = st.sampled_from(["data", "qas", "annotations", "result", "text", "start", "end", "answer_start", "char_spans"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 99) | st.floats() | PIECES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@PROPERTY
@given(st.dictionaries(KEYS | st.sampled_from([*RECORDS[0], "detected_answers"]), JUNK, min_size=1, max_size=2))
def test_any_json_gives_valid_spans_or_a_user_error(read, damage):
    try:
        examples = read(lines(RECORDS[0] | damage))
    except UserError as error:
        assert "/data" in str(error)
    else:
        assert all(0 <= start < end <= len(e.context) for e in examples for start, end in e.spans)
        assert all(e.spans or e.answers == () for e in examples)
