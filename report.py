"""Turn result folders into report.md, with the tables, and report.html, with the plots and the errors too.

    python report.py --result_dirs runs/routed runs/blended --output_dir runs/report   # beside the reports' figures
    python report.py --result_dirs runs/sample --output_dir runs/sample                # a run of adapt.py
    python report.py --result_dirs runs/seed-0 runs/seed-1 --seeds --baseline runs/untuned --output_dir runs/report

The page is one file that needs no network. It quotes some of your questions and contexts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qa_utils.cli import log, parse, run
from qa_utils.errors import UserError
from qa_utils.options import require
from qa_utils.report.pages import write_pages
from qa_utils.report.precision import find_threshold
from qa_utils.report.results import read_folder, read_question_scores
from qa_utils.report.tables import scores_of, section, seeds_section


@dataclass(frozen=True)
class Options:
    result_dirs: tuple[Path, ...]
    """Output folders of a reproduction chain, of adapt.py or of run_moe.py."""
    output_dir: Path
    """Where report.md and report.html go."""
    baseline: Path | None = None
    """An output folder of run_moe.py. Each result is also given as its gain over this one, question by question."""
    seeds: bool = False
    """The folders are seeds of one job: also give their mean and standard deviation."""
    precision: float | None = None
    """Also give the score above which answers are this often right, such as 0.9."""

    def __post_init__(self) -> None:
        require(self, "precision", 0, 1)


def write_report(options: Options) -> list[Path]:
    """Write both pages, and return their paths."""
    if not options.result_dirs:
        raise UserError("--result_dirs needs at least one folder")
    folders, baseline = [read_folder(path) for path in dict.fromkeys(options.result_dirs)], None
    if options.baseline:
        path = options.baseline / "scores.jsonl"
        if not path.is_file() or not (baseline := read_question_scores(path)):
            raise UserError(f"--baseline {options.baseline}: expected run_moe.py's output for labelled questions")
        if not any(own.gain_over(baseline).questions for folder in folders for own in scores_of(folder).values()):
            raise UserError(f"--baseline {options.baseline} shares no question with the results")
    sections = [seeds_section(folders, baseline)] if options.seeds else []
    for folder in folders:
        _, notes, tables = section(folder, baseline)
        if options.precision is not None:
            for name, scores in scores_of(folder).items():
                threshold = find_threshold(scores.scores, scores.values[:, 0] == 100, options.precision)
                notes = [*notes, f"{name}: {threshold.explain()}"]
                print(notes[-1])
        sections.append((folder, notes, tables))
    return write_pages(sections, options.output_dir)


def main(argv: Sequence[str] | None = None) -> None:
    for path in write_report(parse(Options, argv, __doc__)):
        log(f"Wrote {path}")


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
