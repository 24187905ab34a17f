"""Answering: a gate weighs the experts for each question, and the weighted logits are decoded once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import torch

from qa_utils.data.examples import Example
from qa_utils.data.passages import Selector
from qa_utils.data.windows import Question, Window, Windower, chunks
from qa_utils.errors import UserError
from qa_utils.model.batches import batches, pack_tokens
from qa_utils.model.checkpoints import Settings
from qa_utils.model.encoder import Network
from qa_utils.model.gate import Gate, GatePrediction
from qa_utils.options import AnswerOptions
from qa_utils.predict.answers import Answer, decode
from qa_utils.predict.routing import Router
from qa_utils.run_dir import GENERALIST

SILENT_CONTEXT = "The bakery on Mill Lane opens at seven. Its ovens were replaced in 2015, and it sells rye bread."
CONTROL = Example("", "What colour is the door?", "The door is green.")
UNANSWERED_QUESTIONS = ("Who won the chess match?", "How deep is the lake?", "Which planet has the most moons?")


@dataclass
class Expert:
    network: Network
    windower: Windower
    settings: Settings
    selector: Selector = field(default_factory=Selector)
    skimming: Network | None = None  # a quicker form of `network`


def expert_logits(networks: Sequence[Network], windows: Sequence[Window]) -> dict[Window, np.ndarray]:
    """For each window, (experts, tokens, 2) logits. A trunk that the experts share runs once."""
    packs, order = [], list[Window]()
    for batch in batches(windows, networks[0].device):
        packs.append(torch.stack([network(batch) for network in networks]))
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
        if blended := self.router.blended():
            self._check_blend(blended)
        # Passages and windows are chosen before the route, so that the gate and the experts read the same ones.
        self.selector = Selector()
        for expert in self.experts.values():
            self.selector.add(expert.selector.profiles)
        self.overlap = None if self.options.exact else max(each.answer_overlap for each in settings.values())

    def _check_blend(self, names: list[str]) -> None:
        (first_name, first), *others = ((name, self.experts[name]) for name in names)
        for name, expert in others:
            pair = f"cannot blend {first_name} with {name}"
            if expert.windower.tokenizer_key != first.windower.tokenizer_key:
                raise UserError(f"{pair}: their tokenizers differ, so their logits do not line up")
            if expert.windower.key != first.windower.key:
                raise UserError(f"{pair}: their prompts or windows differ (set --max_seq_length and --doc_stride)")

    @torch.inference_mode()
    def answer(self, examples: Sequence[Example]) -> list[Answer]:
        if self.options.exact:
            examples = [replace(example, passages=()) for example in examples]
        else:
            examples = [self.selector.select(example) for example in examples]
        # A chunk's first windows keep their trunk output from the gate until their expert runs.
        characters = 128 * pack_tokens(next(iter(self.experts.values())).network.device)
        return [answer for chunk in chunks(examples, characters) for answer in self._answer_chunk(chunk)]

    def _answer_chunk(self, examples: Sequence[Example]) -> list[Answer]:
        windowed = cache(lambda windower: windower(examples, self.overlap))
        predictions = [GatePrediction()] * len(examples)
        if self.gate and self.router.rule != "uniform":
            predictions = self.gate.predict(self._gate_questions(self.gate, windowed(self.gate.windower)))
        weights = [self.router.weights(prediction) for prediction in predictions]
        routes = defaultdict(list)
        for index, route in enumerate(weights):
            # A blend, and a cell's list of answers, need more than one model's likeliest tokens.
            may_skim = len(route) == 1 and not examples[index].is_cell
            routes[tuple(route), may_skim].append(index)

        answers = {}
        for (names, may_skim), indices in routes.items():
            experts = [self.experts[name] for name in names]
            questions = windowed(experts[0].windower)
            networks = [expert.skimming if may_skim and expert.skimming else expert.network for expert in experts]
            logits = expert_logits(networks, [window for index in indices for window in questions[index].windows])
            for index in indices:
                own = [logits[window] for window in questions[index].windows]
                answers[index] = self.decode(questions[index], own, weights[index], predictions[index])
        return [answers[index] for index in range(len(examples))]

    def _gate_questions(self, gate: Gate, questions: list[Question]) -> list[Question]:
        """The gate learned from the selected passages of cells, so it reads those even when the experts read all."""
        if not self.options.exact:
            return questions
        return [
            gate.windower([self.selector.select(each.example)])[0] if each.example.is_cell else each
            for each in questions
        ]

    def decode(
        self, question: Question, logits: list[np.ndarray], weights: dict[str, float], prediction: GatePrediction
    ) -> Answer:
        answer = decode(question, logits, weights, [self.experts[name].settings for name in weights], self.options)
        if not prediction.probabilities:
            return answer
        nearest = None if self.router.rule == "mlp" else prediction.likeliest
        return replace(
            answer,
            domain=nearest if prediction.is_familiar else None,
            nearest_domain=nearest,
            gate_confidence=max(prediction.probabilities.values()),
        )


def learned_to_abstain(expert: Expert) -> bool:
    """Nothing in a model's files tells whether it was trained on SQuAD 2.0, so ask it what its text does not say."""
    mixture = Mixture({GENERALIST: expert}, None, AnswerOptions(null_score_diff_threshold=0, n_best_size=1))
    try:
        control, *answers = mixture.answer(
            [CONTROL, *(Example("", text, SILENT_CONTEXT) for text in UNANSWERED_QUESTIONS)]
        )
    except UserError:  # the windows are too short for these questions
        return False
    # A model that also gives up on the easy question is only confused.
    return bool(control.answer) and sum(not answer.answer for answer in answers) > len(answers) / 2
