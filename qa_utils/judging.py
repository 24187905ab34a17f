"""The end of the main job: the starting model answers the same questions, and the verdict is written and shown."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import PartialState

from qa_utils.cli import echo, log
from qa_utils.errors import UserError
from qa_utils.files import write_json
from qa_utils.model.checkpoints import load_checkpoint
from qa_utils.options import AnswerOptions, WindowOptions
from qa_utils.predict.grading import Graded, grade
from qa_utils.predict.loading import load_mixture
from qa_utils.report.pages import write_pages
from qa_utils.report.results import read_folder
from qa_utils.report.tables import section
from qa_utils.report.verdict import VERDICT_FILE, explain, judge
from qa_utils.run_dir import GENERALIST, RESULTS, RunModels, read_record
from qa_utils.runtime import in_main_process, map_in_parallel


def write_verdict(
    adapted: Sequence[Graded], start: str, options: AnswerOptions, windows: WindowOptions, path: Path
) -> None:
    examples, verdict = [each.example for each in adapted], {}
    # A bare encoder cannot answer, so there is nothing to compare with.
    if examples and not load_checkpoint(start, windows, train_as="span").has_new_head:
        # The starting model at its best: it does not abstain if every question has an answer.
        threshold = math.inf if all(example.answers for example in examples) else None
        options = replace(options, routing=None, null_score_diff_threshold=threshold)
        mixture = load_mixture(RunModels({GENERALIST: start}), PartialState().device, options, windows)
        untuned = grade(examples, list(map_in_parallel(mixture.answer, examples, "starting model")))
        verdict = judge(adapted, untuned, start)
    in_main_process(lambda: write_json(path, verdict))


def write_summary(run_dir: Path) -> tuple[dict[str, Any], dict[str, Any], Path]:
    """Print the stored verdict, and write the report. Returns the scores, the verdict and the page."""
    results = run_dir / RESULTS
    scores, verdict = _stored(results, "all_results.json"), _stored(results, VERDICT_FILE)
    lines = list(explain(verdict)) if verdict else []
    folder, notes, tables = section(read_folder(run_dir), baseline=None)
    *_, page = write_pages([(folder, [*lines, *notes], tables)], results)
    if lines:
        echo("\nVerdict\n" + "\n".join(lines))
    log(f"\nThe run is in {run_dir}, and its report in {page}")
    return scores, verdict, page


def _stored(folder: Path, name: str) -> dict[str, Any]:
    try:
        return read_record(folder, name)
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise UserError(f"{folder / name} is damaged ({error}); delete it") from error
