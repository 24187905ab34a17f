"""A recipe's paired gain over its untuned start, on questions that picked no weights.

    python benchmarks/domains.py --data_dir DIR --files DROP.jsonl reviews.json --folders robustqa --output_dir OUT
    python benchmarks/domains.py --data_dir DIR --files DROP.jsonl --output_dir OUT --recipe="--learning_rate 1e-5"

A file is cut into 127 labels and the scored questions, with no context in both, and gets a run of its own.
A folder has train and dev splits, and gets one run for all its domains. Finished runs are not trained again.
"""

import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import adapt
import run_moe
from qa_utils.cli import from_keywords, parse, run
from qa_utils.data.examples import Example
from qa_utils.data.hold_out import context_keys
from qa_utils.data.reader import ReadOptions, read_examples
from qa_utils.data.splits import domain_of
from qa_utils.errors import UserError
from qa_utils.files import digest, write_jsonl
from qa_utils.options import DEFAULT_MODEL
from qa_utils.report.question_scores import QuestionScores
from qa_utils.report.results import read_question_scores
from qa_utils.run_dir import GENERALIST, RESULTS, expert_folders

HEADER = [
    "domain",
    "questions",
    "untuned",
    "adapted",
    "F1 gain (95%)",
    "over the generalist",
    "calibration error",
    "AUROC",
]
# The untuned model at its best on questions that all have short answers.
UNTUNED = {"null_score_diff_threshold": float("inf"), "max_answer_length": 30}


@dataclass(frozen=True)
class Options:
    data_dir: Path
    output_dir: Path
    files: tuple[str, ...] = ()
    """Labelled files in --data_dir."""
    folders: tuple[str, ...] = ()
    """Data folders in --data_dir."""
    model_name_or_path: str = DEFAULT_MODEL
    recipe: str = ""
    """More flags for adapt.py."""
    labels: int = 127
    questions: int = 700
    """To score, of each file."""
    exact: bool = False
    """Answer without shortcuts."""


def cut(path: Path, labels: int, questions: int) -> tuple[list[Example], list[Example]]:
    examples = read_examples(path, ReadOptions(skip_bad_records=True), training=True)
    keys = [digest([key]) for key in context_keys(examples)]  # hashed again, since the hold-out goes by these keys
    keyed = sorted(zip(keys, examples, strict=True), key=lambda pair: pair[0])
    train, seen = [example for _, example in keyed[:labels]], dict(keyed[:labels])
    scored = [example for key, example in keyed if key not in seen][:questions]
    if len(scored) < questions:
        raise UserError(f"{path} has only {len(scored)} questions left to score")
    return train, scored


def answer(folder: Path, **flags: object) -> QuestionScores:
    if not (folder / "scores.jsonl").exists():
        run_moe.predict(from_keywords(run_moe.Options, flags | {"output_dir": folder}))
    scores = read_question_scores(folder / "scores.jsonl")
    if scores is None:
        raise UserError(f"{folder} holds no scores")
    return scores


def rows(adapted: QuestionScores, untuned: QuestionScores, generalist: QuestionScores) -> Iterator[list[str]]:
    def means(scores: QuestionScores) -> str:
        return " / ".join(f"{mean:.1f}" for mean in scores.values.mean(0))

    domains = adapted.by_domain()
    for name, own in (domains | ({"all": adapted} if len(domains) > 1 else {})).items():
        gain, quality = own.gain_over(untuned), own.quality()
        interval = gain.interval()
        spread = "" if interval is None else f" ({interval[1][0]:+.1f} to {interval[1][1]:+.1f})"
        yield [
            name,
            str(len(own.questions)),
            means(own.shared_with(untuned)[1]),
            means(own),
            f"{gain.values[:, 1].mean():+.1f}{spread}",
            f"{own.gain_over(generalist).values[:, 1].mean():+.1f}",
            *("–" if value is None else f"{value:.3f}" for value in quality.values()),
        ]


def measure(options: Options, folder: Path, training: list[str], asked: dict[str, object]) -> list[list[str]]:
    run_dir, mode = folder / "run", "exact" if options.exact else "default"
    if not run_dir.joinpath(RESULTS).exists():
        began = time.perf_counter()
        job = ["--run_dir", str(run_dir), "--model_name_or_path", options.model_name_or_path, "--keep_last_epoch"]
        adapt.main([*job, *training, *shlex.split(options.recipe)])
        print(f"{folder.name}: adapting took {time.perf_counter() - began:.0f} s")
    asked = asked | {"exact": options.exact}
    adapted = generalist = answer(folder / mode / "adapted", run_dir=run_dir, **asked)
    untuned = answer(folder / mode / "untuned", generalist=options.model_name_or_path, **asked, **UNTUNED)
    if expert_folders(run_dir):
        generalist = answer(folder / mode / GENERALIST, generalist=run_dir / GENERALIST, **asked)
    return list(rows(adapted, untuned, generalist))


def main(argv: Sequence[str] | None = None) -> None:
    options, table = parse(Options, argv, __doc__), [HEADER, ["---"] * len(HEADER)]
    for file in options.files:
        folder = options.output_dir / domain_of(file)
        train, scored = (folder / split / f"{folder.name}.jsonl" for split in ("train", "scored"))
        for path, examples in zip(
            (train, scored), cut(options.data_dir / file, options.labels, options.questions), strict=True
        ):
            # The project's record keeps only the answers that have a span, and scoring needs all.
            write_jsonl(
                path, (each.to_record() | ({"answers": each.answers} if path == scored else {}) for each in examples)
            )
        table += measure(options, folder, ["--train_file", str(train)], {"predict_file": scored})
    for name in options.folders:
        data_dir = options.data_dir / name
        table += measure(
            options, options.output_dir / data_dir.name, ["--data_dir", str(data_dir)], {"data_dir": data_dir}
        )
    print("\n".join(f"| {' | '.join(row)} |" for row in table))


if __name__ == "__main__":
    run(main)
