"""Runs that are killed, stopped, starved of disk or pointed at the wrong folder.

For more kills than the suite's few: QA_ADAPT_KILLS=20 pytest tests/test_resume.py -k killed_run -s
"""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from functools import cache, partial
from pathlib import Path

import psutil
import pytest
import torch
from conftest import call, flags, make_data, make_model, read_json
from filelock import SoftFileLock
from launching import PATIENCE, before_call, run_script
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tqdm import tqdm

import train_qa
from qa_utils.errors import UserError
from qa_utils.train import loop, span_task
from qa_utils.train.resume import TrainerOutput

KILLS = int(os.environ.get("QA_ADAPT_KILLS", 4))
FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Three epochs of three steps, with dropout."""
    folder = tmp_path_factory.mktemp("job")
    inputs = {"data_dir": make_data(folder / "data", ["fruit"], train=10, dev=4)}
    inputs["model_name_or_path"] = make_model(folder / "model", dropout=0.1)
    return inputs | {
        "num_train_epochs": 3,
        "total_train_batch_size": 4,
        "checkpointing_steps": 2,
        "learning_rate": 3e-3,
        "keep_best_epoch": True,
    }


def become_trainer(argv, rank, world, scratch, fault):
    with (scratch / f"{rank}.log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a suite that runs in the background inherits none
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a kill would leak
    os.environ["ACCELERATE_USE_CPU"] = "true"
    if world > 1:  # no launcher watches over these, so they must end by themselves
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
        os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
        torch.distributed.init_process_group("gloo", (scratch / "store").as_uri(), rank=rank, world_size=world)
    if fault:
        fault()
    run_script("train_qa", argv)


def train(job, output_dir, world=1, fault=None, victim=0, **changes):
    """Train in real processes, forked from one that has the imports. Returns their exit codes and the main's log."""
    context = multiprocessing.get_context("forkserver")
    models = "transformers.models.distilbert.modeling_distilbert", "transformers.models.bert.tokenization_bert"
    context.set_forkserver_preload(["qa_utils.train.span_task", "torch._dynamo", "pytest", "hypothesis", *models])
    argv = flags(**job | {"output_dir": output_dir, "mixed_precision": "no"} | changes)
    with tempfile.TemporaryDirectory() as scratch:
        plans = [(argv, rank, world, Path(scratch), fault if rank == victim else None) for rank in range(world)]
        processes = [context.Process(target=become_trainer, args=plan) for plan in plans]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(PATIENCE)
            return [process.exitcode for process in processes], Path(scratch, "0.log").read_text()
        finally:
            for process in processes:
                process.kill()


def watch_moments(output_dir, notes, fatal=None):
    """Note each forward call and each operation on the output folder, and die at the `fatal` one."""
    log, seen = notes.open("w", buffering=1), []

    def note(moment):
        print(moment, file=log)
        if len(seen) == fatal:
            signal.raise_signal(signal.SIGKILL)
        seen.append(moment)

    def audit(event, args):
        if event in FILE_EVENTS and str(args[0]).startswith(str(output_dir)):
            note(f"{event} {Path(args[0]).relative_to(output_dir)}")

    sys.addaudithook(audit)
    torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: note("training" if module.training else "evaluation") if hasattr(module, "steps") else None
    )


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, job):
    """For a number of processes: the files of a run that nothing interrupts, and its moments."""

    @cache
    def run(world):
        folder = tmp_path_factory.mktemp("unbroken")
        codes, log = train(job, folder / "out", world, partial(watch_moments, folder / "out", folder / "notes"))
        assert codes == [0] * world, log
        return contents(folder / "out"), (folder / "notes").read_text().splitlines()

    return run


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def checkpoints(folder):
    return [int(path.name.removeprefix("step-")) for path in folder.glob("in_progress/step-*")]


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_killed_run_resumes_to_the_same_bytes(job, unbroken, tmp_path, seed):
    world, out = 2 if seed % 3 == 1 else 1, tmp_path / "out"
    files, moments = unbroken(world)
    publishing = next(at for at, moment in enumerate(moments) if moment == "open in_progress/publishing")
    kinds = [
        [at for at, moment in enumerate(moments) if moment == "training"],
        [at for at, moment in enumerate(moments[:publishing]) if "staging/" in moment],  # in the middle of a save
        range(publishing, len(moments)),
        range(len(moments)),
    ]
    fatal = random.Random(seed).choice(kinds[seed % len(kinds)])
    codes, _ = train(job, out, world, partial(watch_moments, out, tmp_path / "notes", fatal))
    assert codes[0] == -signal.SIGKILL and None not in codes
    saved = max(checkpoints(out), default=0)
    print(f"{world} x killed at {(tmp_path / 'notes').read_text().splitlines()[-1]}, with step {saved} saved")
    finished = (out / "config.json").exists()

    codes, log = train(job, out, world)
    assert codes == [0] * world, log
    assert ("already trained" if finished else f"at step {saved} of 9") in log
    assert contents(out) == files


