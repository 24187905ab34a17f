"""Unseen domains, calibrated scores, and the intervals of the report."""

from itertools import pairwise

import numpy as np
import pytest
from conftest import DOMAINS, call, make_data, make_records, read_json, read_jsonl, write_records
from hypothesis import given
from hypothesis import strategies as st

import adapt
import report
import run_moe
import train_gate
from qa_utils import UserError, load
from qa_utils.data.examples import Example
from qa_utils.metrics import score_quality
from qa_utils.predict.answers import rescale_n_best
from qa_utils.predict.calibration import UNCALIBRATED, UNCALIBRATED_CELL, evidence, fit_calibration, sigmoid
from qa_utils.predict.decoding import ScoredSpan
from qa_utils.predict.extraction import ACCEPT_FROM
from qa_utils.train.span_task import fit_on_dev


def answer(folder, records, **options):
    call(run_moe, predict_file=write_records(folder / "asked.jsonl", records), output_dir=folder / "out", **options)
    return read_jsonl(folder / "out/answers.jsonl")


@pytest.mark.parametrize("domains", [["fruit"], ["fruit", "ships"]])
def test_an_unseen_domain_goes_to_the_generalist(tmp_path, tiny_model, domains):
    data, run = make_data(tmp_path / "data", domains, train=100), tmp_path / "run"
    call(adapt, data_dir=data, run_dir=run, model_name_or_path=tiny_model, num_train_epochs=1)
    known = answer(tmp_path, make_records("fruit", 100, "new"), run_dir=run)
    assert sum(row["domain"] == "fruit" for row in known) >= 85
    unseen = make_records("tools", 100, "new")
    unknown = [row for row in answer(tmp_path, unseen, run_dir=run) if row["domain"] is None]
    assert len(unknown) >= 90
    assert {row["expert"] for row in unknown} == {"generalist"}
    plain = answer(tmp_path, unseen, run_dir=run, routing="threshold", threshold=0)
    assert all(row["expert"] == (row["nearest_domain"] if len(domains) > 1 else "generalist") for row in plain)


@pytest.mark.parametrize("unanswerable", [0, 0.3])
def test_scores_match_how_often_a_model_is_right(tmp_path, tiny_model, unanswerable):
    def noisy(seed, count):  # half of these labels are wrong, which the model's own softmax cannot know
        records = make_records("fruit", count, seed, unanswerable=unanswerable)
        wrong = [r | {"answers": {"text": [r["context"].split()[0]], "answer_start": [0]}} for r in records[::2]]
        return wrong + records[1::2]

    data, run = make_data(tmp_path / "data", ["fruit"], train=60, unanswerable=unanswerable), tmp_path / "run"
    write_records(tmp_path / "data/dev/fruit.jsonl", noisy("dev", 200))
    call(adapt, data_dir=data, run_dir=run, model_name_or_path=tiny_model, learning_rate=1e-2)
    rows = answer(tmp_path, noisy("new", 300), run_dir=run)
    results = read_json(tmp_path / "out/all_results.json")
    assert 35 < results["exact_match"] < 60
    assert np.mean([row["score"] for row in rows]) == pytest.approx(results["exact_match"] / 100, abs=0.06)
    assert results["score"]["calibration_error"] < 0.1
    never_abstaining = answer(tmp_path, noisy("new", 300), run_dir=run, null_score_diff_threshold=99)
    for before, after in zip(rows, never_abstaining, strict=True):
        assert not before["answer"] or after["score"] == pytest.approx(before["score"])


def test_an_empty_context_does_not_move_the_calibration(tiny_model):
    examples = [Example(r["id"], r["question"], r["context"]) for r in make_records("fruit", 9, 0)]
    *answers, empty = load(tiny_model).mixture.answer([*examples, Example("empty", "what ?", "")])
    golds = [[each.answer if at % 2 else "other"] for at, each in enumerate(answers)]
    fitted = fit_on_dev([*answers, empty], [*golds, []], False)[0]["calibration"]
    assert fitted == fit_on_dev(answers, golds, False)[0]["calibration"]
    assert fit_on_dev([empty], [[]], True)[0]["calibration"] is None


def test_an_untuned_score_counts_every_occurrence_of_the_answer(tiny_model):
    assert load(tiny_model, max_answer_length=1).ask("what ?", "red Red red").score == pytest.approx(1, abs=1e-3)


def test_the_fit_recovers_a_known_rule_and_survives_perfect_dev_sets():
    generator = np.random.default_rng(0)
    rows = np.array(
        [evidence(p, z, words=int(n)) for p, z, n in generator.uniform([0.05, 5, 1], [0.95, 20, 30], (30_000, 3))]
    )
    true = sigmoid(rows @ [-1, 0.8, 0.2, 0, 0, 0, -0.9])
    fitted = sigmoid(rows @ fit_calibration(rows, generator.random(30_000) < true))
    assert np.abs(fitted - true).max() < 0.05
    assert 0.6 < sigmoid(rows[:20] @ fit_calibration(rows[:20], np.ones(20))).mean() < 0.97


