"""The main job: train a generalist, an expert for each domain and a gate, then answer and score the dev questions.

    python adapt.py --sample --run_dir runs/sample
    python adapt.py --data_dir data --run_dir runs/robustqa
    python adapt.py --train_file contracts.csv tickets.csv --run_dir runs/mine

Run again, it skips what is finished. After a domain is added, it trains only that expert and the gate.
The rate, epochs and batch apply to the generalist and the experts.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from qa_utils.cli import from_keywords, log, parse, run
from qa_utils.data.splits import DEFAULT_DATA_DIR, DataOptions, job_domains, job_files
from qa_utils.errors import UserError
from qa_utils.options import (
    GATE_THRESHOLD,
    AnswerOptions,
    ExpertOptions,
    LossOptions,
    ModelOptions,
    TrainingOptions,
    WindowOptions,
)
from qa_utils.run_dir import DEFAULT_RUN, GATE, GENERALIST, expert_folders

if TYPE_CHECKING or not __package__:
    import run_moe
    import train_gate
    import train_qa
else:  # installed, the scripts are modules of qa_adapt
    from . import run_moe, train_gate, train_qa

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


def run_adaptation(options: Options) -> run_moe.Prediction:
    if (options.sample and options.data.data_dir != DEFAULT_DATA_DIR) or (options.sample and options.data.train_file):
        raise UserError("--sample brings its own data, so leave out --data_dir and --train_file")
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
    if others := expert_folders(run_dir).keys() - domains:
        raise UserError(
            f"{run_dir} has experts for {', '.join(others)}, and the gate needs their training data too: "
            "add it, delete those experts, or choose another run folder"
        )

    kept = [] if training.overwrite_output_dir else earlier_domains(run_dir / GENERALIST, domains)
    if kept:
        log(f"The generalist stays with {', '.join(kept)}; --overwrite_output_dir would train it on all domains")
    pooled = replace(options.model, run_dir=run_dir, output_dir=None)
    train_qa.train_span_model(
        train_qa.Options(part_of(data, kept or domains), pooled, windows, options.objective, training, "generalist")
    )
    for domain in domains:
        train_qa.train_span_model(
            train_qa.Options(part_of(data, [domain]), in_run, windows, options.objective, training, "expert")
        )

    gate_training = replace(
        training,
        learning_rate=None,
        num_train_epochs=None,
        total_train_batch_size=None,
        per_device_train_batch_size=None,
        gradient_accumulation_steps=1,
        overwrite_output_dir=training.overwrite_output_dir or bool(earlier_domains(run_dir / GATE, domains)),
    )
    train_gate.train_gate(
        train_gate.Options(data, in_run, ExpertOptions(), windows, gate_training, options.gate_type, options.threshold)
    )
    return run_moe.predict(
        run_moe.Options(
            ExpertOptions(), data, answering, WindowOptions(), run_dir, trunk_cache_gb=training.trunk_cache_gb
        )
    )


def adapt(**flags: Any) -> run_moe.Prediction:
    """The main job from Python, with the script's flags as keywords."""
    return run_adaptation(from_keywords(Options, flags))


def main(argv: Sequence[str] | None = None) -> None:
    run_adaptation(parse(Options, argv, __doc__))


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