def signal_before(owner, name, number, signal_number):
    before_call(sys.modules[owner], name, number, partial(signal.raise_signal, signal_number))


def signal_in_save():
    before_call(TrainerOutput, "_flush", 2, partial(signal.raise_signal, signal.SIGTERM))


@pytest.mark.parametrize(
    ("fault", "code", "saved"),
    [
        (partial(signal_before, loop.__name__, "_step", 5, signal.SIGTERM), 75, [5]),
        (partial(signal_before, loop.__name__, "_step", 9, signal.SIGUSR1), 75, [9]),
        (partial(signal_before, loop.__name__, "_step", 5, signal.SIGINT), 75, [5]),
        (partial(signal_before, span_task.__name__, "map_in_parallel", 1, signal.SIGINT), 75, [3]),
        (signal_in_save, 75, [3]),
        (partial(signal_before, loop.__name__, "_prepare", 1, signal.SIGUSR1), -signal.SIGUSR1, []),
        (partial(signal_before, span_task.__name__, "map_in_parallel", 1, signal.SIGTERM), -signal.SIGTERM, [3]),
    ],
    ids=[
        "in a step",
        "in the last step",
        "Ctrl-C",
        "Ctrl-C in an evaluation",
        "in a save",
        "before the loop",
        "in an evaluation",
    ],
)
def test_a_signal_loses_no_step_and_leaves_one_checkpoint(job, unbroken, tmp_path, fault, code, saved):
    assert train(job, tmp_path, fault=fault)[0] == [code]
    assert checkpoints(tmp_path) == saved
    assert train(job, tmp_path)[0] == [0]
    assert contents(tmp_path) == unbroken(1)[0]


def save_by_time(seconds):
    loop.SECONDS_BETWEEN_SAVES = seconds
    signal_before(loop.__name__, "_step", 6, signal.SIGKILL)


@pytest.mark.parametrize(("seconds", "world", "saved"), [(-1, 1, [5]), (-1, 2, [5]), (1000, 1, [])])
def test_by_default_the_clock_decides_when_to_save(job, unbroken, tmp_path, seconds, world, saved):
    job = {name: value for name, value in job.items() if name != "checkpointing_steps"}
    train(job, tmp_path, world, partial(save_by_time, seconds))  # only the first process's clock runs fast
    assert checkpoints(tmp_path) == saved
    assert train(job, tmp_path, world)[0] == [0] * world
    assert contents(tmp_path) == unbroken(world)[0]


def fill_disk():
    before_call(loop, "_step", 5, partial(resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000)))


def spoil_loss():
    def spoil():
        torch.nn.modules.module.register_module_forward_hook(
            lambda module, _, output: output * torch.nan if hasattr(module, "steps") else None
        )

    before_call(loop, "_step", 5, spoil)


def raise_user_error():
    def fail():
        raise UserError("only here")

    before_call(loop, "_step", 5, fail)


@pytest.mark.parametrize(
    ("fault", "world", "victim", "message"),
    [
        (fill_disk, 1, 0, "is the disk full?"),
        (fill_disk, 2, 0, "is the disk full?"),
        (spoil_loss, 2, 1, "the loss of step 5 is nan"),
        (raise_user_error, 2, 0, "error: only here"),
    ],
)
def test_a_fault_ends_every_process_and_spares_the_checkpoint(job, unbroken, tmp_path, fault, world, victim, message):
    codes, log = train(job, tmp_path, world, fault, victim)
    assert codes == [1] * world
    assert message in log and "Traceback" not in log
    assert [path.name for path in tmp_path.glob("in_progress/*")] == ["step-000000004"]
    assert train(job, tmp_path, world)[0] == [0] * world
    assert contents(tmp_path) == unbroken(world)[0]


@pytest.fixture(scope="module")
def stopped_run(tmp_path_factory, job):
    folder = tmp_path_factory.mktemp("stopped")
    train(job, folder, fault=partial(signal_before, loop.__name__, "_step", 5, signal.SIGTERM))
    return folder


@pytest.fixture
def stopped(stopped_run, tmp_path):
    return shutil.copytree(stopped_run, tmp_path / "out")


def test_a_run_resumes_on_more_processes(job, stopped):
    codes, log = train(job, stopped, world=2)
    assert codes == [0, 0] and "Resuming at step 5" in log
    assert len(read_json(stopped / "history.json")["losses"]) == 9


