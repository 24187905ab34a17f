"""The one training loop.

The seed and the step alone decide a step's batch, rate and dropout, so a resume needs no random state, and the
batches are the same on any number of processes.
"""

import copy
import math
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from tqdm import tqdm

from qa_utils.cli import UserError
from qa_utils.options import Recipe, TrainingOptions
from qa_utils.packing import pack_tokens
from qa_utils.resume import RESUME_HINT, Progress, RunFolder, Weights

EXIT_STOPPED = 75  # EX_TEMPFAIL: not finished, so nothing that depends on this run may start


@dataclass
class Task:
    """What a trainer hands to the loop."""

    module: nn.Module  # all that is trained; the loop works on a copy, and puts weights back here to use them
    sizes: np.ndarray  # the tokens in each training item
    losses: Callable[[nn.Module, Sequence[int]], Tensor]  # one loss for each of these items
    evaluate: Callable[[], dict[str, Any]]  # the dev results of `module`, the same in every process
    metric: str  # the result that picks the best epoch
    save: Callable[[Path, dict[str, Any]], None]  # write the model, given its dev results
    identity: dict[str, Any]  # the data, starting weights and settings that the result depends on


def train(accelerator: Accelerator, task: Task, recipe: Recipe, options: TrainingOptions, output_dir: Path) -> None:
    """Train, resume or skip the run in `output_dir`, and leave the best epoch's model there."""
    recipe = recipe.with_flags(options, accelerator.num_processes)
    shaping = ("warmup_ratio", "lr_scheduler_type", "weight_decay", "max_grad_norm", "seed")
    identity = task.identity | {name: getattr(options, name) for name in shaping}
    identity |= {"learning_rate": recipe.learning_rate, "num_train_epochs": recipe.epochs, "batch": recipe.batch_size}
    folder = RunFolder(accelerator, output_dir, identity, options.overwrite_output_dir)
    if folder.is_finished():
        accelerator.print(f"{output_dir} is already trained on this data with these settings")
        return
    checkpoint = folder.last_checkpoint()
    model, optimizer = _prepare(accelerator, task.module, options)
    progress, best = folder.load(checkpoint) if checkpoint else (Progress(), {})
    epoch_steps = math.ceil(len(task.sizes) / recipe.batch_size)
    steps = epoch_steps * recipe.epochs
    accelerator.print(
        f"{'Resuming at' if checkpoint else 'Starting at'} step {progress.step} of {steps}: {recipe.epochs} epochs, "
        f"batch {recipe.batch_size}, rate {recipe.learning_rate:g}, mixed precision {accelerator.mixed_precision}, "
        f"{accelerator.num_processes} x {accelerator.device.type}"
    )
    accelerator.init_trackers("logs")

    bar = tqdm(total=steps, initial=progress.step, leave=False, disable=None if accelerator.is_main_process else True)
    with _stop_signals() as signals, bar:
        while progress.step < steps:
            epoch, index = divmod(progress.step, epoch_steps)
            order = np.random.default_rng([options.seed, epoch]).permutation(len(task.sizes))
            batch = order[index * recipe.batch_size : (index + 1) * recipe.batch_size]
            rate = recipe.learning_rate * rate_factor(progress.step, steps, options)
            for group in optimizer.param_groups:
                group["lr"] = rate
            torch.manual_seed(hash((options.seed, progress.step, accelerator.process_index)))
            share = _step(accelerator, model, optimizer, task, batch, options)
            loss, stopping = accelerator.reduce(torch.stack([share, share.new_tensor(len(signals))]), "sum").tolist()
            if not math.isfinite(loss):
                raise _diverged(f"the loss of step {progress.step + 1} is {loss}")
            progress.step += 1
            progress.losses.append(loss)
            accelerator.log({"train/loss": loss, "train/learning_rate": rate}, step=progress.step)
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()

            epoch_ends = index + 1 == epoch_steps
            if not (epoch_ends or stopping or progress.step % options.checkpointing_steps == 0):
                continue
            weights = _whole_weights(accelerator, model)
            if epoch_ends:
                task.module.load_state_dict(weights, strict=False)
                mean_loss = float(np.mean(progress.losses[-epoch_steps:]))
                results = {"epoch": epoch + 1, "step": progress.step, "train_loss": mean_loss, **task.evaluate()}
                _report(accelerator, results)
                progress.epochs.append(results)
                if not best or results[task.metric] >= progress.best[task.metric]:
                    progress.best, best = results, weights
            if progress.step < steps:
                folder.save(progress, best)
                if stopping:
                    accelerator.print(f"Stopped after step {progress.step}. {RESUME_HINT}.")
                    accelerator.end_training()
                    raise SystemExit(EXIT_STOPPED)

        task.module.load_state_dict(best, strict=False)
        folder.finish(lambda staged: task.save(staged, progress.best), progress)
    for tracker in accelerator.trackers:
        tracker.finish()
    accelerator.print(f"Saved epoch {progress.best['epoch']}, the best by dev {task.metric}, to {output_dir}")


