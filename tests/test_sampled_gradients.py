"""The cheaper backward pass of a CPU stays close to the exact one."""

from contextlib import nullcontext

import pytest
import torch
from conftest import call, make_data, make_model, read_weights
from hypothesis import given
from hypothesis import strategies as st
from test_network import CPU, FAST, load

import adapt
import train_qa
from qa_utils.errors import UserError
from qa_utils.model.attention import PickedTokens, attend_one_by_one, byte_dropout
from qa_utils.model.batches import Batch
from qa_utils.model.encoder import SpanHead, make_top
from qa_utils.train import sampled_gradients
from qa_utils.train.sampled_gradients import ADDED_VARIANCE, SampledGradients, sample_rows


@pytest.fixture
def in_tiny_layers(monkeypatch):
    monkeypatch.setattr(sampled_gradients, "LEAST_WEIGHTS", 32 * 32)


@given(seed=st.integers(0, 999), count=st.integers(1, 300), spread=st.floats(0, 6), scale=st.floats(1e-12, 1e6))
def test_the_sample_keeps_the_total_norm_and_stays_near_the_gradient(seed, count, spread, scale):
    draw = torch.Generator().manual_seed(seed)
    gradient = torch.randn(count, 8, generator=draw) * (spread * torch.randn(count, 1, generator=draw)).exp() * scale
    gradient /= gradient.abs().max().clamp(min=1e6) / 1e6
    rows, sample = sample_rows(gradient)
    norms, estimate = gradient.norm(dim=1), torch.zeros_like(gradient).index_copy(0, rows, sample)
    assert torch.equal(estimate[norms.argmax()], gradient[norms.argmax()])
    assert (estimate - gradient).square().sum() <= 5 * ADDED_VARIANCE * gradient.square().sum()
    assert abs(estimate.norm(dim=1).sum() - norms.sum()) <= 0.1 * norms.norm()


def test_many_small_rows_keep_their_sum_in_a_few():
    gradient = torch.cat([torch.full((1, 4), 100.0), torch.linspace(0.001, 0.1, 1000)[:, None].expand(-1, 4)])
    rows, sample = sample_rows(gradient)
    assert len(rows) < 600
    torch.testing.assert_close(sample.sum(0), gradient.sum(0), atol=0.1, rtol=0)


def test_no_gradient_gives_no_rows_and_a_broken_one_stays_broken():
    gradient = torch.zeros(5, 4)
    assert not len(sample_rows(gradient)[0])
    for value in (torch.nan, torch.inf):
        gradient[2, 1] = value
        assert not sample_rows(gradient)[1].isfinite().all()


@pytest.mark.parametrize("family", FAST)
def test_the_outputs_are_exact_and_the_gradients_close(tmp_path, in_tiny_layers, family):
    model, windows = load(make_model(tmp_path, family, dropout=0.1))
    top, batch = make_top(model, SpanHead(model), 0).train(), Batch(windows(), CPU)

    def outputs_and_gradients(context):
        torch.manual_seed(0)
        top.zero_grad()
        with context:
            logits = top(batch, None)
        logits.log_softmax(0)[7].sum().backward()
        return logits, torch.cat([each.grad.flatten() for each in top.parameters()])

    (logits, exact), (same_logits, sampled) = map(outputs_and_gradients, [nullcontext(), SampledGradients()])
    assert torch.equal(logits, same_logits)
    assert 1e-3 < (sampled - exact).norm() / exact.norm() < 0.1


@pytest.mark.parametrize(
    ("settings", "unanswerable", "is_sampled"),
    [({}, 0, True), ({}, 0.3, False), ({"loss": "window"}, 0, False), ({"mixed_precision": "bf16"}, 0, False)],
)
def test_only_the_question_loss_in_fp32_is_sampled_and_not_for_abstaining(
    tmp_path, in_tiny_layers, tiny_model, settings, unanswerable, is_sampled
):
    data_dir = make_data(tmp_path / "data", ["fruit"], unanswerable=unanswerable)
    job = {"data_dir": data_dir, "domain": "fruit", "model_name_or_path": tiny_model, "num_train_epochs": 1}
    call(train_qa, **job, **settings, output_dir=tmp_path / "default")
    call(train_qa, **job, **settings, output_dir=tmp_path / "exact", exact_gradients=True)
    default, exact = read_weights(tmp_path / "default"), read_weights(tmp_path / "exact")
    assert any(not torch.equal(default[name], exact[name]) for name in exact) == is_sampled


@pytest.mark.parametrize(("script", "part"), [(train_qa, ""), (adapt, "generalist")])
def test_a_sampled_run_does_not_pass_for_an_exact_one(tmp_path, in_tiny_layers, tiny_model, tiny_data, script, part):
    job = {"data_dir": tiny_data, "domain": "fruit", "model_name_or_path": tiny_model, "output_dir": tmp_path}
    call(script, **job)
    sampled = read_weights(tmp_path / part)
    with pytest.raises(UserError, match="exact_gradients"):
        call(script, **job, exact_gradients=True)
    call(script, **job, exact_gradients=True, overwrite_output_dir=True)
    exact = read_weights(tmp_path / part)
    assert any(not torch.equal(sampled[name], exact[name]) for name in exact)


@pytest.mark.parametrize("reach", [None, 3])
@pytest.mark.parametrize("rows", [[], [1, 4], list(range(9))])
def test_recomputed_attention_has_the_gradients_of_stored_attention(rows, reach):
    torch.manual_seed(0)
    states, direction = [torch.randn(9, 2, 4, requires_grad=True) for _ in range(3)], torch.zeros(9, 2, 4)
    direction[rows] = torch.randn(len(rows), 2, 4)
    torch.manual_seed(1)
    ours = attend_one_by_one(PickedTokens([9], [9]), *states, 0.5, 0.3, reach)

    torch.manual_seed(1)
    queries, keys, values = (each.transpose(0, 1) for each in states)
    is_far = (torch.arange(9)[:, None] - torch.arange(9)).abs() >= (reach or 9)
    weights = (0.5 * queries @ keys.mT).masked_fill(is_far, -torch.inf).softmax(-1)
    stored = (byte_dropout(weights, 0.3) @ values).transpose(0, 1)
    torch.testing.assert_close(ours, stored)
    torch.testing.assert_close(*(torch.autograd.grad(each, states, direction) for each in (ours, stored)))
