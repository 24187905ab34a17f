"""The main job: adapt a model to your labelled questions, and say what that gained.

    python adapt.py --sample --run_dir runs/sample
    python adapt.py --train_file answers.xlsx --run_dir runs/mine
    python adapt.py --data_dir data --run_dir runs/robustqa

It trains a generalist, an expert for each of several domains, and a gate. Run again, it skips what is finished.
After a domain is added, it trains only that expert and the gate.
The rate, epochs and batch apply to the generalist and the experts.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from qa_utils.cli import from_keywords, log, parse, run
from qa_utils.data.hold_out import not_learned
from qa_utils.data.splits import (
    DEFAULT_DATA_DIR,
    DataOptions,
    held_out_domains,
    job_domains,
    job_files,
    load_splits,
    reading_once,
)
from qa_utils.errors import UserError
from qa_utils.options import (
    GATE_THRESHOLD,
    AnswerOptions,
    ExpertOptions,
    LossOptions,
    ModelOptions,
    Routing,
    TrainingOptions,
    WindowOptions,
    require,
)
from qa_utils.run_dir import (
    DEFAULT_RUN,
    GATE,
    GENERALIST,
    RESULTS,
    VERDICT_FILE,
    expert_part,
    read_record,
    stored_settings,
)

if TYPE_CHECKING or not __package__:
    import run_moe
    import train_gate
    import train_qa
else:  # installed, the scripts are modules of qa_adapt
    from . import run_moe, train_gate, train_qa

if TYPE_CHECKING:
    from qa_utils.train.run_plan import Plan
    from qa_utils.train.run_update import RunUpdate

SAMPLE_DATA = Path(__file__).parent / "sample_data"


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
    routing: Routing = "guarded"
    """Who answers the dev questions."""
    max_answer_words: int | None = None
    """Limit the dev answers to this many words."""
    keep_held_out: bool = False
    """Do not learn from the held-out questions at the end, so that they can score this run again later."""

    def __post_init__(self) -> None:
        require(self, "threshold", 0, 1)
        require(self, "max_answer_words", 1)
        if self.routing == "mlp":
            raise UserError("--routing mlp needs an MLP gate, which train_gate.py trains")

    def resolved(self) -> "Options":
        """With one name for the run folder, and the data in the order of its domains."""
        if self.sample and (self.data.data_dir != DEFAULT_DATA_DIR or self.data.train_file):
            raise UserError("--sample brings its own data, so leave out --data_dir and --train_file")
        if self.model.run_dir and self.model.output_dir:
            raise UserError("--run_dir and --output_dir both name the run folder here; give one")
        data = replace(self.data, data_dir=SAMPLE_DATA) if self.sample else self.data
        model = replace(self.model, run_dir=self.run_dir, output_dir=None)
        return replace(self, data=part_of(data, sorted(job_domains(data))), model=model)

    @property
    def run_dir(self) -> Path:
        return self.model.run_dir or self.model.output_dir or DEFAULT_RUN

    @property
    def learns_held_out(self) -> bool:
        return not (self.keep_held_out or self.data.max_train_samples or self.objective.loss == "window")

    @property
    def answering(self) -> AnswerOptions:
        return AnswerOptions(
            routing=self.routing,
            threshold=self.threshold,
            max_answer_words=self.max_answer_words,
            mixed_precision=self.training.mixed_precision,
        )


@dataclass(frozen=True)
class Adaptation:
    run_dir: Path
    scores: dict[str, Any]  # on the dev questions, as in results/all_results.json
    verdict: dict[str, Any]  # against the starting model, as in results/verdict.json
    report: Path  # the HTML page


def part_of(data: DataOptions, domains: list[str]) -> DataOptions:
    """The flags that read just these domains, in this order."""

    def files(split: str, given: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(file for domain in domains if given for file in job_files(data, split)[domain] if file in given)

    named = () if data.train_file and len(domains) > 1 else tuple(domains)  # several files name themselves
    train_file, validation_file = files("train", data.train_file), files("dev", data.validation_file)
    return replace(data, domain=named, train_file=train_file, validation_file=validation_file)


def train_part(
    options: Options, part: str, domains: list[str], start: Path | str, run_dir: Path, learn_held_out: bool = False
) -> None:
    """Train one of the run's models into its place in `run_dir`."""
    data, training = part_of(options.data, domains), options.training
    model = replace(options.model, model_name_or_path=str(start), run_dir=None, output_dir=run_dir / part)
    if learn_held_out:
        training = replace(training, overwrite_output_dir=True, keep_best_epoch=False, keep_last_epoch=True)
    log(f"\n== {part}" + (": learning from the held-out questions" if learn_held_out else ""))
    if part == GATE:
        training = replace(
            training,
            learning_rate=None,
            num_train_epochs=1 if len(domains) == 1 else None,  # with one domain, it only notices unseen ones
            total_train_batch_size=None,
            per_device_train_batch_size=None,
            gradient_accumulation_steps=1,
            trained_share=None,
            overwrite_output_dir=True,  # a gate is cheap, and must match the models that it routes between
        )
        train_gate.train_gate(
            train_gate.Options(
                data=data,
                model=model,
                blended=ExpertOptions(),
                windows=options.windows,
                training=training,
                gate_type=options.gate_type,
                threshold=options.threshold,
                learn_held_out=learn_held_out,
            )
        )
        return
    # The experts share a generalist's lower layers, so from now on it trains only above them, as they do.
    is_expert = part != GENERALIST
    if learn_held_out and len(domains) > 1 and model.freeze_layers is None:
        expert = Path(start).parent / expert_part(domains[0])
        model = replace(model, freeze_layers=read_record(expert)["freeze_layers"])
    train_qa.train_span_model(
        train_qa.Options(
            data=data,
            model=model,
            windows=options.windows,
            objective=options.objective,
            training=training,
            role="expert" if is_expert else "generalist",
            learn_held_out=learn_held_out,
        )
    )