def rate_factor(step: int, steps: int, options: TrainingOptions) -> float:
    warmup = math.ceil(steps * options.warmup_ratio)
    if step < warmup:
        return (step + 1) / warmup
    return (steps - step) / (steps - warmup) if options.lr_scheduler_type == "linear" else 1.0


def deal(batch: np.ndarray, sizes: np.ndarray, processes: int, max_tokens: int) -> list[list[int]]:
    """Cut a batch into packs of about equal tokens, as many for each process. A short batch leaves some empty."""
    each = min(math.ceil(sizes[batch].sum() / processes / max_tokens), math.ceil(len(batch) / processes))
    packs: list[list[int]] = [[] for _ in range(each * processes)]
    loads = np.zeros(len(packs))
    for item in sorted(batch.tolist(), key=lambda item: -sizes[item]):
        lightest = loads.argmin()
        packs[lightest].append(item)
        loads[lightest] += sizes[item]
    return packs


def _prepare(accelerator: Accelerator, module: nn.Module, options: TrainingOptions) -> tuple[nn.Module, Any]:
    # DeepSpeed rounds and shards what it is given, in place.
    model = copy.deepcopy(module).to(accelerator.device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": options.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    if plugin := accelerator.state.deepspeed_plugin:
        # The loop forms batches itself and tells DeepSpeed where each ends.
        plugin.deepspeed_config.update(
            train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1, gradient_clipping=options.max_grad_norm
        )
    accelerator.gradient_accumulation_steps = 1
    return accelerator.prepare(model, torch.optim.AdamW(groups, fused=True))


def _step(
    accelerator: Accelerator, model: nn.Module, optimizer: Any, task: Task, batch: np.ndarray, options: TrainingOptions
) -> Tensor:
    """One update on a global batch. Returns this process's share of its mean loss."""
    processes = accelerator.num_processes
    packs = deal(batch, task.sizes, processes, options.max_pack_tokens or pack_tokens(accelerator.device))
    mine = packs[accelerator.process_index :: processes]
    share = torch.zeros((), device=accelerator.device)
    for number, items in enumerate(mine, start=1):
        accelerator.sync_gradients = number == len(mine)
        with nullcontext() if accelerator.sync_gradients else accelerator.no_sync(model):
            # A process without items must still take part in the exchange, with an item that weighs nothing.
            loss = task.losses(model, items or batch[:1].tolist()).sum() * bool(items) / len(batch)
            accelerator.backward(loss * processes)  # the exchange averages over the processes
        share += loss.detach()
    if options.max_grad_norm:
        accelerator.clip_grad_norm_(model.parameters(), options.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    return share


def _whole_weights(accelerator: Accelerator, model: nn.Module) -> Weights:
    """The trained weights in fp32, in every process."""
    trained = {name: value for name, value in accelerator.unwrap_model(model).named_parameters() if value.requires_grad}
    if accelerator.state.deepspeed_plugin:
        from deepspeed.utils import safe_get_full_fp32_param

        trained = {name: safe_get_full_fp32_param(value) for name, value in trained.items()}
    weights = {name: value.detach().to("cpu", torch.float32, copy=True) for name, value in trained.items()}
    if not all(value.isfinite().all() for value in weights.values()):
        raise _diverged("the weights are no longer finite")
    return weights


def _diverged(symptom: str) -> UserError:
    return UserError(f"training diverged: {symptom}. The last checkpoint is untouched; try a lower --learning_rate")


def _report(accelerator: Accelerator, results: dict[str, Any]) -> None:
    scores = {name: value for name, value in results.items() if isinstance(value, float) and name != "train_loss"}
    accelerator.log({f"dev/{name}": value for name, value in scores.items()}, step=results["step"])
    if accelerator.is_main_process:
        shown = ", ".join(f"{name} {value:.2f}" for name, value in scores.items())
        tqdm.write(f"Epoch {results['epoch']}: loss {results['train_loss']:.3f}, dev {shown}")


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and SIGUSR1, so that the loop can finish its step and save."""
    received: list[int] = []
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
