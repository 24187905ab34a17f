"""Answering: a gate weighs the experts for each question, and the weighted logits are decoded once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch

from qa_utils.calibration import UNCALIBRATED, evidence, sigmoid
from qa_utils.checkpoints import Settings
from qa_utils.cli import UserError
from qa_utils.decoding import Span, best_spans, length_scores, null_margin, span_scores
from qa_utils.examples import Example
from qa_utils.gates import Gate, Verdict
from qa_utils.network import Network
from qa_utils.options import GENERALIST, AnswerOptions
from qa_utils.packing import batches, pack_tokens
from qa_utils.windows import Question, Window, Windower, chunks

BLENDS = ("soft", "uniform", "mlp")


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
    domain: str | None  # the gate's verdict; None if it recognises no domain
    nearest_domain: str | None  # the likeliest, recognised or not
    gate_confidence: float | None
    logit: float | None  # the highest start + end logit of any span
    null_margin: float | None  # how far "no answer" led the best span, for a model that can abstain
    n_best: list[Span]

    def to_record(self) -> dict[str, Any]:
        return vars(self) | {"n_best": [span._asdict() for span in self.n_best]}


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
        self.routing = self.options.routing or self._default_routing()
        if self.routing != "uniform":
            self._check_gate()
        if self.routing in BLENDS:
            self._check_blend()

    def _default_routing(self) -> str:
        if self.gate is None:
            return "uniform" if len(self.experts) == 1 else "top1"
        return "mlp" if self.gate.settings.kind == "mlp" else "guarded" if GENERALIST in self.experts else "top1"

    def _check_gate(self) -> None:
        if self.gate is None:
            raise UserError(
                f"routing between {', '.join(self.experts)} needs a gate: train one with train_gate.py, "
                "or average them with --routing uniform"
            )
        is_mlp = self.gate.settings.kind == "mlp"
        if is_mlp != (self.routing == "mlp"):
            raise UserError(
                f"--routing {self.routing} needs {'a domain' if is_mlp else 'an MLP'} gate, and this is not one"
            )
        names = sorted(name for name in self.experts if is_mlp or name != GENERALIST)
        if names != sorted(self.gate.settings.domains):
            raise UserError(
                f"the gate chooses between {', '.join(self.gate.settings.domains)}, but the experts are "
                f"{', '.join(names) or 'missing'}; train the missing experts, or the gate again"
            )
        if self.routing in ("guarded", "threshold") and GENERALIST not in self.experts:
            raise UserError(f"--routing {self.routing} needs a generalist; name one, or use --routing top1")

    def _check_blend(self) -> None:
        blended = [item for item in self.experts.items() if self.routing != "soft" or item[0] != GENERALIST]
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
        verdicts = [Verdict()] * len(examples)
        if self.gate and self.routing != "uniform":
            verdicts = self.gate.verdicts(windowed(self.gate.windower))
        weights = [self._weights(verdict) for verdict in verdicts]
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
                answers[index] = self.decode(questions[index], own, weights[index], verdicts[index])
        return [answers[index] for index in range(len(examples))]

    def _weights(self, verdict: Verdict) -> dict[str, float]:
        if self.gate is None or self.routing == "uniform":
            return dict.fromkeys(self.experts, 1 / len(self.experts))
        if self.routing in BLENDS:
            return verdict.probabilities
        domain = verdict.likeliest
        threshold = self.gate.settings.gate_threshold if self.options.threshold is None else self.options.threshold
        unsure = self.routing != "top1" and verdict.probabilities[domain] < (threshold or 0)
        unsure |= self.routing == "guarded" and not verdict.is_familiar
        return {GENERALIST if unsure and not self._was_added(domain) else domain: 1.0}

    def _was_added(self, domain: str) -> bool:
        """A generalist knows neither the answer lengths nor the unanswerable questions of a domain added after it."""
        pooled = self.experts[GENERALIST].settings.domains
        return bool(pooled) and domain not in pooled and all(name in self.experts for name in pooled)

    def decode(
        self, question: Question, logits: list[np.ndarray], weights: dict[str, float], verdict: Verdict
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
            n_best = _led_by(score, n_best, abstains)[: options.n_best_size]

        best = next(iter(n_best), Span("", 0, 0, 0.0))
        nearest = verdict.likeliest if verdict.probabilities and self.routing != "mlp" else None
        gate = nearest if verdict.is_familiar else None, nearest, max(verdict.probabilities.values(), default=None)
        span = best.answer, best.start, best.end, best.score
        return Answer(question.example.id, *span, leader, *gate, logit, margin, n_best)


def _led_by(score: float, spans: list[Span], abstains: bool) -> list[Span]:
    """Give the answer its score. The other spans keep their ratios, stay under it, and share at most the rest."""
    first, *others = [Span("", 0, 0, 0.0), *spans] if abstains else spans
    scale = min((1 - score) / max(1 - first.score, 1e-6), score / spans[0].score)
    scored = [(first, score), *((span, span.score * scale) for span in others)]
    return [Span(span.answer, span.start, span.end, new_score) for span, new_score in scored]
