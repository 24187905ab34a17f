"""Answer questions with one model or a mixture, and score the answers where gold ones exist.

    python run_moe.py --run_dir runs/default --predict_file questions.jsonl --output_dir results
    python run_moe.py --run_dir runs/default --data_dir data --split dev --output_dir results
    python run_moe.py --generalist MODEL --experts duorc=PATH race=PATH --gate PATH --predict_file questions.jsonl
    python run_moe.py --run_dir runs/default --question "Who pays for repairs?" --context "The Tenant pays for repairs."

Under `accelerate launch` the processes share the questions.
"""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from qa_utils.cli import echo, log, parse, run
from qa_utils.data.examples import Example
from qa_utils.data.hold_out import not_learned
from qa_utils.data.reader import InputRow, read_examples
from qa_utils.data.splits import DataOptions, domain_of, load_split, pool, subset
from qa_utils.data.text import is_file_name
from qa_utils.errors import UserError
from qa_utils.options import AnswerOptions, ExpertOptions, WindowOptions
from qa_utils.run_dir import DEFAULT_RUN, PREDICTIONS, RESULTS, find_models

if TYPE_CHECKING:
    from qa_utils.model.checkpoints import Settings
    from qa_utils.predict.answers import Answer
    from qa_utils.predict.grading import Graded

SHOWN_ANSWERS = 5


@dataclass(frozen=True)
class Options:
    models: ExpertOptions
    data: DataOptions
    answering: AnswerOptions
    windows: WindowOptions
    run_dir: Path | None = None
    """A run folder with a generalist, experts and a gate. Default: runs/default, unless models are named."""
    gate: str | None = None
    """The folder of a gate."""
    predict_file: tuple[str, ...] = ()
    """Files of questions. Default: a split of --data_dir."""
    split: Literal["train", "dev", "test"] = "dev"
    """The split of --data_dir to answer."""
    question: str | None = None
    """One question to answer about --context."""
    context: str | None = None
    """The text that holds the answer to --question."""
    output_dir: Path | None = None
    """Where answers and scores go. Default: RUN/results for the run's dev questions, else RUN/predictions/NAME;
    nowhere for --question."""
    trunk_cache_gb: float = 0
    """Keep the lower layers' outputs on disk, as training does, to score many models on the same questions."""


@dataclass(frozen=True)
class Prediction:
    answers: list["Answer"]
    scores: dict[str, Any] | None  # as in all_results.json; None without gold answers
    graded: list["Graded"]


def read_questions(options: Options) -> tuple[list[Example], list[tuple[list[InputRow], list[str]]]]:
    """The questions and, for each --predict_file, its rows and the ids that its questions have in it."""
    if options.question is not None or options.context is not None:
        if options.question is None or options.context is None or options.predict_file:
            raise UserError("--question and --context go together, and without --predict_file")
        if is_file_name(options.context) or os.path.isfile(options.context):  # noqa: PTH113 (pathlib raises on long text)
            raise UserError(
                f"--context takes the text itself, and {options.context!r} names a file. "
                "Give its text, or ask about files with extract.py --documents"
            )
        return [Example.asked(options.question, [options.context])], []
    data = options.data
    if not (options.predict_file or data.domain or data.train_file or data.data_dir.exists()):
        raise UserError(f"there is no folder {data.data_dir}: give --predict_file, --data_dir or --question")
    if not options.predict_file:
        return load_split(data, options.split), []
    if len(data.domain) > 1:
        raise UserError("--predict_file takes one --domain, as a name for all its files, or none")
    files, inputs = {}, []
    for file in dict.fromkeys(options.predict_file):
        rows: list[InputRow] = []
        examples = read_examples(file, data.reading, domain=next(iter(data.domain), domain_of(file)), rows=rows)
        files[file] = subset(examples, data.max_eval_samples)
        inputs.append((rows, [example.id for example in files[file]]))
    return pool(files), inputs


def output_folder(options: Options, examples: list[Example]) -> Path | None:
    """Unasked, only the run's own models on its own dev questions may replace its dev scores."""
    from qa_utils.predict.outputs import scores_other_questions

    if options.output_dir or options.question is not None:
        return options.output_dir
    run_dir = options.run_dir or DEFAULT_RUN
    is_own_dev = options.split == "dev" and not (options.predict_file or options.models.paths() or options.gate)
    if is_own_dev and not scores_other_questions(run_dir / RESULTS, examples):
        return run_dir / RESULTS
    return run_dir / PREDICTIONS / (domain_of(options.predict_file[0]) if options.predict_file else options.split)


