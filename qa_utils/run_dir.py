"""The layout of a run folder: where each model lies, and which models a run holds."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qa_utils.errors import UserError

DEFAULT_RUN = Path("runs/default")
BASE, GENERALIST, EXPERTS, GATE, ICL, RESULTS = "base", "generalist", "experts", "gate", "icl", "results"
PREDICTIONS = "predictions"  # answers to anything but the run's dev questions
IN_PROGRESS = "in_progress"  # in a model's or a run's folder: the state of an unfinished job
READY = ".ready"  # in a run's folder: a whole new run, which answers while it is copied over the old one
RECORD = "run.json"  # in a model's folder: all that its training depended on
HISTORY, SCORES, VERDICT_FILE = "history.json", "all_results.json", "verdict.json"
SELECTOR_FILE, GATE_HEAD_FILE = "selector.json", "gate_head.safetensors"
READOUT_FILE, POOL_FILE = "readout.safetensors", "demonstrations.jsonl"  # of a prompted model
EARLIER = "earlier"  # in RESULTS: those from before a domain was added, whose questions have been learned since
# What a model that is being replaced may have, and its successor not.
OPTIONAL_MODEL_FILES = (
    "model*.safetensors",
    "model.safetensors.index.json",
    SELECTOR_FILE,
    GATE_HEAD_FILE,
    READOUT_FILE,
    POOL_FILE,
)


@dataclass(frozen=True)
class RunModels:
    experts: dict[str, str]  # folders or Hub names, by domain; the generalist is among them
    gate: str | None = None


def expert_part(domain: str) -> str:
    return f"{EXPERTS}/{domain}"


def expert_folders(run_dir: Path) -> dict[str, Path]:
    return {path.name: path for path in sorted(run_dir.glob(f"{EXPERTS}/[!.]*")) if path.is_dir()}


def is_finished_model(folder: Path) -> bool:
    """A trainer writes config.json last."""
    return (folder / "config.json").is_file()


def is_whole_model(folder: Path) -> bool:
    """Whether all that a trainer writes is there, and its records can be read."""
    try:
        for name in ("config.json", SCORES, HISTORY, RECORD):
            json.loads((folder / name).read_bytes())
    except (OSError, ValueError):
        return False
    return (folder / "tokenizer.json").is_file() and any(folder.glob("model*.safetensors"))


def read_record(folder: Path, name: str = RECORD) -> dict[str, Any]:
    return json.loads((folder / name).read_bytes())


def stored_settings(folder: Path) -> dict[str, Any]:
    """A whole model's settings, without loading it."""
    return read_record(folder, "config.json").get("qa_settings", {})


def run_of(folder: Path, part: str) -> Path | None:
    """The run in which `folder` takes the place of `part`, such as `experts/duorc`."""
    names = Path(part).parts
    return folder.parents[len(names) - 1] if folder.parts[-len(names) :] == names else None


def run_models(run_dir: Path) -> RunModels:
    """The models that answer for a run folder. A model's own folder counts as a run of that model alone."""
    if not run_dir.is_dir():
        raise UserError(f"{run_dir}: no such run folder")
    if (run_dir / READY).is_dir():
        run_dir = run_dir / READY
    experts = {domain: str(path) for domain, path in expert_folders(run_dir).items()}
    for part in (GENERALIST,) if experts else (GENERALIST, ICL, BASE):
        if (run_dir / part).is_dir():
            experts.setdefault(GENERALIST, str(run_dir / part))
    if not experts and is_finished_model(run_dir):
        experts[GENERALIST] = str(run_dir)
    if not experts and (run_dir / IN_PROGRESS).is_dir():
        raise UserError(f"{run_dir} holds no finished model; if its training stopped, run it again")
    if not experts:
        raise UserError(f"{run_dir} holds no model: expected generalist, experts/NAME, icl or base in it")
    return RunModels(experts, str(run_dir / GATE) if (run_dir / GATE).is_dir() else None)


def find_models(named: dict[str, str], run_dir: Path | None, gate: str | None = None) -> RunModels:
    """The named models alone or, with a run folder, in the place of its own. With neither, the default run's."""
    if named and not run_dir:
        return RunModels(named, gate)
    own = run_models(run_dir or DEFAULT_RUN)
    return RunModels(own.experts | named, gate or own.gate)
