"""The processes of a launch, their device and its precision."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import psutil
import torch
from accelerate import Accelerator, PartialState
from accelerate.tracking import get_available_trackers
from accelerate.utils import gather_object
from tqdm import tqdm
from transformers.utils import logging

from qa_utils.cli import UserError
from qa_utils.options import TrainingOptions

DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Item = TypeVar("Item")
Result = TypeVar("Result")


def start_processes() -> PartialState:
    """Join the launch's process group. A plain `python` run is a group of one."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    # Without cpu=True, several CPU processes silently run unconnected.
    cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true" or not torch.accelerator.is_available()
    state = PartialState(cpu=cpu)
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if state.num_processes != launched:
        raise UserError(f"the launch started {launched} processes, but they formed a group of {state.num_processes}")
    # `accelerate launch` sets OMP_NUM_THREADS=1 unasked, which would leave all but one core of a CPU run idle.
    limited = os.environ.get("OMP_NUM_THREADS") == "1" and "MKL_NUM_THREADS" not in os.environ
    if cpu and limited and "ACCELERATE_MIXED_PRECISION" in os.environ:
        torch.set_num_threads(max(1, _usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    return state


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


def _fast_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "no"


def pick_dtype(requested: str | None, device: torch.device) -> torch.dtype:
    return DTYPES[pick_precision(requested, device)]


def make_accelerator(options: TrainingOptions, output_dir: Path) -> Accelerator:
    precision = pick_precision(options.mixed_precision, start_processes().device)
    trackers = [name for name in options.report_to if name != "none"]
    available = [str(tracker) for tracker in get_available_trackers()]
    if missing := set(trackers) - {*available, "all"}:
        raise UserError(
            f"--report_to {', '.join(missing)}: unknown or not installed; available: {', '.join(available)}"
        )
    return Accelerator(mixed_precision=precision, log_with=trackers or None, project_dir=output_dir)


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
            shares = gather_object([function(mine) if mine else []])
            yield from (shares[index % world][index // world] for index in range(len(chunk)))
            bar.update(len(chunk))
