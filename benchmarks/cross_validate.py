"""Score a recipe on the training questions alone, by cross-validation over whole contexts.

    python benchmarks/cross_validate.py --data_dir data --output_dir runs/cv-default
    python benchmarks/cross_validate.py --data_dir data --output_dir runs/cv-slow --recipe="--learning_rate 2e-5"
    python report.py --result_dirs runs/cv-slow/pooled --baseline runs/cv-default/pooled --output_dir runs/cv-report

The held-out fold picks no weights. It does fit the score, and the threshold for "no answer" if there is one.
Augmented copies are left out, and the gold answers are the labelled spans.
"""

import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.harness import REPO
from qa_utils.cli import parse, run
from qa_utils.data.examples import COPY_MARK, Example
from qa_utils.data.reader import ReadOptions, read_examples
from qa_utils.data.splits import DataOptions, context_keys, job_files
from qa_utils.errors import UserError
from qa_utils.files import write_json, write_jsonl
from qa_utils.options import require
from qa_utils.report.question_scores import QuestionScores
from qa_utils.report.results import read_question_scores


@dataclass(frozen=True)
class Options:
    data_dir: Path
    output_dir: Path
    reading: ReadOptions
    folds: int = 2
    recipe: str = ""
    """Training and answering flags for adapt.py."""

    def __post_init__(self) -> None:
        require(self, "folds", 2)


def cut(examples: Sequence[Example], count: int) -> list[list[Example]]:
    """Folds of about equal size, with no context in two."""
    groups = defaultdict(list)
    for key, example in zip(context_keys(examples), examples, strict=True):
        groups[key].append(example)
    if len(groups) < count:
        raise UserError(f"{examples[0].source} has {len(groups)} context(s), too few for {count} folds")
    folds: list[list[Example]] = [[] for _ in range(count)]
    for key in sorted(groups, key=lambda key: (-len(groups[key]), key)):
        min(folds, key=len).extend(groups[key])
    return folds


def pool(results: Sequence[Path], pooled: Path) -> None:
    """Join the folds' results into one folder that report.py reads."""
    pooled.mkdir(exist_ok=True)
    for name in ("answers.jsonl", "scores.jsonl"):
        (pooled / name).write_bytes(b"".join((folder / name).read_bytes() for folder in results))

    def means(marks: QuestionScores) -> dict[str, object]:
        exact, f1 = marks.values.mean(0).tolist()
        return {"exact_match": exact, "f1": f1, "questions": len(marks.values)}

    if marks := read_question_scores(pooled / "scores.jsonl"):
        per_domain = {domain: means(own) for domain, own in marks.by_domain().items()}
        write_json(pooled / "all_results.json", means(marks) | {"per_domain": per_domain})


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(Options, argv, __doc__)
    folders = [options.output_dir / f"fold-{number}" for number in range(options.folds)]
    try:
        recipe = shlex.split(options.recipe)
    except ValueError as error:
        raise UserError(f"--recipe: {error}") from error
    for folder in folders:  # an earlier run may have had other domains
        shutil.rmtree(folder / "data", ignore_errors=True)
    for domain, (file,) in job_files(DataOptions(options.data_dir), "train").items():
        questions = read_examples(file, options.reading, training=True)
        folds = cut([each for each in questions if COPY_MARK not in each.id], options.folds)
        for folder, dev in zip(folders, folds, strict=True):
            train = [example for fold in folds if fold is not dev for example in fold]
            for split, examples in (("train", train), ("dev", dev)):
                write_jsonl(folder / f"data/{split}/{domain}.jsonl", map(Example.to_record, examples))
    for folder in folders:
        job = ["--data_dir", str(folder / "data"), "--run_dir", str(folder), "--keep_last_epoch"]
        if subprocess.call([sys.executable, REPO / "adapt.py", *job, *recipe]):
            raise UserError(f"adapt.py failed on {folder}")
    pool([folder / "results" for folder in folders], options.output_dir / "pooled")


if __name__ == "__main__":
    run(main)