def score_line(name: str, row: dict[str, Any]) -> str:
    return f"{name:24}{row['questions']:10}{row['exact_match']:8.2f}{row['f1']:8.2f}"


def show(examples: list[Example], answers: list["Answer"], results: dict[str, Any] | None) -> None:
    spread = max(1, len(answers) // SHOWN_ANSWERS)
    for example, answer in list(zip(examples, answers, strict=True))[::spread][:SHOWN_ANSWERS]:
        echo(f"Q: {example.question}\nA: {answer.answer or '(no answer)'}  [{answer.expert}, score {answer.score:.2f}]")
    if results:
        echo(f"\n{'domain':24}{'questions':>10}{'EM':>8}{'F1':>8}")
        for name, row in [*results["per_domain"].items(), ("all", results)]:
            echo(score_line(name, row))
            for kind in ("answerable", "unanswerable"):
                if kind in row:
                    echo(score_line(f"  {kind}", row[kind]))
        if "gate" in results:
            echo(f"The gate's likeliest domain was right for {results['gate']['accuracy']:.2f}% of the questions")
    if unknown := sum(bool(answer.nearest_domain) and not answer.domain for answer in answers):
        echo(f"{unknown:,} of the {len(answers):,} questions resembled none of the gate's domains")


def leave_out_learned(examples: list[Example], settings: Sequence["Settings"]) -> list[Example]:
    """adapt.py ends by learning the questions that it held out, and from then on they cannot score its models."""
    unseen = not_learned(examples, (key for each in settings for key in each.learned_contexts))
    if not unseen:
        raise UserError(
            "the model has learned the questions that were held out, so they cannot score it. "
            f"Their earlier scores are in the run's {RESULTS} folder; give others with --predict_file"
        )
    if len(unseen) < len(examples):
        log(f"Leaving out {len(examples) - len(unseen):,} dev questions, whose contexts the model has learned")
    return unseen


def predict(options: Options) -> Prediction:
    """Answer the questions, print some answers and the scores, and write the output files."""
    examples, inputs = read_questions(options)

    from qa_utils.predict.answered_rows import AnsweredFile
    from qa_utils.predict.grading import grade, summarize
    from qa_utils.predict.loading import load_mixture
    from qa_utils.predict.outputs import check_output_folder, write_outputs
    from qa_utils.runtime import map_in_parallel, start_processes

    state = start_processes()
    models = find_models(options.models.paths(), options.run_dir, options.gate)
    mixture = load_mixture(models, state.device, options.answering, options.windows, options.trunk_cache_gb)
    if options.question is None and not options.predict_file and options.split == "dev":
        examples = leave_out_learned(examples, [expert.settings for expert in mixture.experts.values()])
    if folder := output_folder(options, examples):
        check_output_folder(folder, examples)
    names = ", ".join(f"{name} ({path})" for name, path in models.experts.items())
    log(f"Answering with {names}" + (f" by {mixture.router.rule} routing" if len(models.experts) > 1 else ""))
    answers = list(map_in_parallel(mixture.answer, examples, "answers"))
    graded = grade(examples, answers)
    results = summarize(graded, mixture.gate.settings.domains if mixture.gate else ()) if graded else None
    if not state.is_main_process:
        return Prediction(answers, results, graded)

    if folder:
        remaining = iter(answers)  # each file takes its own in turn
        answered = [AnsweredFile(rows, {id_: next(remaining) for id_ in ids}) for rows, ids in inputs]
        write_outputs(folder, answers, graded, results, [file for file in answered if file.rows])
        log(f"Wrote {len(answers):,} answers to {folder}")
    if options.question is None:
        show(examples, answers, results)
    else:
        is_utf8 = (sys.stdout.encoding or "utf-8").lower() == "utf-8"
        echo(json.dumps(answers[0].to_record(), ensure_ascii=not is_utf8))
    return Prediction(answers, results, graded)


def main(argv: Sequence[str] | None = None) -> None:
    predict(parse(Options, argv, __doc__))


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
