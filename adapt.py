"""The main job: train a generalist, an expert for each domain and a gate, then answer and score the dev questions.

    python adapt.py --sample --run_dir runs/sample
    python adapt.py --data_dir data --run_dir runs/robustqa
    python adapt.py --train_file contracts.csv tickets.csv --run_dir runs/mine

Run again, it skips what is finished. After a domain is added, it trains only that expert and the gate.
The rate, epochs and batch apply to the generalist and the experts.
"""

import json
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from qa_utils.cli import UserError, parse, report, run, to_flags
from qa_utils.options import (
    DEFAULT_RUN,
    GATE_THRESHOLD,
    GENERALIST,
    AnswerOptions,
    LossOptions,
    ModelOptions,
    TrainingOptions,
    WindowOptions,
)
from qa_utils.splits import DataOptions, job_domains, job_files

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Options:
    data: DataOptions
    model: ModelOptions
    windows: WindowOptions
    objective: LossOptions
    training: TrainingOptions
    sample: bool = False
    """Use the sample data that comes with the project as --data_dir."""
    gate_type: Literal["head", "classifier"] = "head"
    """head: linear, on the frozen layers. classifier: the first report's."""
    threshold: float = GATE_THRESHOLD
    """The gate's confidence under which the generalist answers."""
    routing: Literal["guarded", "threshold", "top1", "soft"] = "guarded"
    """Who answers the dev questions."""
    max_answer_words: int | None = None
    """Limit the dev answers to this many words."""


def stage(script: str, *flags: str) -> None:
    """Run a script as its command would, but in this process: each new one would import PyTorch again."""
    report(f"\n== {script}")
    own, sys.argv = sys.argv, [script, *flags]
    try:
        runpy.run_path(str(HERE / f"{script}.py"), run_name="__main__")
    finally:
        sys.argv = own


def earlier_domains(folder: Path, domains: list[str]) -> list[str]:
    """The domains of the finished model in `folder`, if others have been added since."""
    try:
        known = json.loads((folder / "config.json").read_text(encoding="utf-8"))["qa_settings"]["domains"]
    except (FileNotFoundError, ValueError, KeyError):
        return []
    return known if set(known) < set(domains) else []


def part_of(data: DataOptions, domains: list[str]) -> DataOptions:
    """The flags that read just these domains, in this order."""

    def files(split: str, given: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(file for domain in domains if given for file in job_files(data, split)[domain] if file in given)

    named = () if data.train_file and len(domains) > 1 else tuple(domains)  # several files name themselves
    train_file, validation_file = files("train", data.train_file), files("dev", data.validation_file)
    return replace(data, domain=named, train_file=train_file, validation_file=validation_file)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(Options, argv, __doc__)
    data = replace(options.data, data_dir=HERE / "sample_data") if options.sample else options.data
    training, windows = options.training, options.windows
    answering = AnswerOptions(
        options.routing,
        options.threshold,
        max_answer_words=options.max_answer_words,
        mixed_precision=training.mixed_precision,
        torch_compile=training.torch_compile,
    )
    if options.model.run_dir and options.model.output_dir:
        raise UserError("--run_dir and --output_dir both name the run folder here; give one")
    run_dir = options.model.run_dir or options.model.output_dir or DEFAULT_RUN
    in_run = ModelOptions(freeze_layers=options.model.freeze_layers, run_dir=run_dir)
    domains = sorted(job_domains(data))
    data = part_of(data, domains)
    if others := [path.name for path in run_dir.glob("experts/[!.]*") if path.is_dir() and path.name not in domains]:
        raise UserError(
            f"{run_dir} has experts for {', '.join(others)}, and the gate needs their training data too: "
            "add it, delete those experts, or choose another run folder"
        )

    kept = [] if training.overwrite_output_dir else earlier_domains(run_dir / GENERALIST, domains)
    if kept:
        report(f"The generalist stays with {', '.join(kept)}; --overwrite_output_dir would train it on all domains")
    pooled = replace(options.model, run_dir=run_dir, output_dir=run_dir / GENERALIST)
    stage("train_qa", *to_flags(part_of(data, kept or domains), pooled, windows, options.objective, training))
    for domain in domains:
        stage("train_qa", *to_flags(part_of(data, [domain]), in_run, windows, options.objective, training))

    gate_training = replace(
        training,
        learning_rate=None,
        num_train_epochs=None,
        total_train_batch_size=None,
        per_device_train_batch_size=None,
        gradient_accumulation_steps=1,
        overwrite_output_dir=training.overwrite_output_dir or bool(earlier_domains(run_dir / "gate", domains)),
    )
    gate = f"--gate_type={options.gate_type}", f"--threshold={options.threshold}"
    stage("train_gate", *gate, *to_flags(data, in_run, windows, gate_training))
    stage("run_moe", f"--run_dir={run_dir}", f"--trunk_cache_gb={training.trunk_cache_gb}", *to_flags(data, answering))
    if not training.keep_last_epoch:
        report("These dev questions also picked each model's epoch, so new ones will do a little worse.")


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
