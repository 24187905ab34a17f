"""A trainer's output folder: whether its run is new, stopped or finished, and atomic saves into it.

While a run lasts, all of it lies in the subfolder `in_progress`, so a model that it replaces stays usable.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator
from filelock import FileLock
from safetensors.torch import load, save_file
from torch import Tensor

from qa_utils.cli import log
from qa_utils.errors import UserError
from qa_utils.files import acquire, release, write_json
from qa_utils.run_dir import (
    HISTORY,
    IN_PROGRESS,
    OPTIONAL_MODEL_FILES,
    RECORD,
    SCORES,
    is_finished_model,
    is_whole_model,
)
from qa_utils.runtime import in_main_process

Weights = dict[str, Tensor]
RECORD_VERSION = 1
ALWAYS_WRITTEN = ("model.safetensors", "tokenizer.json", SCORES, HISTORY, RECORD)
OVERWRITE_HINT = "Choose another folder, or replace it with --overwrite_output_dir"
RESUME_HINT = "The same command resumes from the last checkpoint"


@dataclass
class Progress:
    step: int = 0
    losses: list[float] = field(default_factory=list)  # one for each step
    epochs: list[dict[str, Any]] = field(default_factory=list)  # the dev results after each
    best: dict[str, Any] = field(default_factory=dict)  # the one of them whose weights are kept


class TrainerOutput:
    """A context manager, which keeps other jobs out. The main process decides, and tells the others."""

    def __init__(self, accelerator: Accelerator, output_dir: Path, identity: dict[str, Any], overwrite: bool) -> None:
        """`identity` names all that the result depends on. A folder with another is refused, unless `overwrite`."""
        self.accelerator, self.output_dir, self.overwrite = accelerator, output_dir, overwrite
        self.identity = json.loads(json.dumps({"format_version": RECORD_VERSION, **identity}))
        self.partial = output_dir / IN_PROGRESS
        self.staged, self.trash = self.partial / "staging", self.partial / "trash"
        self.publishing = self.partial / "publishing"  # marks the files in `output_dir` as this run's
        # Saved optimizer states fit only the engine that wrote them.
        self.engine: dict[str, Any] = {"mixed_precision": accelerator.mixed_precision, "zero_stage": None}
        if plugin := accelerator.state.deepspeed_plugin:
            self.engine |= {"zero_stage": plugin.zero_stage, "zero_processes": accelerator.num_processes}

    def __enter__(self) -> Self:
        self.lock = FileLock(self.partial / "lock", blocking=False)
        try:
            self.is_finished, self.checkpoint = in_main_process(self._open)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        release(self.lock, [self.partial, self.output_dir])

    def _open(self) -> tuple[bool, Path | None]:
        """Whether the run is finished, and else the checkpoint to resume from."""
        if self.partial.exists() or not self._is_finished():  # a finished run may be read-only
            self.partial.mkdir(parents=True, exist_ok=True)
            acquire(self.lock, self.output_dir)
        if self._is_finished():
            if self.publishing.exists():
                self._clean_up()
            return True, None
        self._refuse_to_replace(ALWAYS_WRITTEN)
        saved = self._checkpoints()
        if saved and self._matches(saved[-1], self.identity | self.engine, "a stopped run"):
            return False, saved[-1]
        if saved:
            log(f"Discarding {saved[-1]}, which had other data or settings")
        self._discard(saved)
        return False, None

    def _is_finished(self) -> bool:
        has_model = is_finished_model(self.output_dir)
        if not (has_model and self._matches(self.output_dir, self.identity, "a finished model")):
            return False
        self.overwrite |= not is_whole_model(self.output_dir)  # this very job wrote it, so it may write it again
        return is_whole_model(self.output_dir)

    def _refuse_to_replace(self, names: Iterable[str]) -> None:
        taken = [name for name in names if (self.output_dir / name).exists()]
        if taken and not self.overwrite and not self.publishing.exists():
            raise UserError(
                f"{self.output_dir} holds {', '.join(taken)}, which training would replace. {OVERWRITE_HINT}"
            )

    def _matches(self, folder: Path, wanted: dict[str, Any], what: str) -> bool:
        try:
            stored = json.loads((folder / RECORD).read_text(encoding="utf-8"))
            names = [name for name in wanted if stored.get(name) != wanted[name]]
            changes = "; ".join(f"{name} was {stored.get(name)} and is now {wanted[name]}" for name in names)
        except (FileNotFoundError, ValueError, AttributeError):
            changes = f"it has no readable {RECORD}"
        if changes and not self.overwrite:
            raise UserError(f"{folder} holds {what} with other data or settings ({changes}). {OVERWRITE_HINT}")
        return not changes

    def read_results(self) -> dict[str, Any]:
        return in_main_process(lambda: json.loads((self.output_dir / SCORES).read_bytes()))

    def load(self) -> tuple[Progress, Weights]:
        """Restore the prepared model and optimizer, if there is a checkpoint. The weights are the best epoch's."""
        if not (checkpoint := self.checkpoint):
            return Progress(), {}
        try:
            self.accelerator.load_state(str(checkpoint))
            progress = Progress(**json.loads((checkpoint / "progress.json").read_text(encoding="utf-8")))
            # Read whole: NFS and Windows cannot delete the checkpoint while one of its files is mapped.
            return progress, load((checkpoint / "best.safetensors").read_bytes())
        except Exception as error:  # a damaged file surfaces as the error type of whichever library reads it
            raise UserError(f"cannot resume from {checkpoint}: {error}; delete it to start again") from error

    def save(self, progress: Progress, best: Weights) -> None:
        def write() -> None:
            save_file(best, self.staged / "best.safetensors")
            write_json(self.staged / "progress.json", asdict(progress))
            write_json(self.staged / RECORD, self.identity | self.engine)
            self._flush()
            older = self._checkpoints()
            self.staged.rename(self.partial / f"step-{progress.step:09d}")
            self._discard(older)

        in_main_process(self._clear_staging)
        if self.accelerator.state.deepspeed_plugin:  # ZeRO has a shard in each process
            self._writing(lambda: self.accelerator.save_state(str(self.staged)))
            self.accelerator.wait_for_everyone()
        else:
            in_main_process(lambda: self._writing(lambda: self.accelerator.save_state(str(self.staged))))
        in_main_process(lambda: self._writing(write))

    def finish(self, write_model: Callable[[Path], None], progress: Progress) -> None:
        def write() -> None:
            self._clear_staging()
            write_model(self.staged)
            write_json(self.staged / SCORES, progress.best)
            launch = {"processes": self.accelerator.num_processes, **self.engine}
            write_json(self.staged / HISTORY, {**launch, "epochs": progress.epochs, "losses": progress.losses})
            write_json(self.staged / RECORD, self.identity)
            for file in self.staged.glob("*.safetensors"):  # written for their owner alone, whatever the umask
                shutil.copymode(self.staged / RECORD, file)
            self._flush()

        def publish() -> None:
            # File by file, so that whatever else a user keeps there stays. config.json marks a whole model.
            files = sorted(self.staged.iterdir(), key=lambda file: file.name == "config.json")
            stale = [file for pattern in OPTIONAL_MODEL_FILES for file in self.output_dir.glob(pattern)]
            self._refuse_to_replace([*(file.name for file in files), *(file.name for file in stale)])
            (self.output_dir / "config.json").unlink(missing_ok=True)
            self.publishing.touch()
            for file in stale:
                file.unlink()
            for file in files:
                file.replace(self.output_dir / file.name)
            self._clean_up()

        in_main_process(lambda: self._writing(write))
        in_main_process(publish)

    def _writing(self, write: Callable[[], object]) -> None:
        try:
            write()
        except Exception as error:  # torch and safetensors each wrap a full disk in an error of their own
            shutil.rmtree(self.staged, ignore_errors=True)
            raise UserError(f"cannot write to {self.partial} (is the disk full?): {error}. {RESUME_HINT}") from error

    def _clear_staging(self) -> None:
        shutil.rmtree(self.staged, ignore_errors=True)
        self.staged.mkdir()

    def _flush(self) -> None:
        """Put the staged files on the disk, so that a rename can publish them whole."""
        for path in filter(Path.is_file, self.staged.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())

    def _checkpoints(self) -> list[Path]:
        return sorted(self.partial.glob("step-*"))

    def _discard(self, checkpoints: list[Path]) -> None:
        """Each is renamed first, so that a kill cannot leave half of one under a good name."""
        shutil.rmtree(self.trash, ignore_errors=True)
        for checkpoint in checkpoints:
            shutil.rmtree(checkpoint.rename(self.trash))

    def _clean_up(self) -> None:
        self._discard(self._checkpoints())
        shutil.rmtree(self.staged, ignore_errors=True)
        self.publishing.unlink()
