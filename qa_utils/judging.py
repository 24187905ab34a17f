"""The end of the main job: the starting model answers the same questions, and the verdict is written and shown."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import PartialState

from qa_utils.cli import echo, log
from qa_utils.data.examples import Example
from qa_utils.errors import UserError
from qa_utils.files import write_json
from qa_utils.model.checkpoints import load_checkpoint
from qa_utils.options import AnswerOptions, WindowOptions
from qa_utils.predict.calibration import abstains, fit_null_threshold
from qa_utils.predict.grading import Graded, grade
from qa_utils.predict.loading import load_mixture
from qa_utils.report.pages import PAGE_FILE, write_pages
from qa_utils.report.results import read_folder
from qa_utils.report.tables import section
from qa_utils.report.verdict import explain, judge
from qa_utils.run_dir import GENERALIST, RESULTS, SCORES, VERDICT_FILE, RunModels, read_record
from qa_utils.runtime import in_main_process, map_in_parallel


def write_verdict(
    adapted: Sequence[Graded], start: str, options: AnswerOptions, windows: WindowOptions, path: Path, dev_picked: bool
) -> None:
    # A bare encoder cannot answer, so there is nothing to compare with.
    if adapted and not load_checkpoint(start, windows, train_as="span").has_new_head:
        untuned = _answer_at_its_best(start, [each.example for each in adapted], options, windows)
        verdict = judge(adapted, untuned, start) | {"dev_picked_epochs": dev_picked}
        in_main_process(lambda: write_json(path, verdict))


def _answer_at_its_best(
    model: str, examples: list[Example], options: AnswerOptions, windows: WindowOptions
) -> list[Graded]:
    """Its threshold is fitted on these questions. If all have an answer, it always gives one."""
    # The adapted model knows how long answers are. Without a limit, this one would lose F1 to long guesses.
    longest = max((len(text) for example in examples for text in example.answers or ()), default=0)
    limit = max(30, longest // 3)  # tokens, from characters
    options = replace(options, routing=None, null_score_diff_threshold=math.inf, max_answer_length=limit)
    mixture = load_mixture(RunModels({GENERALIST: model}), PartialState().device, options, windows)
    answers = list(map_in_parallel(mixture.answer, examples, "starting model"))
    golds, margins = [example.answers or () for example in examples], [answer.null_margin or 0.0 for answer in answers]
    if not all(golds):
        threshold = fit_null_threshold([answer.answer for answer in answers], margins, golds)
        answers = [
            replace(answer, answer="") if abstains(margin, threshold) else answer
            for answer, margin in zip(answers, margins, strict=True)
        ]
    return grade(examples, answers)


def write_summary(
    run_dir: Path, domains: Sequence[str], is_writable: bool
) -> tuple[dict[str, Any], dict[str, Any], Path]:
    """Print the stored verdict, and write the report if the run allows. Returns the scores, verdict and page."""
    results = run_dir / RESULTS
    scores, verdict = _stored(results, SCORES), _stored(results, VERDICT_FILE)
    if not set(verdict.get("per_domain", ())) <= set(domains):  # it judged a domain that has been removed since
        verdict = {}
    lines = list(explain(verdict)) if verdict else []
    if is_writable:
        folder, notes, tables = section(read_folder(run_dir), baseline=None)
        write_pages([(folder, [*lines, *notes], tables)], results)
    page = results / PAGE_FILE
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
