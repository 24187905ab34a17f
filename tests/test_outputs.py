"""Where run_moe.py's answers go, and that writing them loses nothing."""

import io
import json
import shutil
import sys
from pathlib import Path

import openpyxl
import pytest
from conftest import call, make_records, read_json, read_jsonl, write_records

import run_moe
from qa_utils import UserError

FILES = ["predictions.json", "answers.jsonl", "submission.csv", "all_results.json", "scores.jsonl", "mistakes.jsonl"]


@pytest.fixture
def answer(tmp_path, tiny_model):
    """Answer three labelled questions of a domain, into `out` unless told otherwise."""

    def answer(domain="fruit", **options):
        file = write_records(tmp_path / f"{domain}.jsonl", make_records(domain, 3, 0))
        call(run_moe, **{"generalist": tiny_model, "predict_file": file, "output_dir": tmp_path / "out"} | options)
        return tmp_path / "out"

    return answer


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def as_released(folder):
    (folder / ".checksums.json").unlink(missing_ok=True)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("released", [False, True])
def test_a_users_file_among_the_outputs_is_kept(answer, name, released):
    out = answer()
    if released:
        as_released(out)
    (out / name).write_text('{"mine": 1}\n')
    before = contents(out)
    with pytest.raises(UserError, match="would be lost"):
        answer("ships")
    assert contents(out) == before


@pytest.mark.parametrize("released", [False, True])
def test_a_corrected_answer_is_kept(answer, released):
    out = answer()
    if released:
        as_released(out)
    (out / "predictions.json").write_text(json.dumps(read_json(out / "predictions.json") | {"fruit-0-0": "mine"}))
    with pytest.raises(UserError, match=r"predictions\.json .* edited since"):
        answer("ships")


@pytest.mark.parametrize("released", [False, True])
def test_our_own_outputs_are_replaced_and_other_files_stay(answer, released):
    out = answer()
    if released:
        as_released(out)
    (out / "verdict.json").write_text("{}")
    answer("ships")
    assert set(contents(out)) == {*FILES, ".checksums.json", "verdict.json"}
    assert read_jsonl(out / "scores.jsonl")[0]["id"] == "ships-0-0"


@pytest.mark.parametrize("failing_move", [2, 7, 10, 16, 19])
def test_a_failed_write_leaves_the_old_outputs(answer, monkeypatch, failing_move):
    out = answer()
    before, moves, replace = contents(out), [], Path.replace

    def full_disk(source, target):
        moves.append(source)
        if len(moves) == failing_move:
            raise OSError("No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", full_disk)
    with pytest.raises((OSError, UserError), match="No space"):
        answer("ships")
    assert contents(out) == before


def test_only_the_dev_questions_replace_a_runs_dev_scores(tmp_path, tiny_model, tiny_data):
    run = tmp_path / "run"
    shutil.copytree(tiny_model, run / "generalist")
    call(run_moe, run_dir=run, data_dir=tiny_data)
    before = contents(run / "results")
    asked = write_records(tmp_path / "asked.jsonl", make_records("fruit", 3, 0))
    for folder, options in [
        ("asked", {"predict_file": asked}),
        ("train", {"data_dir": tiny_data, "split": "train"}),
        ("dev", {"data_dir": tiny_data, "domain": "fruit"}),
        ("dev", {"data_dir": tiny_data, "generalist": tiny_model}),
    ]:
        call(run_moe, run_dir=run, **options)
        assert contents(run / "results") == before
        assert (run / "predictions" / folder / "answers.jsonl").exists()
    call(run_moe, run_dir=run, data_dir=tiny_data, n_best_size=1)
    assert len(read_jsonl(run / "results/answers.jsonl")[0]["n_best"]) == 1


def test_a_sheets_rows_come_back_in_order_and_as_text(tmp_path, answer):
    rows = [
        ["Ticket No", "Question", "Context", "note", "note"],
        ["007", "what colour ?", "red", "=1+1", "+49 30"],
        ["008", "", "skipped", "-5", "@home"],
        ["009", "what ?", "blue", "http://example.com", "x" * 40_000],
        ["010", "what colour ?", "red", "again", "{=A1}"],
    ]
    (tmp_path / "a.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    write_records(tmp_path / "b.jsonl", [{"question": "what colour ?", "context": "red"}])
    out = answer(predict_file=[tmp_path / "a.csv", tmp_path / "b.jsonl"], skip_bad_records=True)
    first, second = openpyxl.load_workbook(out / "answered_rows.xlsx").worksheets
    written = [[cell or "" for cell in row] for row in first.values]
    assert written[3][4].endswith("[cut: too long for a cell]")
    written[3][4] = rows[3][4]
    assert [row[:5] for row in written] == rows
    assert not any(cell.data_type == "f" for row in first for cell in row)
    assert [row[5] for row in written] == ["predicted_answer", "red", "", "blue", "red"]
    ids = [written[1][7], written[3][7], second["E2"].value]
    assert ids == list(read_json(out / "predictions.json"))


def test_a_workbooks_rows_come_back_too_even_with_markup_in_them(tmp_path, answer):
    workbook = openpyxl.Workbook()
    workbook.active.append(["id", "question", "context", "note"])
    workbook.active.append(["a", "what colour ?", "red", "<r>R & D</r>", "under no name"])
    workbook.save(tmp_path / "asked.xlsx")
    out = answer(predict_file=tmp_path / "asked.xlsx")
    _, row = openpyxl.load_workbook(out / "answered_rows.xlsx").active.values
    assert [cell.strip() for cell in row[:6]] == ["a", "what colour ?", "red", "<r>R & D</r>", "under no name", "red"]


@pytest.mark.parametrize("name", ["lease.txt", "my lease", "absent/lease.pdf"])
def test_a_files_name_is_not_a_context(tmp_path, monkeypatch, tiny_model, name):
    monkeypatch.chdir(tmp_path)
    for existing in "lease.txt", "my lease":
        Path(existing).write_text("The Tenant pays.")
    with pytest.raises(UserError, match="names a file"):
        call(run_moe, generalist=tiny_model, question="Who pays?", context=name)


def test_a_cp1252_console_stops_no_prediction(tmp_path, monkeypatch, tiny_model, answer):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    call(run_moe, generalist=tiny_model, question="Кто?", context="Зоя😀")
    assert json.loads(console.buffer.getvalue())["answer"] in "Зоя😀"
    asked = write_records(tmp_path / "ru.jsonl", [{"id": "1", "question": "Кто?", "context": "Зоя"}])
    assert read_json(answer(predict_file=asked) / "predictions.json") == {"1": "Зоя"}
