"""Every script under `accelerate launch` and each config, with real processes on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from itertools import takewhile

import numpy as np
import psutil
import pytest
import torch
import transformers
from conftest import REPO, flags, make_data, make_model, read_json, read_jsonl, read_weights
from launching import BIN, PATIENCE, private_network, running

from qa_utils.errors import UserError
from qa_utils.model.checkpoints import MODEL_CLASSES
from qa_utils.options import AnswerOptions, WindowOptions
from qa_utils.predict.loading import load_mixture
from qa_utils.run_dir import RunModels
from qa_utils.runtime import _usable_cores, pick_precision, start_processes

TOLERANCE = 1e-4  # on each step's loss and each answer's score, in fp32
HALF_TOLERANCE = 0.05  # on each step's loss in bf16 and fp16
ENGINES = {
    "multi_cpu": ("DistributedDataParallel", None),
    "multi_node": ("DistributedDataParallel", None),
    "deepspeed_zero2": ("DeepSpeedZeroOptimizer", 2),
    "deepspeed_zero3": ("DeepSpeedZeroOptimizer_Stage3", 3),
}
FP32_MODELS = ["generalist", "experts/fruit", "gate", "classifier", "mlp", "pointer", "positions", "other_family"]
FP32_MODELS += ["held_out/generalist"]
needs_deepspeed = pytest.mark.skipif(
    not (find_spec("deepspeed") and shutil.which("c++")), reason="needs deepspeed and a C++ compiler"
)
SEVERAL = [pytest.param(name, marks=[needs_deepspeed] if stage else []) for name, (_, stage) in ENGINES.items()]


@pytest.fixture(scope="module")
def launcher():
    with private_network() as prefix:
        yield [*prefix, BIN / "accelerate", "launch"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    make_data(folder / "data", ["fruit", "ships"], train=9, dev=5)  # an expert's last batch is one question
    make_model(folder / "model")
    make_model(folder / "dropout", dropout=0.1)
    make_model(folder / "masked", head="MaskedLM")
    make_model(folder / "other_family", "squeezebert", embedding_size=32)  # its pooler gets no gradient
    return folder


def config(name):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return flags(config_file=REPO / f"accelerate_configs/{name}.yaml", main_process_port=unused.getsockname()[1])


def whole_plan(inputs, out):
    # Packs this small give each process several in a step.
    job = {"data_dir": inputs / "data", "total_train_batch_size": 4, "max_pack_tokens": 50, "learning_rate": 3e-3}
    job |= {"mixed_precision": "no", "num_train_epochs": 2}

    def train(script, name, start, stop_at=None, **more):
        return script, flags(**job | {"model_name_or_path": start, "output_dir": out / name} | more), stop_at

    generalist, fruit = out / "generalist", {"domain": "fruit"}
    without_dev = {"train_file": inputs / "data/train/fruit.jsonl"}
    return [
        ("adapt", flags(**job, run_dir=out, model_name_or_path=inputs / "model"), None),
        ("adapt", flags(**job | without_dev, run_dir=out / "held_out", model_name_or_path=inputs / "model"), None),
        train("train_gate", "classifier", inputs / "model", gate_type="classifier", num_train_epochs=1),
        train("train_gate", "mlp", generalist, gate_type="mlp", run_dir=out, num_train_epochs=1),
        train("train_icl", "pointer", inputs / "masked", **fruit),
        train("train_icl", "positions", inputs / "masked", readout="positions", loss="window", **fruit),
        train("train_qa", "other_family", inputs / "other_family", **fruit),
        train("train_qa", "unclipped", generalist, max_grad_norm=0, **fruit),
        train("train_qa", "bf16", generalist, mixed_precision="bf16", **fruit),
        train("train_qa", "fp16", generalist, mixed_precision="fp16", **fruit),
        train("train_qa", "unbroken", inputs / "dropout", mixed_precision="bf16", **fruit),
        train("train_qa", "resumed", inputs / "dropout", stop_at=4, mixed_precision="bf16", **fruit),
        train("train_qa", "resumed", inputs / "dropout", mixed_precision="bf16", **fruit),
        (
            "augment",
            flags(input_file=inputs / "data/train/fruit.jsonl", output_file=out / "more.jsonl", method="swap"),
            None,
        ),
        ("run_moe", flags(run_dir=out, question="what colour ?", context="red pear", output_dir=out / "one"), None),
        *short_plan(inputs, out),
    ]


def short_plan(inputs, out):
    job = {"data_dir": inputs / "data"}
    return [
        (
            "train_qa",
            flags(**job, model_name_or_path=inputs / "model", output_dir=out / "plain", num_train_epochs=1),
            None,
        ),
        ("run_moe", flags(**job, generalist=out / "plain", output_dir=out / "answers"), None),
    ]


@pytest.fixture(scope="module")
def launched(tmp_path_factory, launcher, inputs):
    """A config's name, or "none", to the folder that its one launch wrote."""

    @cache
    def launch(name):
        out = tmp_path_factory.mktemp(name)
        plan = whole_plan if name in ("none", *ENGINES) else short_plan
        (out / "plan.json").write_text(json.dumps(plan(inputs, out)))
        options = [] if name == "none" else config(name)
        machines = [[]]
        if name == "multi_node":
            machines = [flags(num_processes=2, machine_rank=rank, main_process_ip="127.0.0.1") for rank in (0, 1)]
        changes = {"OMP_NUM_THREADS": None, "MKL_NUM_THREADS": None} if name == "none" else {}
        changes |= {} if "deepspeed" in name else {"CC": "/no/compiler", "CXX": "/no/compiler"}
        with ExitStack() as stack:
            commands = ([*launcher, *options, *own, REPO / "tests/launching.py", out / "plan.json"] for own in machines)
            jobs = [stack.enter_context(running(command, **changes)) for command in commands]
            log = "".join(job.communicate(timeout=PATIENCE)[0] for job in jobs)
        return out, log if any(job.returncode for job in jobs) else ""

    def folder(name):
        out, failure = launch(name)
        assert not failure, failure[-5000:]
        return out

    return folder


