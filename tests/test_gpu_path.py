"""What can be checked of the GPU's path without one: its logic, on the CPU and on tensors that hold no values."""

import pytest
import torch
from conftest import call, make_model
from test_network import CPU, load
from torch._dynamo.testing import CompileCounterWithBackend

import run_moe
from qa_utils import UserError
from qa_utils.data.windows import Label
from qa_utils.model import attention, encoder, flash
from qa_utils.model.batches import Batch
from qa_utils.model.encoder import Network, SpanHead, make_top, make_trunk
from qa_utils.train.losses import question_loss, window_loss


def masked_attention(pack, query, key, value, scaling, dropout, reach):
    """What the FlashAttention kernel computes from a pack's bounds."""
    positions = torch.arange(query.shape[0])
    windows = torch.bucketize(positions, pack.bounds, right=True)
    visible = (windows[:, None] == windows) & ((positions[:, None] - positions).abs() < (reach or pack.longest))
    heads = (tokens.transpose(0, 1) for tokens in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*heads, visible, scale=scaling).transpose(0, 1)


@pytest.mark.parametrize("family", ["distilbert", "roberta", "modernbert"])
def test_fixed_packs_compile_whole_and_change_no_output_or_gradient(tmp_path, monkeypatch, family):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(flash._encode, backend=counter, fullgraph=True)
    monkeypatch.setattr(flash, "_compiled", lambda: compiled)
    monkeypatch.setattr(attention, "attend_flash", masked_attention)
    monkeypatch.setattr(encoder, "require_flash", lambda *_: None)
    model, windows = load(make_model(tmp_path, family))
    ours = Network(make_trunk(model, 2, CPU, torch.float32), make_top(model, SpanHead(model), 2).train(), CPU)

    def outputs_and_gradients():
        model.zero_grad()
        packs = [windows()[:3], windows()[2:], windows() + windows() + windows()]
        logits = torch.cat([ours(Batch(pack, CPU)) for pack in packs])
        logits.sin().mean().backward()
        return logits, [parameter.grad for parameter in ours.top.parameters()]

    expected = outputs_and_gradients()
    ours.compile(torch.float32)
    torch.testing.assert_close(outputs_and_gradients(), expected, atol=1e-4, rtol=1e-3)
    assert counter.frame_count == 2  # the trunk and the top, whatever the size


def test_the_flash_kernel_accepts_our_call():
    query = torch.empty(512, 2, 16, dtype=torch.bfloat16, device="meta", requires_grad=True)
    pack = flash.FixedPack(torch.empty(64, dtype=torch.int32, device="meta"), 512)
    output = flash.attend_flash(pack, query.float(), query.float(), query, 0.25, 0.1, 5)
    assert (output.shape, output.dtype, output.requires_grad) == (query.shape, torch.bfloat16, True)


@pytest.mark.parametrize("loss", [question_loss, window_loss])
def test_a_forward_and_backward_pass_read_no_value_on_the_host(tiny_model, monkeypatch, loss):
    meta = torch.device("meta")  # reading a value from it is an error
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())  # which knows no such device
    model, windows = load(tiny_model)
    trunk, top = make_trunk(model, 2, meta, torch.float32), make_top(model, SpanHead(model), 2).to(meta).train()
    batch = Batch(windows(), meta)
    batch.windows[0].answers = [Label(9, 9)]
    loss(Network(trunk, top, meta)(batch), batch, [batch.windows[:2], batch.windows[2:]], True).sum().backward()
    assert all(parameter.grad is not None for parameter in top.parameters())


@pytest.mark.parametrize("family", ["distilbert", "electra"])
def test_the_flag_is_refused_without_a_gpu_in_half_precision(tmp_path, family):
    model = make_model(tmp_path, family)
    with pytest.raises(UserError, match="--torch_compile needs"):
        call(run_moe, generalist=model, question="what ?", context="red", torch_compile=True)
