"""Real launches for the tests. As a script, it runs a plan of several scripts, since each start costs seconds."""

import json
import os
import runpy
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PATIENCE = 600  # seconds after which a job counts as hung
BIN = Path(sys.executable).parent


@contextmanager
def private_network():
    """Yield a command prefix for a network of loopback alone, where one can be made: PyTorch listens everywhere."""
    # Without a second address, the resolver takes the machine to have no IPv4.
    setup = "unshare --net sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo $$ && exec cat'"
    with subprocess.Popen(setup, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        pid = holder.stdout.readline().strip()
        yield ["nsenter", "--net", "--target", pid] if pid else []


def environment(**changes):
    """One thread, no GPU, and this Python's tools. None removes a variable."""
    values = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    values |= {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(Path(__file__).parent.parent)}
    return {name: str(value) for name, value in (values | changes).items() if value is not None}


@contextmanager
def running(command, **changes):
    """Start a command with its output in one pipe, and leave none of its processes behind."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(list(map(str, command)), env=environment(**changes), text=True, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


def run_script(script, argv):
    sys.argv = [script, *argv]
    runpy.run_module(script, run_name="__main__", alter_sys=True)


def before_call(owner, name, number, action):
    """Run `action` just before the given call of a function, counted from 1."""
    original, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(name)
        if len(calls) == number:
            action()
        return original(*args, **kwargs)

    setattr(owner, name, counted)


def run_plan(plan_file):
    """Run each [script, flags, step to stop at], and write down what this process was and did."""
    import torch
    from accelerate import Accelerator

    from qa_utils.predict.mixture import Mixture
    from qa_utils.runtime import start_processes
    from qa_utils.train import loop

    state = start_processes()
    seen = {"world": state.num_processes, "local_world": int(os.environ.get("LOCAL_WORLD_SIZE", 1))}
    seen |= {"threads": torch.get_num_threads(), "engines": [], "exits": []}
    torch.set_num_threads(1)
    prepare, answer = Accelerator.prepare, Mixture.answer

    def prepare_and_note(accelerator, *parts):
        if plugin := accelerator.state.deepspeed_plugin:
            from deepspeed.accelerator import get_accelerator

            get_accelerator().is_fp16_supported = lambda: True  # PyTorch emulates it on any CPU
            # Or ZeRO-3 would keep such tiny weights whole.
            plugin.deepspeed_config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        model, optimizer = prepare(accelerator, *parts)
        seen["engines"].append(type(model.optimizer if plugin else model).__name__)
        return model, optimizer

    def answer_and_note(mixture, examples):
        seen["answered"] += [example.id for example in examples if example.id]  # the probe's have none
        return answer(mixture, examples)

    Accelerator.prepare, Mixture.answer = prepare_and_note, answer_and_note
    for script, argv, stop_at in json.loads(Path(plan_file).read_text()):
        seen["answered"] = []
        if stop_at and state.is_last_process:
            before_call(loop, "_step", stop_at, lambda: signal.raise_signal(signal.SIGUSR1))
        try:
            run_script(script, argv)
        except SystemExit as stop:
            if not stop_at:
                raise
            seen["exits"].append(stop.code)
        state.wait_for_everyone()
    Path(plan_file).with_name(f"rank-{state.process_index}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    run_plan(sys.argv[1])
