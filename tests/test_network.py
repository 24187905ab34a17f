"""The fast path gives the outputs and gradients of plain transformers."""

import copy

import pytest
import torch
from conftest import make_model, make_records
from transformers import AutoModelForQuestionAnswering

import qa_utils
import qa_utils.model.attention
from qa_utils.data.examples import Example
from qa_utils.model.attention import byte_dropout
from qa_utils.model.batches import Batch
from qa_utils.model.checkpoints import load_checkpoint
from qa_utils.model.encoder import Network, SpanHead, for_inference, is_packable, layers_of, make_top, make_trunk
from qa_utils.options import WindowOptions

CPU = torch.device("cpu")
FAST = ["distilbert", "bert", "roberta", "xlm-roberta", "modernbert"]


def load(folder):
    checkpoint = load_checkpoint(folder, WindowOptions())
    examples = [Example(r["id"], r["question"], r["context"]) for r in make_records("fruit", 6, 0)]
    windower = checkpoint.windower()
    return checkpoint.model, lambda: [window for question in windower(examples) for window in question.windows]


def plain_logits(model, windows):
    """Stock transformers on windows padded to one length, with the padding's logits dropped."""
    width = max(map(len, windows))
    inputs = {"input_ids": torch.tensor([[*w.input_ids, *[0] * (width - len(w))] for w in windows]).long()}
    mask = torch.tensor([[at < len(w) for at in range(width)] for w in windows])
    if hasattr(model.config, "type_vocab_size"):
        inputs["token_type_ids"] = torch.tensor([[int(at >= w.context_start) for at in range(width)] for w in windows])
    output = model(**inputs, attention_mask=mask.long())
    return torch.stack([output.start_logits, output.end_logits], -1)[mask]


@pytest.mark.parametrize("attention", ["attend_one_by_one", "attend_padded"])
@pytest.mark.parametrize("depth", [0, 2, 3])
@pytest.mark.parametrize("family", [*FAST, "electra"])
def test_outputs_and_gradients_equal_plain_transformers(tmp_path, monkeypatch, family, depth, attention):
    monkeypatch.setenv("QA_ADAPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        "qa_utils.model.attention.attend_one_by_one", getattr(qa_utils.model.attention, attention)
    )  # the GPU's way, on the CPU
    folder = make_model(tmp_path / "model", family)
    plain = AutoModelForQuestionAnswering.from_pretrained(folder)
    model, windows = load(folder)
    assert is_packable(model) == (family in FAST)
    assert len({len(window) for window in windows()}) > 2
    trunk = make_trunk(model, depth, CPU, torch.float32, cache_gb=1)
    network = Network(trunk, make_top(model, SpanHead(model), depth).train(), CPU)

    network(Batch(windows(), CPU))  # fills the cache
    if trunk:
        trunk.layers = None  # so the next pass can only read it
    ours, theirs = network(Batch(windows(), CPU)), plain_logits(plain, windows())
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)

    direction = torch.randn(ours.shape, generator=torch.Generator().manual_seed(0))
    (ours * direction).sum().backward()
    (theirs * direction).sum().backward()
    embeddings = [module for name, module in model.base_model.named_children() if name.startswith("embeddings")]
    frozen = [*embeddings, layers_of(model)[:depth]] if depth else []
    frozen = {parameter for module in frozen for parameter in module.parameters()}
    for name, parameter in model.named_parameters():
        if parameter in frozen:
            assert parameter.grad is None, name
        else:
            torch.testing.assert_close(parameter.grad, plain.get_parameter(name).grad, atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["distilbert", "modernbert", "electra"])
def test_bf16_stays_close_and_leaves_the_weights_for_saving_exact(tmp_path, family):
    model, windows = load(make_model(tmp_path, family))
    exact = copy.deepcopy(model.state_dict())
    expected = plain_logits(AutoModelForQuestionAnswering.from_pretrained(tmp_path), windows())
    top = for_inference(copy.deepcopy(make_top(model, SpanHead(model), 2)), CPU, torch.bfloat16)
    logits = Network(make_trunk(model, 2, CPU, torch.bfloat16), top, CPU)(Batch(windows(), CPU))
    assert logits.dtype == torch.float32
    assert 0 < (logits - expected).abs().max() < 0.1
    torch.testing.assert_close(model.state_dict(), exact, atol=0, rtol=0)


def test_each_further_expert_adds_only_its_top_to_memory(tiny_run):
    def stored(networks):
        weights = (each for network in networks for part in network.modules() for each in part.parameters())
        return sum({each.data_ptr(): each.nbytes for each in weights}.values())

    mixture = qa_utils.load(tiny_run, mixed_precision="no").mixture
    first, *others = (expert.network for expert in mixture.experts.values())
    top = sum(each.nbytes for each in first.top.parameters())
    assert top < stored([first]) / 3
    assert stored([first, *others, mixture.gate.network]) == stored([first]) + 3 * top


def test_trunk_cache_is_bounded_and_survives_damage(tmp_path, monkeypatch, tiny_model):
    monkeypatch.setenv("QA_ADAPT_CACHE", str(tmp_path))
    model, windows = load(tiny_model)
    expected = make_trunk(model, 2, CPU, torch.float32)(Batch(windows(), CPU))

    def check(limit):
        trunk = make_trunk(model, 2, CPU, torch.float32, cache_gb=limit / 1e9)
        torch.testing.assert_close(trunk(Batch(windows(), CPU)), expected, atol=1e-5, rtol=1e-5)
        return sum(path.stat().st_size for path in (tmp_path / "trunk").iterdir())

    whole = check(1e6)
    for path in (tmp_path / "trunk").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert check(1e6) == whole
    assert 0 < check(whole / 3) <= whole / 3


def test_byte_dropout_drops_at_its_rate_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = byte_dropout(torch.ones(1000, 1001), 0.1)
    assert (dropped == 0).float().mean() == pytest.approx(26 / 256, abs=0.002)
    assert dropped.mean() == pytest.approx(1, abs=0.002)
