"""Skimming keeps a trained model's answers, and applies only where its probe has been checked."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from conftest import call, make_data, make_model, make_records

import train_qa
from qa_utils import load
from qa_utils.data.examples import Example
from qa_utils.model import general_texts, int8, probe, skim
from qa_utils.model.batches import Batch
from qa_utils.options import AnswerOptions
from qa_utils.predict.mixture import Mixture

CPU = torch.device("cpu")
RECORDS = make_records("fruit", 24, "skim")
EXAMPLES = [Example(record["id"], record["question"], record["context"]) for record in RECORDS]
COLOURS = [record["answers"]["text"][0] for record in RECORDS]


@pytest.fixture(autouse=True)
def tiny_models_are_skimmed(monkeypatch, tmp_path):
    """A tiny model cannot read the general texts, so the probe learns from texts that it can."""
    texts = [(record["question"], record["context"]) for record in make_records("fruit", 60, "general")]
    monkeypatch.setattr(general_texts, "GENERAL_TEXTS", [pair for pair in texts if len(pair[1]) < 70][:20])
    monkeypatch.setattr(skim, "FEWEST_LAYERS", 3)
    monkeypatch.setattr(probe, "PICKED", 4)
    monkeypatch.setattr(probe, "LEARNING_RATE", 0.1)  # for 32 dimensions, not 768
    monkeypatch.setattr(probe, "LEAST_KEPT", 0)
    monkeypatch.setenv("QA_ADAPT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("start"), "roberta", max_position_embeddings=65)


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_model, tiny_data):
    folder = tmp_path_factory.mktemp("trained")
    call(
        train_qa,
        data_dir=tiny_data,
        model_name_or_path=tiny_model,
        learning_rate=1e-2,
        output_dir=folder,
    )
    return folder


def skimming_of(model, **options):
    return load(model, "cpu", **options).mixture.experts["generalist"].skimming


def skimmed_windows(mixture, examples):
    windows = []
    top = mixture.experts["generalist"].skimming.top
    with top.register_forward_pre_hook(lambda _, given: windows.extend(given[0].windows)):
        return mixture.answer(examples), windows


@torch.inference_mode()
def test_with_every_token_picked_the_logits_are_the_models(tiny_model, monkeypatch):
    monkeypatch.setattr(probe, "PICKED", 64)
    (expert,) = load(tiny_model, "cpu", mixed_precision="no").mixture.experts.values()
    batch = Batch([window for question in expert.windower(EXAMPLES) for window in question.windows], CPU)
    torch.testing.assert_close(expert.skimming(batch), expert.network(batch))


@torch.inference_mode()
def test_the_picked_tokens_see_their_whole_window_in_the_first_skimmed_layer(tiny_model):
    (expert,) = load(tiny_model, "cpu", mixed_precision="no").mixture.experts.values()
    skimming, states = expert.skimming, []
    batch = Batch([max((question.windows[0] for question in expert.windower(EXAMPLES)), key=len)], CPU)
    with skimming.top.last.register_forward_pre_hook(lambda _, given: states.append(given[0][0])):
        expert.network(batch), skimming(batch)
    whole, picked = states
    assert len(picked) < len(whole) / 2 and (picked[:, None] - whole).abs().amax(2).amin(1).max() < 1e-4


def test_a_skimmed_model_keeps_its_right_answers(model):
    answers, windows = skimmed_windows(load(model, "cpu").mixture, EXAMPLES)
    exact = load(model, "cpu", exact=True).mixture.answer(EXAMPLES)
    right = [at for at, colour in enumerate(COLOURS) if exact[at].answer == colour]
    assert len(windows) > len(EXAMPLES) and len(right) >= 20
    assert [answers[at].answer for at in right] == [COLOURS[at] for at in right]


@pytest.mark.parametrize("least_width", [32, 256], ids=["int8", "float"])
def test_a_skimmed_answer_does_not_depend_on_the_other_questions(model, monkeypatch, least_width):
    monkeypatch.setattr(int8, "LEAST_WIDTH", least_width)
    mixture = load(model, "cpu", mixed_precision=None if least_width == 32 else "no").mixture
    for example, packed in zip(EXAMPLES, skimmed_windows(mixture, EXAMPLES)[0], strict=True):
        (alone,) = mixture.answer([example])
        assert (alone.start, alone.end) == (packed.start, packed.end)
        assert alone.score == pytest.approx(packed.score, abs=1e-3)


def test_an_empty_context_has_no_answer(model):
    (answer,), windows = skimmed_windows(load(model, "cpu").mixture, [replace(EXAMPLES[0], context="")])
    assert answer.answer == "" and len(windows) == 1


@pytest.mark.parametrize("options", [{"mixed_precision": "bf16"}, {"max_seq_length": 12}], ids=["bf16", "short"])
def test_other_precisions_and_short_windows_are_skimmed_too(model, options):
    example = replace(EXAMPLES[0], context="pear . red")
    (answer,), windows = skimmed_windows(load(model, "cpu", **options).mixture, [example])
    assert windows and answer.answer == "red"


def test_threads_share_a_model_that_loaded_silently_without_a_cache(model, tmp_path, monkeypatch, capfd):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QA_ADAPT_CACHE", str(tmp_path / "file/cache"))  # not even root can write under a file
    monkeypatch.setattr(int8, "LEAST_WIDTH", 32)
    mixture = load(model, "cpu").mixture
    assert mixture.experts["generalist"].skimming and capfd.readouterr() == ("", "")
    alone = [[example] for example in EXAMPLES]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(mixture.answer, alone)) == list(map(mixture.answer, alone))


def test_a_model_that_may_abstain_is_not_skimmed(tmp_path, model):
    assert skimming_of(model, null_score_diff_threshold=0) is None
    data = make_data(tmp_path / "data", ["fruit"], unanswerable=0.4)
    call(train_qa, data_dir=data, model_name_or_path=model, num_train_epochs=1, output_dir=tmp_path / "abstaining")
    assert skimming_of(tmp_path / "abstaining") is None
    assert skimming_of(tmp_path / "abstaining", null_score_diff_threshold=math.inf)


def test_other_families_are_not_skimmed(tmp_path):
    assert skimming_of(make_model(tmp_path, "distilbert")) is None


def test_exact_answers_cells_and_blends_are_not_skimmed(model):
    assert skimming_of(model, exact=True) is None
    mixture = load(model, "cpu").mixture
    assert not skimmed_windows(mixture, [replace(example, is_cell=True) for example in EXAMPLES])[1]
    blend = Mixture(
        dict.fromkeys(["generalist", "fruit"], mixture.experts["generalist"]), None, AnswerOptions("uniform")
    )
    assert not skimmed_windows(blend, EXAMPLES)[1]


@pytest.mark.parametrize(("steps", "is_skimmed"), [(probe.STEPS, True), (0, False)])
def test_a_probe_must_pass_its_check(model, monkeypatch, steps, is_skimmed):
    monkeypatch.setattr(probe, "LEAST_KEPT", 0.85)
    monkeypatch.setattr(probe, "STEPS", steps)
    assert (skimming_of(model) is not None) == is_skimmed


def test_a_probe_is_fitted_once_for_each_model(model, tiny_model, monkeypatch):
    fits = []
    monkeypatch.setattr(skim, "fit_probe", lambda *lessons: fits.append(1) or probe.fit_probe(*lessons))
    first, again, other = (skimming_of(each).top.probe for each in (model, model, tiny_model))
    assert len(fits) == 2 and torch.equal(first, again) and not torch.equal(first, other)
