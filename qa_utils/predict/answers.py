"""From the blended logits of one question to its answer: the span, whether to abstain, and the score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qa_utils.data.windows import Question
from qa_utils.model.checkpoints import Settings
from qa_utils.options import AnswerOptions
from qa_utils.predict.calibration import UNCALIBRATED, UNCALIBRATED_CELL, abstains, evidence, scored_words, sigmoid
from qa_utils.predict.decoding import (
    ScoredSpan,
    SpanScores,
    best_spans,
    length_scores,
    list_answers,
    null_logit,
    probability_of,
)

NO_ANSWER = ScoredSpan("", 0, 0, 0.0)
# How far, in logits, a list's further answers may trail its best. Only a sheet teaches a model to keep lists close.
LIST_GAP, UNTAUGHT_LIST_GAP = 4.0, 1.0
CELL_ANSWER_LIMIT = 768  # tokens: a clause of several hundred words


@dataclass(frozen=True)
class Answer:
    """`context[start:end]` is always `answer`, which is empty when there is none."""

    id: str
    answer: str
    start: int
    end: int
    score: float  # the probability that the answer is exact
    expert: str  # who answered; in a blend, who weighed most
    domain: str | None = None  # the gate's choice; None if it recognises no domain
    nearest_domain: str | None = None  # the likeliest, recognised or not
    gate_confidence: float | None = None
    logit: float | None = None  # the highest start + end logit of any span
    null_margin: float | None = None  # how far "no answer" led the best span, for a model that can abstain
    n_best: list[ScoredSpan] = field(default_factory=list)
    listed: list[ScoredSpan] = field(default_factory=list)  # for a cell: all its answers, best first; empty for none

    def to_record(self) -> dict[str, Any]:
        record = {name: value for name, value in vars(self).items() if name != "listed"}
        return record | {"n_best": [span._asdict() for span in self.n_best]}


def decode(
    question: Question,
    logits: Sequence[np.ndarray],
    weights: dict[str, float],
    settings: Sequence[Settings],
    options: AnswerOptions,
) -> Answer:
    """`logits` holds (experts, tokens, 2) for each window. `weights` and `settings` follow the experts' order."""
    example, expert = question.example, max(weights, key=weights.__getitem__)
    mix = np.array(list(weights.values()), np.float32)
    limit = round(float(mix @ [each.max_answer_length for each in settings]))
    limit = options.max_answer_length or max(limit, CELL_ANSWER_LIMIT if example.is_cell else 0)
    limit = min(limit, max(1, len(question.offsets)))
    prior = options.length_prior * mix @ [length_scores(each.answer_lengths, limit) for each in settings]

    def blend(mix: np.ndarray) -> tuple[SpanScores, float]:
        blended = [np.einsum("e,etk->tk", mix / mix.sum(), window_logits) for window_logits in logits]
        scores = SpanScores(question, blended, prior.astype(np.float32), options.max_answer_words)
        return scores, null_logit(blended) - scores.best_logit

    scores, margin = blend(mix)
    n_best = best_spans(scores, options.n_best_size)
    if not n_best:
        return Answer(id=example.id, answer="", start=0, end=0, score=0.0, expert=expert)

    # Only experts that can abstain have a say in it, and only if they carry half of the weight.
    forced = options.null_score_diff_threshold
    thresholds = [forced if each.null_threshold is None else each.null_threshold for each in settings]
    abstaining_mix = mix * [threshold is not None for threshold in thresholds]
    can_abstain, margin_over_threshold, is_abstaining = abstaining_mix.sum() >= 0.5, 0.0, False
    if can_abstain:
        if None in thresholds:
            _, margin = blend(abstaining_mix)
        threshold = float(np.average([each or 0 for each in thresholds], weights=abstaining_mix))
        margin_over_threshold = float(np.clip(margin - threshold, -1e4, 1e4))  # a threshold may be infinite
        is_abstaining = abstains(margin, threshold if forced is None else forced)

    listed = n_best[:1]
    if example.is_cell:
        gap = LIST_GAP if any(each.has_selector for each in settings) else UNTAUGHT_LIST_GAP
        listed = list_answers(scores, floor=next(scores.ranked()).score - gap)
        n_best = [
            listed[0],
            *(span for span in n_best if span.answer != listed[0].answer and span.score <= listed[0].score),
        ]
    words = scored_words(listed[0].answer, example.is_cell)
    features = evidence(probability_of(listed, scores), scores.best_logit, margin_over_threshold, is_abstaining, words)
    unfitted = UNCALIBRATED_CELL if example.is_cell else UNCALIBRATED
    score = float(sigmoid(mix @ [each.calibration or unfitted for each in settings] @ features))
    n_best = rescale_n_best(score, n_best, is_abstaining)
    return Answer(
        id=example.id,
        answer=n_best[0].answer,
        start=n_best[0].start,
        end=n_best[0].end,
        score=score,
        expert=expert,
        logit=scores.best_logit,
        null_margin=margin if can_abstain else None,
        n_best=n_best[: options.n_best_size],
        listed=[] if is_abstaining else rescale_list(score, listed),
    )


def rescale_n_best(score: float, spans: list[ScoredSpan], is_abstaining: bool) -> list[ScoredSpan]:
    """Give the answer its score. The other spans keep their ratios, stay under it, and share at most the rest."""
    first, *others = [NO_ANSWER, *spans] if is_abstaining else spans
    scale = min((1 - score) / max(1 - first.score, 1e-6), score / spans[0].score)
    return [first._replace(score=score), *(span._replace(score=span.score * scale) for span in others)]


def rescale_list(score: float, spans: list[ScoredSpan]) -> list[ScoredSpan]:
    """A list's answers can all be right, so their scores need not share anything. They only keep their order."""
    return [span._replace(score=score * math.sqrt(span.score / spans[0].score)) for span in spans]
