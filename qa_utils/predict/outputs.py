"""The files that a prediction writes. They replace an earlier prediction's, all or none, and never anyone else's."""

import csv
import io
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from qa_utils.data.examples import Example
from qa_utils.errors import UserError
from qa_utils.files import checksum, digest, write_json, write_jsonl
from qa_utils.predict.answered_rows import AnsweredFile, write_answered_rows
from qa_utils.predict.answers import Answer
from qa_utils.predict.grading import Graded, mistakes

CHECKSUMS = ".checksums.json"  # of the files that the last prediction wrote
ROWS = "answered_rows.xlsx"
# The first two tell whose the others are, so they are the first in and the last out.
OUTPUTS = (
    CHECKSUMS,
    "answers.jsonl",
    "predictions.json",
    "submission.csv",
    ROWS,
    "mistakes.jsonl",
    "scores.jsonl",
    "all_results.json",
)


def check_output_folder(folder: Path, examples: Sequence[Example] = ()) -> None:
    """Refuse a folder that cannot take files, or where an input, an edited output or a user's file would be lost."""
    parent = next(path for path in [folder, *folder.parents] if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"cannot write to {folder}: {parent} is not a writable folder")
    inputs = {Path(source).resolve() for source in {example.source for example in examples}}
    for path in (folder / name for name in OUTPUTS):
        if os.path.lexists(path) and (path.resolve() in inputs or not _is_our_output(path)):
            raise UserError(
                f"{path} is not from an earlier prediction, or was edited since, and would be lost; "
                "move it, or choose another --output_dir"
            )


def write_outputs(
    folder: Path,
    answers: list[Answer],
    graded: list[Graded],
    results: dict[str, Any] | None,
    answered_files: Sequence[AnsweredFile] = (),
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".writing-", dir=folder) as temporary:
        new, old = Path(temporary, "new"), Path(temporary, "old")
        write_json(new / "predictions.json", {answer.id: answer.answer for answer in answers})
        write_jsonl(new / "answers.jsonl", (answer.to_record() for answer in answers))
        (new / "submission.csv").write_bytes(_submission((answer.id, answer.answer) for answer in answers))
        if answered_files:
            write_answered_rows(new / ROWS, answered_files)
        if results:
            write_jsonl(new / "mistakes.jsonl", mistakes(graded))
            write_jsonl(new / "scores.jsonl", map(Graded.to_record, graded))
            write_json(new / "all_results.json", results)
        write_json(new / CHECKSUMS, {path.name: checksum(path, sha256) for path in sorted(new.iterdir())})

        check_output_folder(folder)  # again, since the user may have edited a file while the model ran
        old.mkdir()
        # All old files leave before a new one arrives, so not even a kill mixes them. A failure moves them back.
        moves = [(folder / name, old / name) for name in reversed(OUTPUTS)]
        moves += [(new / name, folder / name) for name in OUTPUTS]
        with ExitStack() as undo:
            for source, target in moves:
                if source.exists():
                    source.replace(target)
                    undo.callback(target.replace, source)
            undo.pop_all()


def scores_other_questions(folder: Path, examples: Sequence[Example]) -> bool:
    """Whether the folder holds scores of questions that are not among these."""
    asked = {(example.id, digest([example.context])[:16]) for example in examples}
    try:
        return any((row["id"], row["context"]) not in asked for row in _read_jsonl(folder / "scores.jsonl"))
    except (OSError, ValueError, KeyError, TypeError):
        return (folder / "all_results.json").exists()


def _submission(pairs: Iterable[tuple[str, str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([("Id", "Predicted"), *sorted(pairs)])
    return text.getvalue().encode()


def _read_jsonl(path: Path) -> list[Any]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def _is_our_output(path: Path) -> bool:
    try:
        if not (path.parent / CHECKSUMS).exists():
            return _agrees_with_answers(path)
        checksums = json.loads((path.parent / CHECKSUMS).read_bytes())
        return "answers.jsonl" in checksums and (
            path.name == CHECKSUMS or checksums[path.name] == checksum(path, sha256)
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _agrees_with_answers(path: Path) -> bool:
    """Earlier versions stored no checksums. Their files have our fields, and say what answers.jsonl says."""
    records = _read_jsonl(path.with_name("answers.jsonl"))
    answers = {record["id"]: record["answer"] for record in records}
    match path.name:
        case "answers.jsonl":
            return bool(records) and all(
                "n_best" in record and len(record["answer"]) == record["end"] - record["start"] for record in records
            )
        case "predictions.json":
            return json.loads(path.read_bytes()) == answers
        case "submission.csv":
            return path.read_bytes() == _submission(answers.items())
        case "mistakes.jsonl" | "scores.jsonl":
            return all(record["id"] in answers and "f1" in record for record in _read_jsonl(path))
        case "all_results.json":
            return {"per_domain", "answered_by"} <= set(json.loads(path.read_bytes()))
    return False