def test_calibration_error_and_auroc():
    quality = score_quality([0.95, 0.95, 0.25, 1.0], [1, 0, 0, 1])
    assert quality == pytest.approx({"calibration_error": (0.9 + 0.25) / 4, "auroc": 3.5 / 4})
    assert score_quality([0.5], [1])["auroc"] is None


@given(st.lists(st.floats(1e-6, 1), min_size=1, max_size=6), st.floats(0, 1), st.booleans())
def test_the_n_best_stay_in_order_and_share_at_most_one(weights, score, abstains):
    spans = [
        ScoredSpan(str(at), 0, 1, weight / sum(weights)) for at, weight in enumerate(sorted(weights, reverse=True))
    ]
    scores = [span.score for span in rescale_n_best(score, spans, abstains)]
    assert scores[0] == score
    assert all(a >= b - 1e-9 for a, b in pairwise(scores))
    assert sum(scores) <= 1 + 1e-6


def write_marks(folder, right, contexts=40):
    """400 questions. `right` tells, from a question's number, whether its answer is exact."""
    write_records(folder / "answers.jsonl", [])
    rows = [{"id": at, "domain": "fruit", "context": at % contexts, "score": 0.5} for at in range(400)]
    write_records(
        folder / "scores.jsonl", [row | dict.fromkeys(["exact_match", "f1"], int(right(row["id"]))) for row in rows]
    )
    return str(folder)


def table_rows(tmp_path, *flags):
    report.main(["--output_dir", str(tmp_path / "report"), "--result_dirs", *flags])
    lines = (tmp_path / "report/report.md").read_text(encoding="utf-8").splitlines()
    return [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]


def test_intervals_resample_whole_contexts(tmp_path):
    def width(
        contexts,
    ):  # every other question is right, so an even number of contexts makes each all right or all wrong
        folder = write_marks(tmp_path / "marks", lambda at: at % 2, contexts)
        mean, low, _, high = table_rows(tmp_path, folder)[-1][3].replace("(", "").replace(")", "").split()
        assert float(low) < float(mean) == 50 < float(high)
        return float(high) - float(low)

    assert width(400) == pytest.approx(2 * 1.96 * 50 / 400**0.5, rel=0.1)
    assert width(40) == pytest.approx(2 * 1.96 * 50 / 40**0.5, rel=0.1)


def test_paired_gains_and_seeds(tmp_path):
    baseline = write_marks(tmp_path / "baseline", lambda at: at < 200)
    seeds = [write_marks(tmp_path / f"seed-{edge}", lambda at, edge=edge: at < edge) for edge in (240, 280, 320)]
    rows = table_rows(tmp_path, *seeds, "--seeds", "--baseline", baseline)
    assert ["results", "70.00 ± 10.00", "70.00 ± 10.00"] in rows
    assert ["results", "fruit", "400", *["+20.00 (+20.0 to +20.0)"] * 2] in rows
    other = write_marks(tmp_path / "other", lambda at: True, contexts=7)
    with pytest.raises(UserError, match="same questions"):
        table_rows(tmp_path, seeds[0], other, "--seeds")
    with pytest.raises(UserError, match="expected run_moe"):
        table_rows(tmp_path, other, "--baseline", str(tmp_path))


def test_the_page_shows_reliability_and_coverage(tmp_path, tiny_run):
    rows = table_rows(tmp_path, str(tiny_run))
    assert {row[1] for row in rows if " to " in row[-1]} == {*DOMAINS, "all"}
    page = (tmp_path / "report/report.html").read_text(encoding="utf-8")
    error = read_json(tiny_run / "results/all_results.json")["score"]["calibration_error"]
    assert f"Reliability: error {error:.3f}" in page and "Coverage" in page


def test_the_gate_counts_contexts_that_differ_in_case_or_spacing_as_one(tmp_path, tiny_model, capsys):
    spaced = [
        record | {"id": f"{record['id']}-{gap}", "context": record["context"] + " " * gap + "PEAR"}
        for record in make_records("fruit", 4, 0)
        for gap in (1, 2, 3)
    ]
    write_records(tmp_path / "train/fruit.jsonl", spaced)
    write_records(tmp_path / "dev/fruit.jsonl", make_records("fruit", 2, 1))
    call(train_gate, data_dir=tmp_path, model_name_or_path=tiny_model, output_dir=tmp_path / "gate")
    assert "fruit has under 8 contexts" in capsys.readouterr().err


def test_an_untuned_model_is_not_sure_that_a_document_has_no_answer():
    features = evidence(0.5, 5.0, margin_over_threshold=8.0, is_abstaining=True)
    assert sigmoid(features @ UNCALIBRATED_CELL) < ACCEPT_FROM < sigmoid(features @ UNCALIBRATED)
