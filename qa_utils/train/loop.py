"""The one training loop.

The seed and the step alone decide a step's batch, rate and dropout, so a resume needs no random state, and the
batches are the same on any number of processes.
"""

import copy
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel

from qa_utils.errors import TrainingStopped, UserError
from qa_utils.model.batches import pack_tokens
from qa_utils.model.encoder import LAYERS
from qa_utils.options import Recipe, TrainingOptions, TrainingResult
from qa_utils.runtime import release_memory
from qa_utils.train.resume import RESUME_HINT, TrainerOutput, Weights

SECONDS_BETWEEN_SAVES = 120  # not steps or epochs: on a GPU a few-shot epoch takes less time than a save
SHAPING_FLAGS = ("warmup_ratio", "lr_scheduler_type", "weight_decay", "max_grad_norm", "seed")
MOST_OVERFLOWS = 16  # in one step: as many halvings bring fp16's loss scale from its start to 1


@dataclass
class Task:
    """What a trainer hands to the loop."""

    module: nn.Module  # all that is trained; the loop works on a copy, and puts weights back here to use them
    sizes: np.ndarray  # the tokens in each training item
    losses: Callable[[nn.Module, Sequence[int]], Tensor]  # one loss for each of these items
    evaluate: Callable[[], dict[str, Any]]  # the dev results of `module`, the same in every process
    metric: str  # the result that picks the best epoch, if dev picks one
    save: Callable[[Path, dict[str, Any]], None]  # write the model, given its dev results
    identity: dict[str, Any]  # the data, starting weights and settings that the result depends on
    # Given the best epoch's results, those of the weights to save. It may put others into `module`.
    review: Callable[[dict[str, Any]], dict[str, Any]] = dict
    prepare: Callable[[], None] = lambda: None  # costly work before the first step, which a finished run skips


def train(
    accelerator: Accelerator, task: Task, recipe: Recipe, options: TrainingOptions, output_dir: Path
) -> TrainingResult:
    """Train, resume or skip the run in `output_dir`, and leave its model there."""
    recipe = recipe.with_flags(options, accelerator.num_processes)
    identity = task.identity | {name: getattr(options, name) for name in SHAPING_FLAGS}
    identity |= {"learning_rate": recipe.learning_rate, "num_train_epochs": recipe.epochs, "batch": recipe.batch_size}
    identity["requested precision"] = options.mixed_precision  # one that the hardware chose may differ on a rerun
    # None is what a folder of format 1 or 2 says of these.
    identity["keep_last_epoch"] = not recipe.keep_best_epoch or None
    identity["trained_share"] = None if recipe.trained_share == 1 else recipe.trained_share
    with TrainerOutput(accelerator, output_dir, identity, options.overwrite_output_dir) as folder:
        if folder.is_finished:
            accelerator.print(f"{output_dir} is already trained on this data with these settings")
            return TrainingResult(output_dir, folder.read_results())
        try:
            task.prepare()
            _run(accelerator, task, recipe, options, folder)
        finally:
            for tracker in accelerator.trackers:
                tracker.finish()
        release_memory()
        return TrainingResult(output_dir, folder.read_results())


