"""Read what run_moe.py and the trainers left in a folder, into summaries and each question's scores."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from qa_utils.errors import UserError
from qa_utils.files import digest
from qa_utils.metrics import answer_words
from qa_utils.report.question_scores import QuestionScores
from qa_utils.run_dir import (
    GENERALIST,
    HISTORY,
    IN_PROGRESS,
    READY,
    RECORD,
    SCORES,
)

BINS = 20
CURVE_POINTS = 100
SHOWN_MISTAKES = 5  # of each kind
LONGEST_TEXT = 300
KINDS = {
    "too long": "The answer holds a gold answer and more, or overlaps a shorter one.",
    "too short": "The answer is a part of a gold answer, or overlaps a longer one.",
    "wrong place": "The answer comes from another part of the context.",
    "wrong expert": "The gate gave the question to another domain's expert, whatever else went wrong.",
    "no answer given": "The model abstained, but the context has an answer.",
    "no answer expected": "The model answered, but the context has no answer.",
}
Record = dict[str, Any]


@dataclass(frozen=True)
class Score:
    questions: int
    exact_match: float
    f1: float

    @classmethod
    def of(cls, scores: Record) -> "Score":
        return cls(int(scores["questions"]), float(scores["exact_match"]), float(scores["f1"]))


@dataclass
class Result:
    """One output folder of run_moe.py. Without gold answers it has only the confidences."""

    overall: Score | None = None
    per_domain: dict[str, Score] = field(default_factory=dict)
    question_scores: QuestionScores | None = None
    gate_accuracy: float | None = None
    confusion: dict[str, dict[str, int]] = field(default_factory=dict)
    confidences: Counter[int] = field(default_factory=Counter)  # questions in each bin
    to_generalist: Counter[int] = field(default_factory=Counter)  # those of them that the generalist answered
    mistakes: Counter[str] = field(default_factory=Counter)
    shown: dict[str, list[Record]] = field(default_factory=lambda: defaultdict(list))

    def add_answer(self, answer: Record) -> None:
        if answer["gate_confidence"] is not None:
            bin_index = min(int(answer["gate_confidence"] * BINS), BINS - 1)
            self.confidences[bin_index] += 1
            self.to_generalist[bin_index] += answer["expert"] == GENERALIST

    def add_mistake(self, mistake: Record) -> None:
        kind = mistake_kind(mistake, self.confusion)
        self.mistakes[kind] += 1
        # Keep the lowest hashes of the ids: a random sample that tends to show the same questions for every model.
        shown, rank = self.shown[kind], digest([mistake["id"]])
        if len(shown) < SHOWN_MISTAKES or rank < shown[-1]["rank"]:
            texts = {key: clip(str(mistake[key] or "")) for key in ("id", "question", "true_domain", "expert")}
            golds = [clip(text) for text in list(dict.fromkeys(mistake["answers"]))[:3]]
            answer = clip(mistake["predicted"]["excerpt"][1]) if "predicted" in mistake else ""
            shown.append({"rank": rank, **texts, "answer": answer, "golds": golds, "passages": passages(mistake)})
            shown[:] = sorted(shown, key=lambda each: each["rank"])[:SHOWN_MISTAKES]


@dataclass(frozen=True)
class Training:
    losses: list[tuple[int, float]]  # (step, mean loss since the point before)
    metric: str
    scores: list[tuple[int, float]]  # (epoch, dev score)
    kept_epoch: int
    learning_rate: float
    batch: int


@dataclass(frozen=True)
class Folder:
    """The results and trained models under one folder, by their relative paths."""

    name: str
    results: dict[str, Result]
    trainings: dict[str, Training]
    seconds: dict[str, int]  # the training time of each model of a reproduction chain


def clip(text: str) -> str:
    half = LONGEST_TEXT // 2
    return text if len(text) <= LONGEST_TEXT else f"{text[:half]} … {text[-half:]}"


def mistake_kind(mistake: Record, gate_domains: dict[str, Any]) -> str:
    true_domain, predicted, gold = mistake["true_domain"], mistake.get("predicted"), mistake.get("gold")
    if true_domain in gate_domains and mistake["expert"] not in (true_domain, GENERALIST):
        return "wrong expert"
    if not predicted:
        return "no answer given"
    if not mistake["answers"]:
        return "no answer expected"
    # Compare words before offsets, as the metric does: an answer may occur in more places than were labelled.
    answer, *golds = (f" {' '.join(answer_words(text))} " for text in [predicted["excerpt"][1], *mistake["answers"]])
    if any(text in answer for text in golds):
        return "too long"
    if any(answer in text for text in golds):
        return "too short"
    if not gold or predicted["end"] <= gold["start"] or gold["end"] <= predicted["start"]:
        return "wrong place"
    return "too long" if predicted["end"] - predicted["start"] > gold["end"] - gold["start"] else "too short"


def passages(mistake: Record) -> list[list[tuple[str, str]]]:
    """The text around the predicted and the gold span, as (highlight classes, text) pieces.

    Both spans share one passage if they are close enough.
    """
    spans = {name: mistake[name] for name in ("predicted", "gold") if name in mistake}
    found = []
    for span in spans.values():
        text, first = "".join(span["excerpt"]), span["start"] - len(span["excerpt"][0])
        places = {name: (each["start"] - first, each["end"] - first) for name, each in spans.items()}
        inside = {name: (start, end) for name, (start, end) in places.items() if start >= 0 and end <= len(text)}
        pieces = [
            (" ".join(name for name, (start, end) in inside.items() if start <= left < end), clip(text[left:right]))
            for left, right in pairwise(sorted({0, len(text)}.union(*inside.values())))
        ]
        if len(inside) == len(spans):
            return [pieces]
        found.append(pieces)
    return found


@contextmanager
def errors_naming(where: object) -> Iterator[None]:
    """Turn the errors that a malformed file causes into a UserError that says where it is."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{where} is damaged, or was written by another program: {cause}") from error


