"""The files that a prediction writes."""

import csv
import os
from pathlib import Path
from typing import Any

from qa_utils.data.examples import Example
from qa_utils.errors import UserError
from qa_utils.files import atomic_path, write_json, write_jsonl
from qa_utils.predict.grading import Graded, mistakes
from qa_utils.predict.mixture import Answer

SCORED_OUTPUTS = ("all_results.json", "mistakes.jsonl", "scores.jsonl")
OUTPUTS = ("predictions.json", "answers.jsonl", "submission.csv", *SCORED_OUTPUTS)


def check_output_folder(folder: Path, examples: list[Example]) -> None:
    """Before the work: only an earlier prediction may be replaced, and the folder must take files."""
    taken = [folder / name for name in OUTPUTS if (folder / name).exists()]
    inputs = {Path(source).resolve() for source in {example.source for example in examples}}
    for path in taken:
        if path.resolve() in inputs or not (folder / "predictions.json").exists():
            raise UserError(f"{path} is not from an earlier prediction, and would be lost; choose another --output_dir")
    parent = next(path for path in [folder, *folder.parents] if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"cannot write to {folder}: {parent} is not a writable folder")


def write_outputs(folder: Path, answers: list[Answer], graded: list[Graded], results: dict[str, Any] | None) -> None:
    for name in SCORED_OUTPUTS:  # an earlier run's must not pass for these answers'
        (folder / name).unlink(missing_ok=True)
    write_json(folder / "predictions.json", {answer.id: answer.answer for answer in answers})
    write_jsonl(folder / "answers.jsonl", (answer.to_record() for answer in answers))
    with atomic_path(folder / "submission.csv") as path, path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("Id", "Predicted"), *sorted((answer.id, answer.answer) for answer in answers)])
    if results:
        write_jsonl(folder / "mistakes.jsonl", mistakes(graded))
        write_jsonl(folder / "scores.jsonl", map(Graded.to_record, graded))
        write_json(folder / "all_results.json", results)
