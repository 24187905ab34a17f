"""The processes of a launch, their device and its precision."""

import atexit
import ctypes
import os
import platform
import signal
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

import psutil
import torch
import torch.distributed.nn  # import it before a process group exists, or its default arguments keep that group alive
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.tracking import get_available_trackers
from accelerate.utils import gather_object
from tqdm import tqdm
from transformers.utils import logging

from qa_utils.errors import UserError
from qa_utils.options import TrainingOptions

DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HAS_GLIBC = platform.libc_ver()[0] == "glibc"
MALLOC_THRESHOLDS = {-1: 1 << 28, -3: 1 << 25}  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, in bytes
Item = TypeVar("Item")
Result = TypeVar("Result")


def start_processes() -> PartialState:
    """Join the launch's process group. A plain `python` run is a group of one."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    # Without cpu=True, several CPU processes silently run unconnected.
    forced = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    if forced and os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        raise UserError("ACCELERATE_USE_CPU=true turns DeepSpeed off; unset it, and hide any GPU instead")
    state = PartialState(cpu=forced or not torch.accelerator.is_available())
    _join_launch()
    return state


@cache  # once in a process, however many scripts it runs
def _join_launch() -> None:
    state, parent = PartialState(), psutil.Process(os.getppid() or None)
    flags = _launcher_flags(parent)
    asked = (flags and flags.num_processes) or int(os.environ.get("WORLD_SIZE", 1))
    if state.num_processes != asked:
        raise UserError(
            f"the launch asked for {asked} processes, but this one is in a group of {state.num_processes}. "
            "Ask for as many on each machine; on CPUs, use accelerate_configs/multi_cpu.yaml, not --cpu or MULTI_CPU"
        )
    if state.device.type == "cpu":  # or an installed DeepSpeed, which each save imports, warns that it had to guess
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if torch.distributed.is_initialized():  # left open at exit, gloo's threads can abort the process, and NCCL warns
        atexit.register(state.destroy_process_group)
    if not flags:
        return
    threading.Thread(target=_stop_with, args=[parent.pid], daemon=True).start()
    # The launcher sets OMP_NUM_THREADS=1 unasked, which would leave all but one core of a CPU run idle.
    chosen = flags.num_cpu_threads_per_process or {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & set(parent.environ())
    if state.device.type == "cpu" and not chosen:
        torch.set_num_threads(max(1, _usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def _launcher_flags(parent: psutil.Process) -> Namespace | None:
    """What `accelerate launch` was asked for, if it is the parent. The environment tells only what it did."""
    command = parent.cmdline() if "ACCELERATE_MIXED_PRECISION" in os.environ else []
    starts = [
        at for at, word in enumerate(command) if word.endswith("launch") and "accelerate" in str(command[: at + 1])
    ]
    if not starts:
        return None
    from accelerate.commands.config.config_args import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    flags = launch_command_parser().parse_args(command[starts[0] + 1 :])
    config = flags.config_file or (not flags.cpu and default_config_file)
    if flags.num_processes is None and config and Path(config).is_file():
        flags.num_processes = load_config_from_file(config).num_processes
    return flags


def _stop_with(launcher: int) -> None:
    """SIGUSR1 and SIGKILL end the launcher alone, and its processes would train on unseen."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)


def _usable_cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical


def pick_precision(requested: str | None, device: torch.device) -> str:
    """The flag, else the launcher's bf16 or fp16, else what the device does fast."""
    # The launcher also says "no" when nobody chose, so only the script's own flag can ask for fp32.
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    precision = requested or (launcher if launcher != "no" else _fast_precision(device))
    if precision not in DTYPES:
        raise UserError(f"mixed precision {precision!r} is not supported; choose from {', '.join(DTYPES)}")
    return precision


def tune_process(device: torch.device, dtype: torch.dtype, is_int8: bool = False) -> None:
    """The process-wide settings that training and answering both want."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and padded batches rarely repeat one
    if HAS_GLIBC:
        # Stop glibc from releasing freed memory: faulting it back in slows each layer.
        for option, size in MALLOC_THRESHOLDS.items():
            ctypes.CDLL(None).mallopt(option, size)
    if device.type == "cpu":
        # oneDNN keeps a kernel for each shape, which pins freed memory. In fp32 it runs only the cheap GELU.
        # In int8 and bf16 it runs the products, so keep enough for the layers to share one pack's kernels.
        kernels = 128 if dtype != torch.float32 else 16 if is_int8 else 0
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(kernels))


def release_memory() -> None:
    """Hand back the freed memory that glibc keeps, or the next models' mapped files would come on top of it."""
    if HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def _fast_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "no"


def pick_dtype(requested: str | None, device: torch.device) -> torch.dtype:
    return DTYPES[pick_precision(requested, device)]


def make_accelerator(options: TrainingOptions, output_dir: Path) -> Accelerator:
    device = start_processes().device
    precision = pick_precision(options.mixed_precision, device)
    tune_process(device, DTYPES[precision])
    AcceleratorState._reset_state()  # Accelerate would refuse a second job with another precision in this process
    trackers = [name for name in options.report_to if name != "none"]
    available = [str(tracker) for tracker in get_available_trackers()]
    if missing := set(trackers) - {*available, "all"}:
        raise UserError(
            f"--report_to {', '.join(missing)}: unknown or not installed; available: {', '.join(available)}"
        )
    accelerator = Accelerator(mixed_precision=precision, log_with=trackers or None, project_dir=output_dir)
    if accelerator.state.deepspeed_plugin:
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        unset_hf_deepspeed_config()  # or ZeRO-3 shards every model as it loads, whatever zero3_init_flag says
    elif precision == "fp16" and accelerator.device.type == "cpu":
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")  # Accelerate leaves a CPU out
    return accelerator


def map_in_parallel(
    function: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], description: str
) -> Iterator[Result]:
    """Apply `function` to each item in exactly one process, and yield all results, in order, in every process."""
    state = PartialState()
    world = state.num_processes
    size = world * (64 if state.device.type == "cpu" else 2048)
    with tqdm(total=len(items), desc=description, leave=False, disable=None if state.is_main_process else True) as bar:
        for first in range(0, len(items), size):
            chunk = items[first : first + size]
            mine = chunk[state.process_index :: world]
            by_process = gather_object([function(mine) if mine else []])
            yield from (by_process[index % world][index // world] for index in range(len(chunk)))
            bar.update(len(chunk))


def in_main_process(action: Callable[[], Result]) -> Result:
    """Act in the main process. All return its result or raise its error, so that none is left waiting."""
    outcome: Result | UserError | None = None
    if PartialState().is_main_process:
        try:
            outcome = action()
        except (UserError, OSError) as error:
            outcome = UserError(str(error))
    shared = gather_object([outcome])[0]
    if isinstance(shared, UserError):
        raise shared
    return shared