def ranks(out):
    return [read_json(path) for path in sorted(out.glob("rank-*.json"))]


def losses(folder):
    return np.array(read_json(folder / "history.json")["losses"])


def test_a_bare_launch_uses_every_core_and_the_fast_precision(launched):
    out = launched("none")
    [seen] = ranks(out)
    assert (seen["world"], seen["threads"]) == (1, _usable_cores())
    assert read_json(out / "plain/history.json")["mixed_precision"] == pick_precision(None, torch.device("cpu"))


@pytest.mark.parametrize(("name", "world"), [("cpu", 1), ("single_gpu", 1), ("multi_gpu", 2)])
def test_the_other_configs_train_and_answer(launched, name, world):
    out = launched(name)
    assert [(seen["world"], seen["threads"]) for seen in ranks(out)] == [(world, 1)] * world
    assert losses(out / "plain") == pytest.approx(losses(launched("none") / "plain"), abs=HALF_TOLERANCE)
    assert len(read_json(out / "answers/predictions.json")) == 10


@pytest.mark.parametrize("name", SEVERAL)
def test_the_launch_got_its_processes_and_engine(launched, name):
    out, (engine, stage) = launched(name), ENGINES[name]
    assert len(ranks(out)) == 2
    for seen in ranks(out):
        assert (seen["world"], seen["local_world"]) == (2, 1 if name == "multi_node" else 2)
        assert set(seen["engines"]) == {engine}
    history = read_json(out / "generalist/history.json")
    assert (history["processes"], history["zero_stage"]) == (2, stage)


@pytest.mark.parametrize("name", SEVERAL)
def test_losses_are_those_of_one_process(launched, name):
    out, one = launched(name), launched("none")
    for model in [*FP32_MODELS, "unclipped"]:
        assert losses(out / model) == pytest.approx(losses(one / model), abs=TOLERANCE), model
    assert abs(losses(out / "unclipped") - losses(out / "experts/fruit")).max() > 10 * TOLERANCE
    for precision in ("bf16", "fp16"):
        assert read_json(out / precision / "history.json")["mixed_precision"] == precision
        assert losses(out / precision) == pytest.approx(losses(one / precision), abs=HALF_TOLERANCE), precision


@pytest.mark.parametrize("name", SEVERAL)
def test_answers_and_augmentations_are_those_of_one_process(launched, name):
    out, one = launched(name), launched("none")
    for ours, theirs in zip(*(read_jsonl(run / "results/answers.jsonl") for run in (out, one)), strict=True):
        for key in ("id", "answer", "start", "expert", "score", "gate_confidence"):
            assert ours[key] == pytest.approx(theirs[key], abs=TOLERANCE), key
    assert read_json(out / "one/predictions.json") == read_json(one / "one/predictions.json")
    assert read_jsonl(out / "more.jsonl") == read_jsonl(one / "more.jsonl")
    learned, expected = (read_weights(run / "held_out/generalist") for run in (out, one))
    torch.testing.assert_close(learned["qa_outputs.weight"], expected["qa_outputs.weight"], atol=1e-3, rtol=0)
    first, second = (seen["answered"] for seen in ranks(out))
    assert len(first) == len(second) == 5
    assert sorted(first + second) == sorted(read_json(out / "answers/predictions.json"))


