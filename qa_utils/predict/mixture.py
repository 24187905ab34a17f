"""Answering: a gate weighs the experts for each question, and the weighted logits are decoded once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch

from qa_utils.data.examples import Example
from qa_utils.data.windows import Question, Window, Windower, chunks
from qa_utils.errors import UserError
from qa_utils.model.batches import batches, pack_tokens
from qa_utils.model.checkpoints import Settings
from qa_utils.model.encoder import Network
from qa_utils.model.gate import Gate, GatePrediction
from qa_utils.options import AnswerOptions
from qa_utils.predict.calibration import UNCALIBRATED, evidence, sigmoid
from qa_utils.predict.decoding import Span, best_spans, length_scores, null_margin, span_scores
from qa_utils.predict.routing import BLENDS, Router
from qa_utils.run_dir import GENERALIST


@dataclass
class Expert:
    network: Network
    windower: Windower
    settings: Settings


@dataclass(frozen=True)
class Answer:
    """`context[start:end]` is always `answer`, which is empty when there is none."""

    id: str
    answer: str
    start: int
    end: int
    score: float  # the probability that the answer is exact
    expert: str  # who answered; in a blend, who weighed most
    domain: str | None  # the gate's choice; None if it recognises no domain
    nearest_domain: str | None  # the likeliest, recognised or not
    gate_confidence: float | None
    logit: float | None  # the highest start + end logit of any span
    null_margin: float | None  # how far "no answer" led the best span, for a model that can abstain
    n_best: list[Span]
    listed: list[Span] = field(default_factory=list)  # for a cell: all its answers, best first; empty for none

    def to_record(self) -> dict[str, Any]:
        record = {name: value for name, value in vars(self).items() if name != "listed"}
        return record | {"n_best": [span._asdict() for span in self.n_best]}


def expert_logits(experts: Sequence[Expert], windows: Sequence[Window]) -> dict[Window, np.ndarray]:
    """For each window, (experts, tokens, 2) logits. A trunk that the experts share runs once."""
    packs, order = [], list[Window]()
    for batch in batches(windows, experts[0].network.device):
        packs.append(torch.stack([expert.network(batch) for expert in experts]))
        order += batch.windows
        for window in batch.windows:
            window.trunk_outputs.clear()
    packed = torch.cat(packs, 1).cpu().numpy()  # read once, so that a GPU never waits for its next pack
    return dict(zip(order, np.split(packed, np.cumsum([len(window) for window in order[:-1]]), axis=1), strict=True))


@dataclass
class Mixture:
    experts: dict[str, Expert]  # by domain, and the generalist if there is one
    gate: Gate | None = None
    options: AnswerOptions = field(default_factory=AnswerOptions)

    def __post_init__(self) -> None:
        settings = {name: expert.settings for name, expert in self.experts.items()}
        self.router = Router(settings, self.gate.settings if self.gate else None, self.options)
        if self.router.rule in BLENDS:
            self._check_blend()

    def _check_blend(self) -> None:
        blended = [item for item in self.experts.items() if self.router.rule != "soft" or item[0] != GENERALIST]
        (first_name, first), *others = blended
        for name, expert in others:
            pair = f"cannot blend {first_name} with {name}"
            if expert.windower.tokenizer_key != first.windower.tokenizer_key:
                raise UserError(f"{pair}: their tokenizers differ, so their logits do not line up")
            if expert.windower.key != first.windower.key:
                raise UserError(f"{pair}: their prompts or windows differ (set --max_seq_length and --doc_stride)")

    @torch.inference_mode()
    def answer(self, examples: Sequence[Example]) -> list[Answer]:
        # A chunk's first windows keep their trunk output from the gate until their expert runs.
        characters = 128 * pack_tokens(next(iter(self.experts.values())).network.device)
        return [answer for chunk in chunks(examples, characters) for answer in self._answer_chunk(chunk)]

    def _answer_chunk(self, examples: Sequence[Example]) -> list[Answer]:
        windowed = cache(lambda windower: windower(examples))
        predictions = [GatePrediction()] * len(examples)
        if self.gate and self.router.rule != "uniform":
            predictions = self.gate.predict(windowed(self.gate.windower))
        weights = [self.router.weights(prediction) for prediction in predictions]
        routes = defaultdict(list)
        for index, route in enumerate(weights):
            routes[tuple(route)].append(index)

        answers = {}
        for names, indices in routes.items():
            experts = [self.experts[name] for name in names]
            questions = windowed(experts[0].windower)
            logits = expert_logits(experts, [window for index in indices for window in questions[index].windows])
            for index in indices:
                own = [logits[window] for window in questions[index].windows]
                answers[index] = self.decode(questions[index], own, weights[index], predictions[index])
        return [answers[index] for index in range(len(examples))]

    def decode(
        self, question: Question, logits: list[np.ndarray], weights: dict[str, float], prediction: GatePrediction
    ) -> Answer:
        options, leader = self.options, max(weights, key=weights.__getitem__)
        shares = np.array(list(weights.values()), np.float32)
        settings = [self.experts[name].settings for name in weights]
        limit = options.max_answer_length or round(float(shares @ [each.max_answer_length for each in settings]))

        def blend(shares: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
            blended = [np.einsum("e,etk->tk", shares / shares.sum(), window_logits) for window_logits in logits]
            return blended, span_scores(question, blended, limit, options.max_answer_words)

        blended, scores = blend(shares)
        prior = options.length_prior * shares @ [length_scores(s.answer_lengths, scores.shape[1]) for s in settings]
        n_best, probability = best_spans(question, scores + prior, options.n_best_size)
        logit = float(scores.max()) if n_best else None
        margin, excess, abstains = None, 0.0, False

        # Only experts that were taught to abstain have a say in it, and only if they carry half of the weight.
        forced = options.null_score_diff_threshold
        thresholds = [forced if each.null_threshold is None else each.null_threshold for each in settings]
        voters = shares * [threshold is not None for threshold in thresholds]
        if n_best and voters.sum() >= 0.5:
            margin = null_margin(*(blend(voters) if None in thresholds else (blended, scores)))
            excess = margin - float(np.average([threshold or 0 for threshold in thresholds], weights=voters))
            abstains = excess > 0 if forced is None else margin > forced
        if logit is not None:
            seen = evidence(probability, logit, excess, abstains)
            score = float(sigmoid(shares @ [each.calibration or UNCALIBRATED for each in settings] @ seen))
            n_best = rescale_n_best(score, n_best, abstains)[: options.n_best_size]

        best = next(iter(n_best), Span("", 0, 0, 0.0))
        nearest = prediction.likeliest if prediction.probabilities and self.router.rule != "mlp" else None
        gate = (
            nearest if prediction.is_familiar else None,
            nearest,
            max(prediction.probabilities.values(), default=None),
        )
        span = best.answer, best.start, best.end, best.score
        return Answer(question.example.id, *span, leader, *gate, logit, margin, n_best, [best] if best.answer else [])


def rescale_n_best(score: float, spans: list[Span], abstains: bool) -> list[Span]:
    """Give the answer its score. The other spans keep their ratios, stay under it, and share at most the rest."""
    first, *others = [Span("", 0, 0, 0.0), *spans] if abstains else spans
    scale = min((1 - score) / max(1 - first.score, 1e-6), score / spans[0].score)
    scored = [(first, score), *((span, span.score * scale) for span in others)]
    return [Span(span.answer, span.start, span.end, new_score) for span, new_score in scored]