def test_other_settings_or_data_are_refused_by_name(job, stopped):
    for state in ("a stopped run", "a finished model"):
        before = contents(stopped)
        for change, name in [({"seed": 1}, "seed was 0 and is now 1"), ({"max_train_samples": 5}, "training data")]:
            with pytest.raises(UserError, match=f"holds {state} .*{name}"):
                call(train_qa, **job | change, output_dir=stopped)
        assert contents(stopped) == before
        call(train_qa, **job, output_dir=stopped)
    call(train_qa, **job, seed=1, output_dir=stopped, overwrite_output_dir=True)
    assert read_json(stopped / "run.json")["seed"] == 1


def test_a_damaged_checkpoint_is_named(job, stopped):
    (stopped / "in_progress/step-000000005/optimizer.bin").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"cannot resume from .*step-000000005"):
        call(train_qa, **job, output_dir=stopped)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "all_results.json", "tokenizer_config.json"])
def test_other_files_are_never_replaced_unasked(job, tmp_path, name):
    (tmp_path / "in_progress").mkdir()
    for path in (name, "notes.txt", "in_progress/thesis.txt"):
        (tmp_path / path).write_text("mine")
    with pytest.raises(UserError, match="--overwrite_output_dir"):
        call(train_qa, **job, output_dir=tmp_path)
    assert (tmp_path / name).read_text() == "mine"
    call(train_qa, **job, output_dir=tmp_path, overwrite_output_dir=True)
    assert {path for path, text in contents(tmp_path).items() if text == b"mine"} == {
        "notes.txt",
        "in_progress/thesis.txt",
    }


def test_a_second_job_is_refused_while_the_first_writes(job, tmp_path, monkeypatch):
    second = []
    monkeypatch.setattr(loop, "_step", loop._step)  # to be restored
    before_call(loop, "_step", 5, lambda: second.extend(train(job, tmp_path, 2, overwrite_output_dir=True, seed=1)))
    call(train_qa, **job, output_dir=tmp_path)
    assert second[0] == [1, 1] and "another job is writing" in second[1]
    assert read_json(tmp_path / "run.json")["seed"] == 0


def test_a_run_that_saved_nothing_leaves_no_folder(job, tmp_path):
    with pytest.raises(UserError, match="diverged"):
        call(train_qa, **job | {"learning_rate": 1e30}, output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_fp16_overflow_costs_no_update(job, tmp_path, monkeypatch):
    call(train_qa, **job, output_dir=tmp_path / "fp32")
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=2.0**24))
    call(train_qa, **job, output_dir=tmp_path / "fp16", mixed_precision="fp16")
    half, full = (read_json(tmp_path / name / "history.json")["losses"] for name in ("fp16", "fp32"))
    assert half == pytest.approx(full, abs=0.01)


def test_tensorboard_gets_each_step_once_across_a_stop(job, tmp_path):
    stop = partial(signal_before, loop.__name__, "_step", 5, signal.SIGTERM)
    assert train(job, tmp_path, 2, stop, report_to="tensorboard")[0] == [75, 75]
    assert train(job, tmp_path, 2, report_to="tensorboard")[0] == [0, 0]
    events, history = EventAccumulator(str(tmp_path / "logs")).Reload(), read_json(tmp_path / "history.json")
    logged = sorted((event.step, event.value) for event in events.Scalars("train/loss"))
    assert logged == list(enumerate(history["losses"], start=1))
    assert sorted(event.step for event in events.Scalars("dev/f1")) == [3, 6, 9]


def test_no_file_is_still_mapped_when_a_checkpoint_is_deleted(job, stopped, monkeypatch):
    discard, mapped = TrainerOutput._discard, []

    def note_and_discard(output, checkpoints):
        mapped.extend(each.path for each in psutil.Process().memory_maps() if "in_progress" in each.path)
        discard(output, checkpoints)

    monkeypatch.setattr(TrainerOutput, "_discard", note_and_discard)
    call(train_qa, **job, output_dir=stopped)
    assert (stopped / "config.json").exists() and not mapped


@pytest.mark.parametrize("host", [socket.gethostname(), "another-node"])
def test_a_killed_jobs_lock_where_flock_is_unsupported(job, tmp_path, monkeypatch, host):
    monkeypatch.setattr("qa_utils.train.resume.FileLock", SoftFileLock)  # what filelock falls back to
    with subprocess.Popen(["true"]) as ended:
        (tmp_path / "in_progress").mkdir()
    (tmp_path / "in_progress/lock").write_text(f"{ended.pid}\n{host}\n")
    if host == "another-node":  # nobody can tell whether that job still runs
        with pytest.raises(UserError, match=r"delete .*in_progress/lock"):
            call(train_qa, **job, output_dir=tmp_path)
        (tmp_path / "in_progress/lock").unlink()
    call(train_qa, **job, output_dir=tmp_path)
    assert (tmp_path / "config.json").exists()
