"""Skimming keeps a trained model's answers, and applies only where its probe has been checked."""

import shutil
from dataclasses import replace

import pytest
import torch
from conftest import call, make_data, make_model, make_records, read_json

import adapt
import train_qa
from qa_utils import UserError, load
from qa_utils.data.examples import Example
from qa_utils.model import int8, skim
from qa_utils.model.batches import Batch
from qa_utils.model.gate import GatePrediction
from qa_utils.run_dir import PROBE_FILE
from qa_utils.train import probe

CPU = torch.device("cpu")
RECORDS = make_records("fruit", 24, "skim")
EXAMPLES = [Example(record["id"], record["question"], record["context"]) for record in RECORDS]
COLOURS = [record["answers"]["text"][0] for record in RECORDS]


@pytest.fixture(autouse=True, scope="module")
def tiny_models_are_skimmed():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(skim, "FEWEST_LAYERS", 3)
        patch.setattr(skim, "PICKED", 4)
        yield


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_model):
    data = make_data(tmp_path_factory.mktemp("data"), ["fruit"], train=80)
    return {"data_dir": data, "model_name_or_path": tiny_model, "learning_rate": 1e-2, "trained_share": 1}


@pytest.fixture(scope="module")
def run(tmp_path_factory, job):
    run_dir = tmp_path_factory.mktemp("run")
    call(adapt, **job, run_dir=run_dir, freeze_layers=1)
    return run_dir


def skimmed_windows(mixture, examples):
    windows = []
    top = mixture.experts["generalist"].skimming.top
    with top.register_forward_pre_hook(lambda _, given: windows.extend(given[0].windows)):
        return mixture.answer(examples), windows


@torch.inference_mode()
@pytest.mark.parametrize("family", skim.KEYS_AND_VALUES)
def test_with_every_token_picked_the_logits_are_the_models(tmp_path, monkeypatch, family):
    monkeypatch.setattr(skim, "PICKED", 64)
    (expert,) = load(make_model(tmp_path, family), "cpu", mixed_precision="no").mixture.experts.values()
    batch = Batch([window for question in expert.windower(EXAMPLES) for window in question.windows], CPU)
    torch.testing.assert_close(skim.to_skimming(expert.network, skim.Probe(32))(batch), expert.network(batch))


@torch.inference_mode()
def test_the_picked_tokens_see_their_whole_window_in_the_first_skimmed_layer(tiny_model):
    (expert,) = load(tiny_model, "cpu", mixed_precision="no").mixture.experts.values()
    skimming, states = skim.to_skimming(expert.network, skim.Probe(32)), []
    batch = Batch([max((question.windows[0] for question in expert.windower(EXAMPLES)), key=len)], CPU)
    with skimming.top.last.register_forward_pre_hook(lambda _, given: states.append(given[0][0])):
        expert.network(batch), skimming(batch)
    whole, picked = states
    assert len(picked) < len(whole) / 2 and (picked[:, None] - whole).abs().amax(2).amin(1).max() < 1e-4


def test_a_run_skims_and_still_answers_rightly(run):
    answers, windows = skimmed_windows(load(run, "cpu").mixture, EXAMPLES)
    assert len(windows) > len(EXAMPLES) / 2 and [answer.answer for answer in answers] == COLOURS


@pytest.mark.parametrize("least_width", [32, 256], ids=["int8", "float"])
def test_a_skimmed_answer_does_not_depend_on_the_other_questions(run, monkeypatch, least_width):
    monkeypatch.setattr(int8, "LEAST_WIDTH", least_width)
    mixture = load(run, "cpu", mixed_precision=None if least_width == 32 else "no").mixture
    for example, packed in zip(EXAMPLES, mixture.answer(EXAMPLES), strict=True):
        (alone,) = mixture.answer([example])
        assert (alone.start, alone.end) == (packed.start, packed.end)
        assert alone.score == pytest.approx(packed.score, abs=1e-3)


def test_an_empty_context_has_no_answer(run):
    (answer,), windows = skimmed_windows(load(run / "generalist", "cpu").mixture, [replace(EXAMPLES[0], context="")])
    assert answer.answer == "" and len(windows) == 1


def test_exact_answers_cells_and_unknown_domains_are_not_skimmed(run, monkeypatch):
    assert load(run, "cpu", exact=True).mixture.experts["generalist"].skimming is None
    mixture = load(run, "cpu").mixture
    assert not skimmed_windows(mixture, [replace(example, is_cell=True) for example in EXAMPLES])[1]
    unknown = GatePrediction({"fruit": 1.0}, is_familiar=False)
    monkeypatch.setattr(mixture.gate, "predict", lambda questions: [unknown] * len(questions))
    assert not skimmed_windows(mixture, EXAMPLES)[1]


@pytest.mark.parametrize("cause", ["few questions", "a probe that learns nothing"])
def test_a_model_without_a_good_probe_is_not_skimmed_and_keeps_no_old_one(tmp_path, monkeypatch, job, run, cause):
    model = shutil.copytree(run / "generalist", tmp_path / "model")
    if cause == "few questions":
        job = job | {"max_train_samples": probe.FEWEST_WINDOWS - 1}
    else:
        monkeypatch.setattr(probe, "LEARNING_RATE", 0)
    call(train_qa, **job, output_dir=model, overwrite_output_dir=True)
    assert not read_json(model / "config.json")["qa_settings"]["has_probe"] and not (model / PROBE_FILE).exists()
    assert load(model, "cpu").mixture.experts["generalist"].skimming is None


def test_a_damaged_probe_is_named(tmp_path, run):
    model = shutil.copytree(run / "generalist", tmp_path / "model")
    (model / PROBE_FILE).write_bytes(b"cut")
    with pytest.raises(UserError, match=f"is broken: cannot load {PROBE_FILE}"):
        load(model, "cpu")