def unseen_dev(options: Options, folders: dict[str, Path]) -> tuple[int, int]:
    """How many dev questions none of these models has learned, and how many there are."""
    dev = [example for _, own in load_splits(options.data) for example in own]
    learned = [key for folder in folders.values() for key in stored_settings(folder).get("learned_contexts", [])]
    return len(not_learned(dev, learned)), len(dev)


def score_dev(options: Options, folders: dict[str, Path], output_dir: Path) -> "run_moe.Prediction":
    log("\n== dev questions")
    experts = tuple(f"{folder.name}={folder}" for part, folder in folders.items() if part not in (GENERALIST, GATE))
    return run_moe.predict(
        run_moe.Options(
            models=ExpertOptions(generalist=str(folders[GENERALIST]), experts=experts),
            gate=str(folders[GATE]),
            data=options.data,
            answering=options.answering,
            windows=WindowOptions(),
            output_dir=output_dir,
        )
    )


def update_run(options: Options, plan: "Plan", update: "RunUpdate") -> None:
    """Train the new models, judge them on dev, let them learn what was held out, and only then replace the old."""
    from qa_utils.judging import write_verdict
    from qa_utils.runtime import in_main_process
    from qa_utils.train.run_plan import starting_model

    folders = {part: (update.trial if part in plan.new else options.run_dir) / part for part in plan.domains_of}
    start = starting_model(options.model) if GENERALIST in plan.new else str(folders[GENERALIST])
    for part in plan.new:
        update.move_stopped_training(part)
        train_part(
            options, part, plan.domains_of[part], start if part == GENERALIST else folders[GENERALIST], update.trial
        )

    results = update.trial / RESULTS
    in_main_process(lambda: shutil.rmtree(results, ignore_errors=True))  # a stopped job's, perhaps of other models
    unseen, total = unseen_dev(options, folders)
    if unseen:
        span_models = [part for part in plan.new if part != GATE]
        trained_domains = {domain for part in span_models for domain in plan.domains_of[part]}
        graded = [
            each for each in score_dev(options, folders, results).graded if each.example.domain in trained_domains
        ]
        dev_picked = any(not read_record(folders[part]).get("keep_last_epoch") for part in span_models)
        write_verdict(graded, start, options.answering, options.windows, results / VERDICT_FILE, dev_picked)

    held_out = set(held_out_domains(options.data)) if options.learns_held_out else set()
    for part in plan.new:
        if not held_out.isdisjoint(plan.domains_of[part]):
            start = str(folders[GENERALIST if part == GATE else part])
            train_part(options, part, plan.domains_of[part], start, update.final, learn_held_out=True)
            folders[part] = update.final / part
    update.publish(folders, keep_results=unseen < total and GENERALIST not in plan.new)


@reading_once()
def run_adaptation(options: Options) -> Adaptation:
    """Bring the run folder up to date with the data, and print the verdict."""
    options = options.resolved()
    splits = dict(zip(job_domains(options.data), load_splits(options.data), strict=True))

    from qa_utils.judging import write_summary
    from qa_utils.predict.outputs import check_output_folder
    from qa_utils.runtime import in_main_process, start_processes
    from qa_utils.train.run_plan import LEARNED, chosen_flags, plan_run
    from qa_utils.train.run_update import RunUpdate

    start_processes()
    run_dir, results = options.run_dir, options.run_dir / RESULTS
    with RunUpdate(run_dir) as update:
        if update.is_writable:
            check_output_folder(results, [example for _, dev in splits.values() for example in dev])
        flags = chosen_flags(options.model, options.windows, options.objective, options.training)
        flags[GATE] |= {"gate_type": options.gate_type, "threshold": options.threshold}
        if options.keep_held_out:
            flags[GENERALIST][LEARNED] = flags["expert"][LEARNED] = False
        plan = in_main_process(
            lambda: plan_run(run_dir, options.data, splits, flags, options.training.overwrite_output_dir)
        )
        if plan.new and not update.is_writable:
            raise UserError(f"{run_dir} is read-only, and {', '.join(plan.new)} must be trained; copy it elsewhere")
        if plan.new:
            update_run(options, plan, update)
        else:
            log(f"{run_dir} is already trained on this data with these settings")
            folders = {part: run_dir / part for part in plan.domains_of}
            unseen, total = unseen_dev(options, folders)
            if unseen == total and update.is_writable:  # otherwise the stored scores are the only honest ones
                score_dev(options, folders, results)
        scores, verdict, report = in_main_process(lambda: write_summary(run_dir, list(splits), update.is_writable))
    return Adaptation(run_dir=run_dir, scores=scores, verdict=verdict, report=report)


def adapt(**flags: Any) -> Adaptation:
    """The main job from Python, with the script's flags as keywords: adapt(train_file="a.csv", run_dir="runs/a")."""
    return run_adaptation(from_keywords(Options, flags))


def main(argv: Sequence[str] | None = None) -> None:
    run_adaptation(parse(Options, argv, __doc__))


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
