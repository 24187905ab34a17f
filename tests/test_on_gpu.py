"""The GPU's kernels against plain transformers on the CPU. Skipped without an NVIDIA GPU."""

import signal
from pathlib import Path

import pytest
import torch
from conftest import call, make_model, read_json
from launching import before_call
from test_network import FAST, load, plain_logits
from transformers import AutoModelForQuestionAnswering

import adapt
import run_moe
import train_qa
from qa_utils import load as load_answerer
from qa_utils.data.splits import DataOptions, load_split
from qa_utils.data.windows import Label
from qa_utils.errors import TrainingStopped
from qa_utils.model.batches import Batch
from qa_utils.model.encoder import Network, SpanHead, make_top, make_trunk
from qa_utils.runtime import DTYPES
from qa_utils.train import loop
from qa_utils.train.losses import question_loss

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
GPU = torch.device("cuda")
TOLERANCES = {"no": 1e-4, "bf16": 0.05, "fp16": 0.01}


def on_gpu(model, dtype):
    return Network(make_trunk(model, 1, GPU, dtype), make_top(model, SpanHead(model), 1).to(GPU).train(), GPU)


def relative_error(ours, theirs):
    return float((ours.detach().cpu() - theirs.detach()).norm() / theirs.detach().norm())


@pytest.mark.parametrize("family", [*FAST, "electra"])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_outputs_and_gradients_equal_plain_transformers(tmp_path, family, precision):
    dtype, (model, windows) = DTYPES[precision], load(make_model(tmp_path, family))
    plain, ours = AutoModelForQuestionAnswering.from_pretrained(tmp_path), on_gpu(model, dtype)
    for turn in range(2):
        model.zero_grad()
        plain.zero_grad()
        for pack in (windows()[turn:], windows() + windows() + windows()[:turn]):
            with torch.autocast("cuda", dtype, enabled=precision != "no"):
                logits = ours(Batch(pack, GPU))
            expected = plain_logits(plain, pack)
            assert relative_error(logits, expected) < TOLERANCES[precision]
            direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(turn))
            logits.backward(direction.to(GPU))
            expected.backward(direction)
        names = [name for name, parameter in model.named_parameters() if parameter.grad is not None]
        gradients = (torch.cat([each.get_parameter(name).grad.flatten() for name in names]) for each in (model, plain))
        assert relative_error(*gradients) < TOLERANCES[precision]


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_the_host_never_waits_in_a_forward_and_backward_pass(tiny_model, precision):
    model, windows = load(tiny_model)
    network, batch = on_gpu(model, DTYPES[precision]), Batch(windows(), GPU)
    batch.windows[0].answers = [Label(9, 9)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16, enabled=precision != "no"):
            logits = network(batch)
        question_loss(logits, batch, [batch.windows[:2], batch.windows[2:]], True).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in network.top.parameters())


@pytest.mark.parametrize("precision", DTYPES)
def test_the_main_job_learns_and_the_cpu_gives_its_answers(tmp_path, tiny_data, precision):
    flags = {"mixed_precision": precision}
    start = make_model(tmp_path / "start", dropout=0.1)
    call(adapt, data_dir=tiny_data, run_dir=tmp_path / "run", model_name_or_path=start, learning_rate=1e-2, **flags)
    call(run_moe, data_dir=tiny_data, run_dir=tmp_path / "run", output_dir=tmp_path / "out", **flags)
    assert read_json(tmp_path / "out/all_results.json")["f1"] > 80
    dev = load_split(DataOptions(Path(tiny_data)), "dev")
    on_cpu = load_answerer(tmp_path / "run", "cpu", mixed_precision="no").mixture.answer(dev)
    assert {answer.id: answer.answer for answer in on_cpu} == read_json(tmp_path / "out/predictions.json")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_stopped_run_resumes_with_the_losses_of_an_unbroken_one(tmp_path, monkeypatch, tiny_data, precision):
    start = make_model(tmp_path / "start", dropout=0.1)
    job = {"data_dir": tiny_data, "model_name_or_path": start, "mixed_precision": precision, "learning_rate": 1e-3}
    call(train_qa, **job, output_dir=tmp_path / "unbroken")
    monkeypatch.setattr(loop, "_step", loop._step)  # so that the next line is undone
    before_call(loop, "_step", 12, lambda: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(TrainingStopped):
        call(train_qa, **job, output_dir=tmp_path / "resumed")
    call(train_qa, **job, output_dir=tmp_path / "resumed")
    unbroken, resumed = (read_json(tmp_path / name / "history.json")["losses"] for name in ("unbroken", "resumed"))
    assert resumed == pytest.approx(unbroken, abs=0.01)