def _run(accelerator: Accelerator, task: Task, recipe: Recipe, options: TrainingOptions, folder: TrainerOutput) -> None:
    module = _working_copy(accelerator, task.module)
    model, optimizer = _prepare(accelerator, module, options)
    progress, best = folder.load()
    start = {name: value.detach() for name, value in task.module.named_parameters() if value.requires_grad}
    if recipe.keep_best_epoch and recipe.trained_share < 1:  # each epoch's weights will overwrite these
        start = copy.deepcopy(start)
    epoch_steps = math.ceil(len(task.sizes) / recipe.batch_size)
    steps = epoch_steps * recipe.epochs
    accelerator.print(
        f"{'Resuming at' if progress.step else 'Starting at'} step {progress.step} of {steps}: {recipe.epochs} epochs, "
        f"batch {recipe.batch_size}, rate {recipe.learning_rate:g}, mixed precision {accelerator.mixed_precision}, "
        f"{accelerator.num_processes} x {accelerator.device.type}"
    )
    accelerator.init_trackers("logs")

    saved_step, saved_at = progress.step, time.monotonic()

    def save() -> None:
        nonlocal saved_step, saved_at
        if saved_step < progress.step:
            _whole_weights(accelerator, module)  # raises if they are not finite, before a good checkpoint is replaced
            folder.save(progress, best)
            saved_step, saved_at = progress.step, time.monotonic()

    def stop() -> NoReturn:
        with _stop_signals():
            save()
        raise TrainingStopped(f"Stopped after step {progress.step}. {RESUME_HINT}.")

    bar = tqdm(total=steps, initial=progress.step, leave=False, disable=None if accelerator.is_main_process else True)
    for epoch in range(len(progress.epochs), recipe.epochs):
        order = np.random.default_rng([options.seed, epoch]).permutation(len(task.sizes))
        with _stop_signals() as signals:
            for index in range(progress.step - epoch * epoch_steps, epoch_steps):
                batch = order[index * recipe.batch_size : (index + 1) * recipe.batch_size]
                rate = recipe.learning_rate * rate_factor(progress.step, steps, options)
                for group in optimizer.param_groups:
                    group["lr"] = rate
                local_loss = _step(accelerator, model, optimizer, task, batch, progress.step, options)
                stop_and_save_flags = local_loss.new_tensor(
                    [len(signals), time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES]
                )
                loss, must_stop, is_due = accelerator.reduce(
                    torch.cat([local_loss[None], stop_and_save_flags]), "sum"
                ).tolist()
                if not math.isfinite(loss):
                    raise _diverged(f"the loss of step {progress.step + 1} is {loss}")
                progress.step += 1
                progress.losses.append(loss)
                accelerator.log({"train/loss": loss, "train/learning_rate": rate}, step=progress.step)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()
                if options.checkpointing_steps:
                    is_due = index + 1 == epoch_steps or progress.step % options.checkpointing_steps == 0
                if must_stop or is_due:
                    save()
                if must_stop:
                    break
        # A signal may have reached one process alone, even during the last save.
        if accelerator.reduce(torch.tensor(len(signals), device=accelerator.device), "sum"):
            stop()

        mean_loss = float(np.mean(progress.losses[-epoch_steps:]))
        results = {"epoch": epoch + 1, "step": progress.step, "train_loss": mean_loss}
        if recipe.keep_best_epoch or epoch + 1 == recipe.epochs:
            weights = _whole_weights(accelerator, module)
            if recipe.trained_share < 1:
                for name, before in start.items():
                    weights[name].lerp_(before.cpu(), 1 - recipe.trained_share)
            task.module.load_state_dict(weights, strict=False)
            try:
                results |= task.evaluate()
            except KeyboardInterrupt:
                if accelerator.num_processes > 1:  # the others wait in an exchange, so they could not join a save
                    raise
                stop()
            if not best or results[task.metric] >= progress.best[task.metric]:
                progress.best, best = results, weights
        _report(accelerator, results)
        progress.epochs.append(results)
    bar.close()

    task.module.load_state_dict(best, strict=False)
    progress.best = task.review(progress.best)
    folder.finish(lambda staged: task.save(staged, progress.best), progress)
    reason = f"the best by dev {task.metric}" if recipe.keep_best_epoch else "the last"
    kept = f"epoch {progress.best['epoch']}, {reason}" if progress.best["epoch"] else "the starting model, unchanged"
    accelerator.print(f"Saved {kept}, to {folder.output_dir}")


def _working_copy(accelerator: Accelerator, module: nn.Module) -> nn.Module:
    """DeepSpeed rounds and shards what it is given, in place. Otherwise a CPU needs no copy of the frozen weights."""
    may_share = accelerator.device.type == "cpu" and not accelerator.state.deepspeed_plugin
    shared = {id(each): each for each in module.parameters() if may_share and not each.requires_grad}
    return copy.deepcopy(module, shared).to(accelerator.device).train()


def rate_factor(step: int, steps: int, options: TrainingOptions) -> float:
    warmup = math.ceil(steps * options.warmup_ratio)
    if step < warmup:
        return (step + 1) / warmup
    return (steps - step) / (steps - warmup) if options.lr_scheduler_type == "linear" else 1.0


