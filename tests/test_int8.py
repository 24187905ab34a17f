"""int8 stays close to fp32, and gives a question the same answer whatever else is asked."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from conftest import flags, make_model, make_records

import train_gate
from qa_utils import load
from qa_utils.data.examples import Example
from qa_utils.data.splits import DataOptions, load_split
from qa_utils.model import int8
from qa_utils.model.batches import Batch
from qa_utils.model.gate import window_rows
from qa_utils.model.int8_linear import Int8Linear, measure_inputs
from qa_utils.options import AnswerOptions, WindowOptions
from qa_utils.predict import loading
from qa_utils.predict.loading import load_mixture
from qa_utils.run_dir import RunModels

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not int8.has_fast_int8(CPU), reason="this CPU does not answer in int8")
RECORDS = [record for domain in ("fruit", "ships", "tools") for record in make_records(domain, 6, "int8")]
EXAMPLES = [Example(record["id"], record["question"], record["context"]) for record in RECORDS]


@pytest.fixture(autouse=True)
def tiny_models_suit_int8(monkeypatch, tmp_path):
    monkeypatch.setattr(int8, "LEAST_WIDTH", 32)
    monkeypatch.setenv("QA_ADAPT_CACHE", str(tmp_path / "cache"))


def only_expert(path, **options):
    (expert,) = load(path, "cpu", **options).mixture.experts.values()
    return expert


def is_int8(network):
    return any(isinstance(module, Int8Linear) for part in network.modules() for module in part.modules())


def windows_of(expert):
    return [window for question in expert.windower(EXAMPLES) for window in question.windows]


@torch.inference_mode()
def logits(expert):
    return expert.network(Batch(windows_of(expert), CPU))


@pytest.mark.parametrize("family", int8.FAMILIES)
def test_logits_stay_close_to_fp32(tmp_path, family):
    model = make_model(tmp_path / "model", family)
    fast, exact = only_expert(model), only_expert(model, mixed_precision="no")
    assert is_int8(fast.network) and not any(isinstance(each, Int8Linear) for each in fast.network.top.head.modules())
    assert 0 < (logits(fast) - logits(exact)).std() < 0.03 * logits(exact).std()


@torch.no_grad()
def test_outsized_channels_do_not_drown_the_others():
    torch.manual_seed(0)
    linear, inputs = torch.nn.Linear(256, 64), torch.randn(400, 256)
    inputs[:, 0] = 100 * inputs[:, 0] + 500
    linear.weight[:, 0] /= 100
    layer = Int8Linear(linear, **measure_inputs(linear, inputs[:200]))
    assert (layer(inputs[200:]) - linear(inputs[200:])).std() < 0.05 * linear(inputs).std(0).mean()


@torch.no_grad()
@pytest.mark.parametrize("value", [-1e4, 0, 1])
@pytest.mark.parametrize("weights", [[1], [1, 0], [1, 1, 0, 0], [0, 1, 1, 0], [1, 1, 1, -1]])
def test_the_largest_bytes_and_weights_do_not_overflow(value, weights):
    linear, inputs = torch.nn.Linear(256, 64), torch.full((3, 256), float(value))
    linear.weight.copy_(torch.tensor(weights).repeat(256 // len(weights)))
    layer = Int8Linear(linear, torch.zeros(256), torch.ones(256), torch.tensor(128))
    torch.testing.assert_close(layer(inputs), linear(inputs), rtol=0.01, atol=1e-4)


@torch.inference_mode()
def test_a_windows_logits_do_not_depend_on_its_pack(tmp_path):
    expert = only_expert(make_model(tmp_path / "model", "roberta", hidden_size=256))
    layers, windows = expert.network.top.layers, windows_of(expert)
    assert torch.equal(layers(Batch(windows, CPU)), torch.cat([layers(Batch([window], CPU)) for window in windows]))


def test_an_answer_depends_on_neither_other_questions_nor_other_threads(tiny_run):
    mixture = load(tiny_run, "cpu").mixture
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda example: mixture.answer([example])[0], EXAMPLES))
    for single, packed in zip(alone, mixture.answer(EXAMPLES), strict=True):
        assert (single.start, single.end, single.expert) == (packed.start, packed.end, packed.expert)
        assert single.score == pytest.approx(packed.score, abs=1e-5)


def test_a_run_keeps_one_trunk_and_its_answers(tiny_run):
    mixture, exact = load(tiny_run, "cpu").mixture, load(tiny_run, "cpu", mixed_precision="no").mixture
    networks = [mixture.gate.network, *(expert.network for expert in mixture.experts.values())]
    assert len({id(network.trunk) for network in networks}) == 1 and all(map(is_int8, networks))
    for ours, theirs in zip(mixture.answer(EXAMPLES), exact.answer(EXAMPLES), strict=True):
        assert (ours.answer, ours.nearest_domain) == (theirs.answer, theirs.nearest_domain)


def test_a_model_gives_the_same_logits_alone_and_on_a_shared_trunk(tiny_run):
    shared = load(tiny_run, "cpu").mixture.experts["generalist"]
    assert torch.equal(logits(shared), logits(only_expert(tiny_run / "generalist")))


def test_converting_leaves_the_float_network_as_it_was(tiny_model):
    expert = only_expert(tiny_model, mixed_precision="no")
    before = logits(expert)
    assert is_int8(int8.to_int8(expert.network, expert.windower))
    assert torch.equal(logits(expert), before)


@pytest.mark.parametrize("options", [{"exact": True}, {"mixed_precision": "no"}, {"mixed_precision": "bf16"}])
def test_a_chosen_precision_turns_it_off(tiny_model, options):
    assert not is_int8(only_expert(tiny_model, **options).network)


def test_so_does_the_launchers(tiny_model, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert not is_int8(only_expert(tiny_model).network)


@pytest.mark.parametrize(("family", "width"), [("distilbert", 16), ("modernbert", 32), ("electra", 32)])
def test_narrow_and_unchecked_models_stay_in_float(tmp_path, family, width):
    assert not is_int8(only_expert(make_model(tmp_path / "model", family, hidden_size=width)).network)


def test_a_cpu_with_bf16_gives_the_same_logits(tiny_model, monkeypatch):
    expected = logits(only_expert(tiny_model))
    monkeypatch.setattr(loading, "pick_dtype", lambda *_: torch.bfloat16)
    assert torch.equal(logits(only_expert(tiny_model)), expected)


def test_inputs_are_measured_once_for_each_model(tmp_path, tiny_model, monkeypatch):
    measured, measure = [], int8._measure
    monkeypatch.setattr(int8, "_measure", lambda *args: measured.append(1) or measure(*args))
    assert torch.equal(logits(only_expert(tiny_model)), logits(only_expert(tiny_model)))
    assert len(measured) == 1
    only_expert(make_model(tmp_path / "other weights", seed=1))
    only_expert(make_model(tmp_path / "other heads", num_attention_heads=4))
    assert len(measured) == 3


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:100], lambda data: data[:-64] + bytes(64)])
def test_a_damaged_cache_is_made_again(tmp_path, tiny_model, damage):
    expected = logits(only_expert(tiny_model))
    (path,) = (tmp_path / "cache/int8").iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert torch.equal(logits(only_expert(tiny_model)), expected) and path.read_bytes() == whole


def test_an_unwritable_cache_costs_only_time(tmp_path, tiny_model):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert is_int8(only_expert(tiny_model).network)


def test_a_gate_is_fitted_on_the_features_that_it_will_answer_from(tmp_path, tiny_model, tiny_data):
    train_gate.main(flags(data_dir=tiny_data, model_name_or_path=tiny_model, output_dir=tmp_path / "gate"))
    experts = dict.fromkeys(["fruit", "ships", "tools"], tiny_model)
    models = RunModels(experts, str(tmp_path / "gate"))
    gate = load_mixture(models, torch.device("cpu"), AnswerOptions(), WindowOptions()).gate
    questions = gate.windower(load_split(DataOptions(Path(tiny_data)), "train"))
    features = window_rows(gate.network, [question.windows[0] for question in questions])
    torch.testing.assert_close(features.mean(0), gate.head.mean, atol=1e-6, rtol=0)
