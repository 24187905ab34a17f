"""Runs as each released format's own commit stored them, with released_runs/make.py.

Format 1 is from 5d86959, 2 from 28672f8, 3 from 0c9c758, and 4 from dafa76b.
"""

import shutil
import tarfile

import pytest
from conftest import REPO, call, make_data, read_json, read_jsonl

import adapt
import run_moe
from qa_utils import UserError, load


@pytest.fixture(params=[1, 2, 3, 4])
def released(request, tmp_path):
    with tarfile.open(REPO / f"tests/released_runs/format_{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert read_json(tmp_path / "run/generalist/config.json")["qa_settings"]["format_version"] == request.param
    return tmp_path


def models(run):
    return {str(path.relative_to(run)): path.read_bytes() for path in run.rglob("*.safetensors")}


def adapt_again(folder):
    job = {"model_name_or_path": folder / "start", "learning_rate": 1e-2}
    call(adapt, data_dir=folder / "data", run_dir=folder / "run", **job)


def test_it_gives_the_answers_that_it_gave(released):
    # The stored limit now has a floor, which gives the softmax more spans; without it the scores are the same too.
    limit = read_json(released / "run/generalist/config.json")["qa_settings"]["max_answer_length"]
    job = {"run_dir": released / "run", "predict_file": released / "asked.jsonl", "exact": True}
    call(run_moe, **job, max_answer_length=limit, output_dir=released / "now")
    call(run_moe, **job, output_dir=released / "default")
    assert read_json(released / "default/predictions.json") == read_json(released / "answers/predictions.json")
    then, now = (read_jsonl(released / name / "answers.jsonl") for name in ("answers", "now"))
    for key in ("id", "answer", "start", "end", "expert", "domain", "nearest_domain"):
        assert [row[key] for row in now] == [row[key] for row in then]
    for key in ("score", "gate_confidence"):
        assert [row[key] for row in now] == pytest.approx([row[key] for row in then], abs=0.02)
    assert {row["domain"] for row in now} == {"fruit", "ships", None}


def test_its_own_command_finds_it_finished(released):
    before = models(released / "run")
    adapt_again(released)
    assert models(released / "run") == before


def test_other_data_is_noticed(released):
    make_data(released / "data", ["fruit"], train=39)
    with pytest.raises(UserError, match="training data or dev data differ"):
        adapt_again(released)


def test_it_keeps_its_models_and_takes_a_new_domain(released):
    before = models(released / "run")
    make_data(released / "data", ["tools"])
    call(adapt, data_dir=released / "data", run_dir=released / "run")  # the run's own model, not today's default
    changed = {name for name, weights in models(released / "run").items() if weights != before.get(name)}
    assert {name.rpartition("/")[0] for name in changed} == {"experts/tools", "gate"}
    assert read_json(released / "run/results/all_results.json")["gate"]["confusion_matrix"]["tools"]["tools"] == 8


def test_deleting_its_gate_gives_it_todays_guard(released):
    before = models(released / "run")
    shutil.rmtree(released / "run/gate")
    adapt_again(released)
    after = models(released / "run")
    assert all(after[name] == weights for name, weights in before.items() if not name.startswith("gate"))
    assert "limit_line" in load(released / "run").mixture.gate.head.detectors[0].tensors
