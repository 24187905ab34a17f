"""What can be checked of the GPU's path without one: its logic, on tensors that hold no values."""

import pytest
import torch
from test_network import load

from qa_utils.data.windows import Label
from qa_utils.model.batches import Batch
from qa_utils.model.encoder import Network, SpanHead, make_top, make_trunk
from qa_utils.train.losses import question_loss, window_loss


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
