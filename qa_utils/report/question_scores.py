"""Each question's scores, and what follows from them: intervals, paired gains and the spread of seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qa_utils.metrics import bootstrap, reliability, score_quality

COVERAGE_POINTS = 50


@dataclass(frozen=True)
class QuestionScores:
    """A row for each labelled question."""

    questions: list[tuple[str, str]]  # id and context checksum; the id alone may repeat in another file
    domains: np.ndarray
    values: np.ndarray  # (questions, 2): EM and F1, from 0 to 100
    scores: np.ndarray  # the model's confidence in each answer, from 0 to 1

    def rows(self, chosen: Sequence[int]) -> "QuestionScores":
        return QuestionScores(
            [self.questions[index] for index in chosen], self.domains[chosen], self.values[chosen], self.scores[chosen]
        )

    def by_domain(self) -> dict[str, "QuestionScores"]:
        names = dict.fromkeys(self.domains.tolist())
        return {name: self.rows(np.flatnonzero(self.domains == name).tolist()) for name in names}

    def shared_with(self, other: "QuestionScores") -> tuple["QuestionScores", "QuestionScores"]:
        """Both sides' rows for the questions that both have, in one order."""
        other_indices = {question: index for index, question in enumerate(other.questions)}
        mine = [index for index, question in enumerate(self.questions) if question in other_indices]
        return self.rows(mine), other.rows([other_indices[self.questions[index]] for index in mine])

    def gain_over(self, other: "QuestionScores") -> "QuestionScores":
        mine, theirs = self.shared_with(other)
        return replace(mine, values=mine.values - theirs.values)

    def interval(self) -> np.ndarray | None:
        return bootstrap(self.values, [context for _, context in self.questions])

    def reliability(self) -> list[tuple[float, float, int]]:
        return reliability(self.scores.tolist(), (self.values[:, 0] / 100).tolist())

    def quality(self) -> dict[str, float | None]:
        return score_quality(self.scores.tolist(), (self.values[:, 0] / 100).tolist())

    def coverage(self) -> list[tuple[int, float]]:
        """EM on the most confident answers, by the percentage of the questions that they cover."""
        running = np.cumsum(self.values[np.argsort(-self.scores, kind="stable"), 0])
        counts = np.unique(np.ceil(np.arange(1, COVERAGE_POINTS + 1) / COVERAGE_POINTS * len(running)).astype(int))
        return [(round(100 * count / len(running)), float(running[count - 1] / count)) for count in counts.tolist()]


def mean_of_seeds(seeds: Sequence[QuestionScores]) -> tuple[QuestionScores, np.ndarray] | None:
    """Each question's mean, and the standard deviation of the seeds' EM and F1. None if their questions differ."""
    first = seeds[0]
    if any(set(seed.questions) != set(first.questions) for seed in seeds):
        return None
    values = np.array([first.shared_with(seed)[1].values for seed in seeds])
    return replace(first, values=values.mean(0)), values.mean(1).std(0, ddof=1)
