"""A trainer's output folder: whether its run is new, stopped or finished, and atomic saves into it.

While a run lasts, all of it lies in the subfolder `in_progress`, so a model that it replaces stays usable.
"""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from safetensors.torch import load_file, save_file
from torch import Tensor

from qa_utils.checkpoints import FORMAT_VERSION
from qa_utils.cli import UserError
from qa_utils.files import write_json

Weights = dict[str, Tensor]
RECORD = "run.json"
RESUME_HINT = "The same command resumes from the last checkpoint"


@dataclass
class Progress:
    step: int = 0
    losses: list[float] = field(default_factory=list)  # one for each step
    epochs: list[dict[str, Any]] = field(default_factory=list)  # the dev results after each
    best: dict[str, Any] = field(default_factory=dict)  # the one of them whose weights are kept


class RunFolder:
    def __init__(self, accelerator: Accelerator, output_dir: Path, identity: dict[str, Any], overwrite: bool) -> None:
        """`identity` names all that the result depends on. A folder with another is refused, unless `overwrite`."""
        self.accelerator, self.output_dir, self.overwrite = accelerator, output_dir, overwrite
        self.identity = json.loads(json.dumps({"format_version": FORMAT_VERSION, **identity}))
        self.partial = output_dir / "in_progress"
        # Saved optimizer states fit only the engine that wrote them.
        self.engine: dict[str, Any] = {"mixed_precision": accelerator.mixed_precision, "zero_stage": None}
        if plugin := accelerator.state.deepspeed_plugin:
            self.engine |= {"zero_stage": plugin.zero_stage, "zero_processes": accelerator.num_processes}

    def is_finished(self) -> bool:
        if (self.output_dir / "config.json").exists():
            return self._matches(self.output_dir, self.identity, "a finished model")
        return False

    def _matches(self, folder: Path, wanted: dict[str, Any], what: str) -> bool:
        try:
            stored = json.loads((folder / RECORD).read_text(encoding="utf-8"))
            names = [name for name in wanted if stored.get(name) != wanted[name]]
            changes = "; ".join(f"{name} was {stored.get(name)} and is now {wanted[name]}" for name in names)
        except (FileNotFoundError, ValueError):
            changes = f"it has no readable {RECORD}"
        if changes and not self.overwrite:
            raise UserError(
                f"{folder} holds {what} with other data or settings ({changes}). "
                "Choose another --output_dir, or replace it with --overwrite_output_dir"
            )
        return not changes

    def last_checkpoint(self) -> Path | None:
        saved = sorted(self.partial.glob("step-*"))
        usable = bool(saved) and self._matches(saved[-1], self.identity | self.engine, "a stopped run")
        self.accelerator.wait_for_everyone()
        if not usable and self.accelerator.is_main_process:
            self._discard(saved)
        self.accelerator.wait_for_everyone()
        return saved[-1] if usable else None

    def load(self, checkpoint: Path) -> tuple[Progress, Weights]:
        try:
            self.accelerator.load_state(str(checkpoint))
            progress = Progress(**json.loads((checkpoint / "progress.json").read_text(encoding="utf-8")))
            return progress, load_file(checkpoint / "best.safetensors")
        except Exception as error:  # a damaged file surfaces as the error type of whichever library reads it
            raise UserError(f"cannot resume from {checkpoint}: {error}; delete it to start again") from error

    def save(self, progress: Progress, best: Weights) -> None:
        def write(folder: Path) -> None:
            self.accelerator.save_state(str(folder))  # in every process, since ZeRO has a shard in each
            if self.accelerator.is_main_process:
                save_file(best, folder / "best.safetensors")
                write_json(folder / "progress.json", asdict(progress))
                write_json(folder / RECORD, self.identity | self.engine)

        staged = self._stage(write)
        if self.accelerator.is_main_process:
            older = sorted(self.partial.glob("step-*"))
            staged.rename(self.partial / f"step-{progress.step:09d}")
            self._discard(older)
        self.accelerator.wait_for_everyone()

    def finish(self, write_model: Callable[[Path], None], progress: Progress) -> None:
        def write(folder: Path) -> None:
            if self.accelerator.is_main_process:
                write_model(folder)
                write_json(folder / "all_results.json", progress.best)
                launch = {"processes": self.accelerator.num_processes, **self.engine}
                write_json(folder / "history.json", {**launch, "epochs": progress.epochs, "losses": progress.losses})
                write_json(folder / RECORD, self.identity)

        staged = self._stage(write)
        if self.accelerator.is_main_process:
            # File by file, so that whatever else a user keeps there stays. config.json marks a whole model.
            (self.output_dir / "config.json").unlink(missing_ok=True)
            for file in sorted(staged.iterdir(), key=lambda file: file.name == "config.json"):
                file.replace(self.output_dir / file.name)
            shutil.rmtree(self.partial)
        self.accelerator.wait_for_everyone()

    def _stage(self, write: Callable[[Path], None]) -> Path:
        """Write into a scratch folder and flush it to disk, so that a rename can publish it whole."""
        staged = self.partial / "staging"
        if self.accelerator.is_main_process:
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir(parents=True)
        self.accelerator.wait_for_everyone()
        try:
            write(staged)
        except Exception as error:  # torch and safetensors each wrap a full disk in an error of their own
            shutil.rmtree(staged, ignore_errors=True)
            raise UserError(f"cannot write to {self.partial} (is the disk full?): {error}. {RESUME_HINT}") from error
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            for path in filter(Path.is_file, staged.rglob("*")):
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        return staged

    def _discard(self, checkpoints: list[Path]) -> None:
        """Each is renamed first, so that a kill cannot leave half of one under a good name."""
        trash = self.partial / "trash"
        for checkpoint in checkpoints:
            shutil.rmtree(trash, ignore_errors=True)
            shutil.rmtree(checkpoint.rename(trash))