@pytest.mark.parametrize("name", SEVERAL)
def test_checkpoints_load_whole_in_plain_transformers(launched, name):
    for model in [*FP32_MODELS, "bf16", "fp16"]:
        folder = launched(name) / model
        loader = getattr(transformers, MODEL_CLASSES[read_json(folder / "config.json")["qa_settings"]["kind"]])
        loaded, report = loader.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), model
        assert all(weights.dtype == torch.float32 and weights.numel() for weights in loaded.parameters())


@pytest.mark.parametrize("name", SEVERAL)
def test_a_half_precision_expert_shares_its_generalists_trunk(launched, name):
    paths = {model: str(launched(name) / model) for model in ("generalist", "bf16", "fp16")}
    parent, *experts = map(read_weights, paths.values())
    for expert in experts:
        changed = {key for key in parent if not torch.equal(parent[key], expert[key])}
        assert "qa_outputs.weight" in changed
        assert all("layer.2." in key or "qa_outputs" in key for key in changed)
    mixture = load_mixture(RunModels(paths), torch.device("cpu"), AnswerOptions(routing="uniform"), WindowOptions())
    [trunk] = {expert.network.trunk for expert in mixture.experts.values()}
    assert len(trunk.layers.encoder.transformer.layer) == 2


@pytest.mark.parametrize("name", ["none", *SEVERAL])
def test_a_signal_to_one_process_stops_all_and_the_run_resumes_exactly(launched, name):
    out = launched(name)
    assert {tuple(seen["exits"]) for seen in ranks(out)} == {(75,)}
    assert (out / "resumed/model.safetensors").read_bytes() == (out / "unbroken/model.safetensors").read_bytes()


@pytest.mark.parametrize("asked_by", ["flag", "config"])
def test_a_launch_that_silently_starts_one_process_of_two_is_an_error(launcher, inputs, tmp_path, asked_by):
    (tmp_path / "config.yaml").write_text("distributed_type: MULTI_CPU\nnum_processes: 2\n")
    options = flags(cpu=True, num_processes=2) if asked_by == "flag" else flags(config_file=tmp_path / "config.yaml")
    with running([*launcher, *options, REPO / "train_qa.py", *short_plan(inputs, tmp_path)[0][1]]) as job:
        assert "asked for 2 processes, but this one is in a group of 1" in job.communicate(timeout=PATIENCE)[0]
    assert job.returncode and not (tmp_path / "plain").exists()


def test_a_launch_that_silently_drops_deepspeed_is_an_error(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    with pytest.raises(UserError, match="turns DeepSpeed off"):
        start_processes()


@pytest.mark.parametrize(
    ("victim", "number"), [("launcher", signal.SIGTERM), ("launcher", signal.SIGUSR1), ("process", signal.SIGKILL)]
)
def test_a_signal_ends_the_whole_launch(launcher, inputs, tmp_path, victim, number):
    endless = flags(
        data_dir=inputs / "data", model_name_or_path=inputs / "model", output_dir=tmp_path, num_train_epochs=10**6
    )
    endless += flags(checkpointing_steps=500)  # so that the first epoch is saved, wherever the signal falls
    with running([*launcher, *config("multi_cpu"), REPO / "train_qa.py", *endless], PYTHONUNBUFFERED=1) as job:
        log = "".join(takewhile(lambda line: "Epoch 1" not in line, job.stdout))
        assert "2 x cpu" in log, log
        processes = psutil.Process(job.pid).children()
        (job if victim == "launcher" else processes[-1]).send_signal(number)
        job.communicate(timeout=PATIENCE)  # which returns once every process has closed its output
    assert job.returncode and len(processes) == 2
    assert list(tmp_path.glob("in_progress/step-*")) and not (tmp_path / "config.json").exists()


def test_nothing_keeps_the_process_group_alive_at_exit(tmp_path):
    """Its threads would outlive the interpreter, and now and then abort a finished job."""
    program = f"""
import torch, weakref, qa_utils.runtime
torch.distributed.init_process_group("gloo", {(tmp_path / "store").as_uri()!r}, rank=0, world_size=1)
import qa_utils.train.span_task
group = weakref.ref(torch.distributed.group.WORLD)
torch.distributed.destroy_process_group()
assert group() is None
"""
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run([sys.executable, "-c", program], cwd=REPO, env=os.environ | loopback, check=True, timeout=PATIENCE)