@contextmanager
def opened_json(path: Path) -> Iterator[Record]:
    with errors_naming(path):
        yield json.loads(path.read_bytes())


def for_each_line(path: Path, use: Callable[[Record], None]) -> None:
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            with errors_naming(f"{path}, line {number}"):
                use(json.loads(line))


def read_result(folder: Path) -> Result:
    result = Result()
    if (folder / SCORES).exists():
        with opened_json(folder / SCORES) as scores:
            result.overall = Score.of(scores)
            result.per_domain = {domain: Score.of(each) for domain, each in scores["per_domain"].items()}
            if "gate" in scores:
                matrix, result.gate_accuracy = scores["gate"]["confusion_matrix"], float(scores["gate"]["accuracy"])
                result.confusion = {row: {column: int(matrix[row][column]) for column in matrix} for row in matrix}
    for_each_line(folder / "answers.jsonl", result.add_answer)
    if (folder / "mistakes.jsonl").exists():
        for_each_line(folder / "mistakes.jsonl", result.add_mistake)
    if (folder / "scores.jsonl").exists():
        result.question_scores = read_question_scores(folder / "scores.jsonl")
    return result


def read_question_scores(path: Path) -> QuestionScores | None:
    questions, domains, values = [], [], []

    def add(row: Record) -> None:
        questions.append((str(row["id"]), str(row["context"])))
        domains.append(str(row["domain"]))
        values.append([float(row[key]) for key in ("exact_match", "f1", "score")])
        if not all(0 <= value <= 1 for value in values[-1]):
            raise ValueError("its figures must lie between 0 and 1")

    for_each_line(path, add)
    if not values:
        return None
    table = np.array(values)
    return QuestionScores(questions=questions, domains=np.array(domains), values=100 * table[:, :2], scores=table[:, 2])


def read_training(folder: Path) -> Training:
    with opened_json(folder / HISTORY) as history:
        steps = len(history["losses"])
        edges = sorted({steps * point // CURVE_POINTS for point in range(CURVE_POINTS + 1)})
        losses = [(end, fmean(history["losses"][start:end])) for start, end in pairwise(edges)]
        key, metric = ("f1", "F1") if "f1" in history["epochs"][-1] else ("accuracy", "accuracy")
        scores = [(int(epoch["epoch"]), float(epoch[key])) for epoch in history["epochs"] if key in epoch]
    with opened_json(folder / SCORES) as best:
        kept_epoch = int(best["epoch"])
    with opened_json(folder / RECORD) as settings:
        return Training(losses, metric, scores, kept_epoch, float(settings["learning_rate"]), int(settings["batch"]))


def _is_unfinished(path: Path) -> bool:
    return IN_PROGRESS in path.parts or READY in path.parts


def read_folder(root: Path) -> Folder:
    if not root.is_dir():
        raise UserError(f"{root}: no such folder")

    def folders_with(name: str) -> dict[str, Path]:
        folders = sorted(path.parent for path in root.rglob(name) if not _is_unfinished(path.relative_to(root)))
        return {path.relative_to(root).as_posix() if path != root else root.resolve().name: path for path in folders}

    results = {name: read_result(path) for name, path in folders_with("answers.jsonl").items()}
    finished = folders_with(HISTORY)
    if not results and not finished:
        raise UserError(f"{root} holds neither answers of run_moe.py (answers.jsonl) nor a finished training run")
    seconds = {}
    for name in finished:
        if (stamp := root / "stamps" / name).is_file() and not stamp.read_bytes().endswith(b"not timed\n"):
            with errors_naming(stamp):
                seconds[name] = int(stamp.read_bytes().split()[-2])
    return Folder(str(root), results, {name: read_training(path) for name, path in finished.items()}, seconds)
