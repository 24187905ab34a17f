"""A wanted precision, as a threshold on the score."""

import csv

import numpy as np
import pytest
from conftest import make_records, read_jsonl

import extract
import report
from qa_utils import UserError
from qa_utils.report.precision import find_threshold, wilson_interval


def calibrated(count, seed):
    rng = np.random.default_rng(seed)
    scores = rng.random(count)
    return scores, rng.random(count) < scores


def test_many_labels_promise_the_precision():
    threshold = find_threshold(*calibrated(20_000, 0), 0.9)
    assert 0.8 <= threshold.score < 0.83  # uniform scores above 0.8 are 90% right
    assert "too few" not in threshold.explain()


def test_few_labels_say_so_and_still_come_close():
    thresholds = [find_threshold(*calibrated(60, seed), 0.9) for seed in range(50)]
    assert all("too few labels" in each.explain() or "review every answer" in each.explain() for each in thresholds)
    assert min(each.score for each in thresholds) > 0.65


def test_equal_scores_pass_together_or_not_at_all():
    assert find_threshold(np.full(20, 0.95), np.arange(20) < 10, 0.9).accepted == 0


def test_wilsons_interval():
    assert wilson_interval(9, 10) == pytest.approx((0.596, 0.982), abs=1e-3)


def test_the_sheet_and_the_report_use_the_runs_dev_scores(tmp_path, tiny_run, capsys):
    for number, record in enumerate(make_records("fruit", 6, "new", unanswerable=0.5)):
        (tmp_path / f"{number}.txt").write_text(record["context"])
    (tmp_path / "questions.txt").write_text("what colour is the plum ?")
    job = {"documents": tmp_path, "questions": tmp_path / "questions.txt", "output_file": tmp_path / "a.csv"}
    extract.extract(**job, run_dir=tiny_run, precision=0.8)
    least = min(row["score"] for row in read_jsonl(tiny_run / "results/scores.jsonl"))
    advice = f"accept scores of {int(1000 * least) / 1000:.3f} or more"
    assert advice in capsys.readouterr().out
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        first_rows = {row["document"]: row for row in reversed(list(csv.DictReader(file)))}.values()
    assert all((float(row["score"]) < least) == bool(row["review"]) for row in first_rows)
    report.main(["--result_dirs", str(tiny_run), "--output_dir", str(tmp_path / "report"), "--precision", "0.8"])
    assert advice in (tmp_path / "report/report.html").read_text(encoding="utf-8")
    with pytest.raises(UserError, match="--precision needs labelled answers"):
        extract.extract(**job, generalist=tiny_run / "generalist", precision=0.8)