def shard_batch(batch: np.ndarray, sizes: np.ndarray, processes: int, max_tokens: int) -> list[list[int]]:
    """Cut a batch into packs of about equal tokens, as many for each process. A short batch leaves some empty."""
    each = min(math.ceil(sizes[batch].sum() / processes / max_tokens), math.ceil(len(batch) / processes))
    packs: list[list[int]] = [[] for _ in range(each * processes)]
    loads = np.zeros(len(packs))
    for item in sorted(batch.tolist(), key=lambda item: -sizes[item]):
        lightest = loads.argmin()
        packs[lightest].append(item)
        loads[lightest] += sizes[item]
    return packs


def _prepare(accelerator: Accelerator, model: nn.Module, options: TrainingOptions) -> tuple[nn.Module, Any]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": options.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    if plugin := accelerator.state.deepspeed_plugin:
        from deepspeed.accelerator import get_accelerator

        if accelerator.mixed_precision == "fp16" and not get_accelerator().is_fp16_supported():
            raise UserError("DeepSpeed cannot use fp16 on this hardware; choose --mixed_precision bf16 or no")
        # The loop forms batches itself and tells DeepSpeed where each ends.
        plugin.deepspeed_config.update(
            train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1, gradient_clipping=options.max_grad_norm
        )
    accelerator.gradient_accumulation_steps = 1
    # Other families may hold weights that no answer depends on, such as a pooler, and DDP would wait for them.
    if any(isinstance(part, PreTrainedModel) and part.config.model_type not in LAYERS for part in model.modules()):
        accelerator.ddp_handler = DistributedDataParallelKwargs(find_unused_parameters=True)
    return accelerator.prepare(model, torch.optim.AdamW(groups, fused=True))


def _step(
    accelerator: Accelerator,
    model: nn.Module,
    optimizer: Any,
    task: Task,
    batch: np.ndarray,
    step: int,
    options: TrainingOptions,
) -> Tensor:
    """One update on a global batch. Returns this process's part of its mean loss."""
    for _ in range(MOST_OVERFLOWS):  # a skipped update is tried again, since a few-shot run has only dozens
        torch.manual_seed(hash((options.seed, step, accelerator.process_index)))
        local_loss = _backward(
            accelerator, model, task, batch, options.max_pack_tokens or pack_tokens(accelerator.device)
        )
        if options.max_grad_norm:
            accelerator.clip_grad_norm_(model.parameters(), options.max_grad_norm)
        scale = accelerator.scaler and accelerator.scaler.get_scale()
        optimizer.step()
        optimizer.zero_grad()
        # Accelerate does not see a fused optimizer skip its step, but the scale falls.
        if not (accelerator.scaler.get_scale() < scale if scale else optimizer.step_was_skipped):
            return local_loss
    raise _diverged(f"the gradients of step {step + 1} are not finite")


def _backward(accelerator: Accelerator, model: nn.Module, task: Task, batch: np.ndarray, max_tokens: int) -> Tensor:
    processes = accelerator.num_processes
    mine = shard_batch(batch, task.sizes, processes, max_tokens)[accelerator.process_index :: processes]
    local_loss = torch.zeros((), device=accelerator.device)
    for number, items in enumerate(mine, start=1):
        accelerator.sync_gradients = number == len(mine)
        with nullcontext() if accelerator.sync_gradients else accelerator.no_sync(model):
            # A process without items must still take part in the exchange, with an item that weighs nothing.
            loss = task.losses(model, items or batch[:1].tolist()).sum() * bool(items) / len(batch)
            accelerator.backward(loss * processes)  # the exchange averages over the processes
        local_loss += loss.detach()
    return local_loss


def _whole_weights(accelerator: Accelerator, module: nn.Module) -> Weights:
    """The trained weights in fp32, in every process."""
    trained = {name: value for name, value in module.named_parameters() if value.requires_grad}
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
    scores |= {f"{kind}_f1": results[kind]["f1"] for kind in ("answerable", "unanswerable") if kind in results}
    accelerator.log({f"dev/{name}": value for name, value in scores.items()}, step=results["step"])
    if accelerator.is_main_process:
        shown = ", ".join(f"{name} {value:.2f}" for name, value in scores.items())
        tqdm.write(f"Epoch {results['epoch']}: loss {results['train_loss']:.3f}" + (f", dev {shown}" if shown else ""))


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C, SIGTERM and SIGUSR1, so that the loop can finish its step and save."""
    received: list[int] = []
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # Python lets only the main thread handle signals
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
