"""The score above which answers reach a wanted precision, and how surely labelled questions show that."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qa_utils.errors import UserError
from qa_utils.report.results import read_question_scores
from qa_utils.run_dir import RESULTS

Z = 1.96  # for 95% intervals
FEWEST_ACCEPTED = 5  # fewer right answers in a row are luck


@dataclass(frozen=True)
class Threshold:
    precision: float  # as wanted
    score: float  # infinite if no score reaches that precision
    questions: int
    accepted: int  # of the questions, those with at least that score
    right: int  # of the accepted, those that are exact

    def explain(self) -> str:
        wanted = f"{100 * self.precision:g}%"
        if not self.accepted:
            return f"No score is {wanted} right on the {self.questions:,} labelled questions, so review every answer."
        low, high = wilson_interval(self.right, self.accepted)
        fewest, most = wilson_interval(self.accepted, self.questions)
        shown = math.floor(1000 * self.score) / 1000  # rounded up, it would leave out the last answer
        text = (
            f"For {wanted} precision, accept scores of {shown:.3f} or more. Of {self.questions:,} labelled "
            f"questions, {self.accepted / self.questions:.0%} pass (95% interval: {fewest:.0%} to {most:.0%}), and "
            f"{self.right / self.accepted:.0%} of those are right ({low:.0%} to {high:.0%})."
        )
        if low < self.precision:
            text += f" These are too few labels to promise {wanted}: spot-check what passes."
        return text


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    centre = (successes + Z**2 / 2) / (trials + Z**2)
    margin = Z * math.sqrt(successes * (trials - successes) / trials + Z**2 / 4) / (trials + Z**2)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def find_threshold(scores: np.ndarray, is_right: np.ndarray, precision: float) -> Threshold:
    """The lowest score at which the labels prove the precision.

    Where they are too few for that, it is the lowest at which both they and the scores themselves expect it.
    """
    order = np.argsort(-scores, kind="stable")
    scores, right = scores[order], np.cumsum(is_right[order]).tolist()
    mean_scores = np.cumsum(scores) / np.arange(1, len(scores) + 1)
    is_cut = np.append(scores[1:] < scores[:-1], True)  # a threshold cannot part equal scores
    counts = [count for count in range(FEWEST_ACCEPTED, len(scores) + 1) if is_cut[count - 1]]
    proven = [count for count in counts if wilson_interval(right[count - 1], count)[0] >= precision]
    expected = [count for count in counts if min(right[count - 1] / count, mean_scores[count - 1]) >= precision]
    accepted = max(proven or expected, default=0)
    return Threshold(
        precision=precision,
        score=float(scores[accepted - 1]) if accepted else math.inf,
        questions=len(scores),
        accepted=accepted,
        right=right[accepted - 1] if accepted else 0,
    )


def run_threshold(run_dir: Path | None, precision: float) -> Threshold:
    """From the dev questions that judged a run, now or before a domain was added."""
    paths = sorted(run_dir.glob(f"{RESULTS}/**/scores.jsonl"), key=lambda path: len(path.parts)) if run_dir else []
    parts = [scores for scores in map(read_question_scores, paths) if scores]
    if not parts:
        raise UserError("--precision needs labelled answers to go by: give a --run_dir that adapt.py wrote")
    seen: set[str] = set()
    latest = []
    for scores in parts:
        latest += [own for domain, own in scores.by_domain().items() if domain not in seen]
        seen.update(scores.by_domain())
    is_right = np.concatenate([own.values[:, 0] == 100 for own in latest])
    return find_threshold(np.concatenate([own.scores for own in latest]), is_right, precision)
