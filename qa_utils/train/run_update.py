"""Replacing a run's models so that the run is whole, old or new, at every moment.

New models are trained in the run's `in_progress` folder. They and the models that stay are then linked into one
new run, which a single rename makes the one that answers. Last, that is copied over the old one.
"""

import gc
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Self

from filelock import FileLock

from qa_utils.files import acquire, atomic_path, release
from qa_utils.model.storage import share_weights
from qa_utils.predict.outputs import OUTPUTS
from qa_utils.run_dir import (
    EARLIER,
    HISTORY,
    IN_PROGRESS,
    OPTIONAL_MODEL_FILES,
    READY,
    RECORD,
    RESULTS,
    SCORES,
    VERDICT_FILE,
    expert_folders,
)
from qa_utils.runtime import in_main_process

JUDGED_RECORDS = (SCORES, HISTORY, RECORD)
RESULT_FILES = (*OUTPUTS, VERDICT_FILE)


class RunUpdate:
    """A context manager, which keeps other jobs out of the run."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir, self.work = run_dir, run_dir / IN_PROGRESS
        self.trial = self.work / "trial"  # models that have not seen the dev questions
        self.final = self.work / "final"  # the same, once they have learned the held-out ones
        self.assembled = self.work / "assembled"  # the new run, until it is whole
        self.lock = FileLock(self.work / "lock")
        self.is_writable = in_main_process(lambda: not run_dir.is_dir() or os.access(run_dir, os.W_OK))

    def __enter__(self) -> Self:
        def begin() -> None:
            self.work.mkdir(parents=True, exist_ok=True)
            acquire(self.lock, self.run_dir)
            if (self.run_dir / READY).is_dir():  # the last job was killed while it published
                self._copy_over()

        if self.is_writable:
            in_main_process(begin)
        return self

    def __exit__(self, *_: object) -> None:
        release(self.lock, [self.trial, self.work, self.run_dir])

    def move_stopped_training(self, part: str) -> None:
        """Let a training that stopped in the run's own folder resume in the trial."""
        stopped, target = self.run_dir / part / IN_PROGRESS, self.trial / part / IN_PROGRESS

        def move() -> None:
            if any(stopped.glob("step-*")) and not target.parent.exists():
                target.parent.mkdir(parents=True)
                stopped.rename(target)

        in_main_process(move)

    def publish(self, folders: dict[str, Path], keep_results: bool) -> None:
        """`folders` has each model of the new run, by its place. With `keep_results`, the old ones go to EARLIER."""

        def publish() -> None:
            shutil.rmtree(self.assembled, ignore_errors=True)
            for part, folder in folders.items():
                _link_files(folder, self.assembled / part)
                if folder.is_relative_to(self.final):  # its records describe the training that dev judged
                    _link_files(self.trial / part, self.assembled / part, is_wanted=_is_record)
            results = self.assembled / RESULTS
            _link_files(self.trial / RESULTS, results)
            if keep_results and results.exists():
                _link_files(self.run_dir / RESULTS, results / EARLIER, is_wanted=lambda path: path.name in RESULT_FILES)
            # A model of format 1 or 2 that stays is left as it was stored.
            sharded = [
                part for part, folder in folders.items() if folder.is_relative_to(self.work) or _is_sharded(folder)
            ]
            share_weights(self.assembled / part for part in sharded)
            gc.collect()  # unmap the weights, which NFS and Windows could not delete otherwise
            self.assembled.rename(self.run_dir / READY)
            self._copy_over()

        in_main_process(publish)

    def _copy_over(self) -> None:
        ready = self.run_dir / READY
        for name, folder in expert_folders(self.run_dir).items():
            if name not in expert_folders(ready):
                shutil.rmtree(folder)
        ours = {config.parent: OPTIONAL_MODEL_FILES for config in ready.rglob("config.json")}
        for new_folder, patterns in [*ours.items(), *((results, RESULT_FILES) for results in ready.glob(RESULTS))]:
            folder = self.run_dir / new_folder.relative_to(ready)
            for stale in [path for pattern in patterns for path in folder.glob(pattern)]:
                if not (new_folder / stale.name).exists():
                    stale.unlink(missing_ok=True)
        if (ready / RESULTS).exists():
            shutil.rmtree(self.run_dir / RESULTS / EARLIER, ignore_errors=True)
        _link_files(ready, self.run_dir)
        for folder in (self.trial, self.final, self.assembled):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(ready.rename(self.assembled), ignore_errors=True)


def _is_record(path: Path) -> bool:
    return path.name in JUDGED_RECORDS or "logs" in path.parts


def _is_sharded(folder: Path) -> bool:
    return not (folder / "model.safetensors").exists()


def _link_files(source: Path, target: Path, is_wanted: Callable[[Path], bool] = bool) -> None:
    """Give `target` the files under `source`, and leave its others. Files are only ever replaced, so links are safe."""
    for path in source.rglob("*"):
        name = path.relative_to(source)
        if not path.is_file() or not is_wanted(name) or ((target / name).exists() and path.samefile(target / name)):
            continue
        with atomic_path(target / name) as temporary:
            try:
                os.link(path, temporary)
            except OSError:  # a file system without hard links
                shutil.copy2(path, temporary)
