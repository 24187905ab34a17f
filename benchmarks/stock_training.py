"""Our training jobs, done with stock transformers: a model for each domain, and a whole classifier as the gate.

Tuned, it uses fused AdamW, no dropout in frozen layers, and the gate on first windows only.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    get_linear_schedule_with_warmup,
)

from benchmarks.stock import DEVICE, Feature, Record, Stock
from benchmarks.stock_engines import Model
from qa_utils.metrics import score_answers
from qa_utils.model.encoder import layers_of
from qa_utils.options import GATE_THRESHOLD


class Recipe(NamedTuple):
    batch_size: int
    epochs: int
    frozen_share: float | None  # of the layers, beside the embeddings; None trains the embeddings too
    trained_share: float = 1.0  # of what training changed, how much is kept


GENERALIST = Recipe(batch_size=8, epochs=3, frozen_share=0, trained_share=0.6)
EXPERT = Recipe(batch_size=8, epochs=2, frozen_share=2 / 3, trained_share=0.6)
GATE = Recipe(batch_size=16, epochs=3, frozen_share=2 / 3)
ALL_WEIGHTS = Recipe(batch_size=16, epochs=1, frozen_share=None)


def freeze(model: Any, share: float | None) -> list[Any]:
    if share is None:
        return []
    layers = layers_of(model)
    frozen = model.base_model.embeddings, layers[: round(len(layers) * share)]
    return [module.requires_grad_(False) for module in frozen]


class StockTrainer(Stock):
    def labelled(self, records: Sequence[Record], limit: int) -> list[list[Feature]]:
        """Each question's windows: at most `limit`, as in our training, those with the answer first."""
        questions: list[list[Feature]] = [[] for _ in records]
        for feature in self.windows(records):
            answers, offsets = records[feature.question]["answers"], feature.offsets
            start = answers["answer_start"][0]
            end = start + len(answers["text"][0])
            inside = [at for at in feature.context if offsets[at][1] > start and offsets[at][0] < end]
            if inside and offsets[feature.context[0]][0] <= start and end <= offsets[feature.context[-1]][1]:
                feature.label = inside[0], inside[-1]
            questions[feature.question].append(feature)
        return [sorted(windows, key=lambda each: each.label == (0, 0))[:limit] for windows in questions]

    def gate_logits(self, gate: Model, features: Sequence[Feature]) -> torch.Tensor:
        firsts = list({each.question: each for each in reversed(features)}.values())
        seen = firsts if self.is_tuned else features
        sums, counts = {each.question: np.zeros(()) for each in seen}, np.bincount([each.question for each in seen])
        for feature, row in zip(seen, self.logits(gate, seen), strict=True):
            sums[feature.question] = sums[feature.question] + row
        return torch.tensor(np.array([sums[at] / count for at, count in enumerate(counts)]))

    def route(self, names: Sequence[str], records: Sequence[Record]) -> list[str]:
        """`names` are the gate, the generalist, then the experts."""
        features = self.windows(records)
        gate = self.load(names[0], AutoModelForSequenceClassification)
        confidence, domain = self.gate_logits(gate, features).softmax(1).max(1)
        routes = torch.where(confidence >= GATE_THRESHOLD, domain + 2, 1).tolist()
        features.sort(key=lambda each: routes[each.question])
        logits = []
        for route in sorted(set(routes)):
            logits += self.logits(
                self.load(names[route]), [each for each in features if routes[each.question] == route]
            )
        return self.decode(records, features, logits)

    def fit(
        self,
        model: Any,
        items: Sequence[Sequence[Feature]],
        recipe: Recipe,
        labels: Callable[[Sequence[Feature]], dict[str, list[int]]],
        folder: Path,
    ) -> None:
        """Train, and save the last epoch."""
        frozen, batch_size = freeze(model.to(DEVICE), recipe.frozen_share), recipe.batch_size
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        start = [parameter.detach().clone() for parameter in trained if recipe.trained_share < 1]
        optimizer = torch.optim.AdamW(trained, 5e-5, fused=self.is_tuned or None)
        steps = recipe.epochs * -(-len(items) // batch_size)
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        scaler = torch.amp.GradScaler(DEVICE.type, enabled=self.dtype == torch.float16)
        forward = torch.compile(model, dynamic=True) if self.settings.engine == "compile" else model
        precision = torch.autocast(DEVICE.type, self.dtype, enabled=self.dtype != torch.float32)
        generator = np.random.default_rng(0)
        for _ in range(recipe.epochs):
            model.train()
            for module in frozen if self.is_tuned else ():
                module.eval()  # their dropout is costly, and ours has none
            order = generator.permutation(len(items)).tolist()
            if self.is_tuned:
                order.sort(key=lambda item: len(items[item][0].ids))
            for first in generator.permutation(range(0, len(order), batch_size)):
                features = [feature for item in order[first : first + batch_size] for feature in items[item]]
                for batch in self.batches(features):
                    part = [features[at] for at in batch]
                    targets = {name: self.tensor(values) for name, values in labels(part).items()}
                    with precision:
                        loss = forward(**self.inputs(part), **targets).loss * len(part) / len(features)
                    scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(trained, 1.0)
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                optimizer.zero_grad()
        for parameter, before in zip(trained, start, strict=False):
            parameter.data.lerp_(before, 1 - recipe.trained_share)
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def fit_spans(self, start: str, train: list[Record], dev: list[Record], recipe: Recipe, folder: Path) -> str:
        def labels(features: Sequence[Feature]) -> dict[str, list[int]]:
            return {f"{side}_positions": [f.label[at] for f in features] for at, side in enumerate(["start", "end"])}

        items = self.labelled(train, 6)
        if recipe is ALL_WEIGHTS:  # its batches count windows
            items = [[window] for windows in items for window in windows]
        model = AutoModelForQuestionAnswering.from_pretrained(start)
        self.fit(model, items, recipe, labels, folder)
        features = self.windows(dev)
        texts = self.decode(dev, features, self.logits(model.eval().to(self.dtype), features))
        print(folder.name, score_answers(texts, [record["answers"]["text"] for record in dev]))
        return str(folder)

    def fit_gate(self, start: str, train: list[Record], folder: Path) -> str:
        domains = sorted({record["domain"] for record in train})
        questions: list[list[Feature]] = [[] for _ in train]
        for feature in self.windows(train):
            if len(questions[feature.question]) < (1 if self.is_tuned else 6):
                questions[feature.question].append(feature)
        config = AutoConfig.from_pretrained(start, num_labels=len(domains))
        self.fit(
            AutoModelForSequenceClassification.from_pretrained(start, config=config),
            questions,
            GATE,
            lambda features: {"labels": [domains.index(train[each.question]["domain"]) for each in features]},
            folder,
        )
        return str(folder)

    def adapt(self, train: list[Record], dev: list[Record], folder: Path) -> list[str]:
        generalist = self.fit_spans(self.name, train, dev, GENERALIST, folder / "generalist")
        domains, experts = sorted({record["domain"] for record in train}), []
        if len(domains) == 1:
            return Stock(generalist, self.settings).answer(dev)
        for domain in domains:
            own_train, own_dev = ([record for record in split if record["domain"] == domain] for split in (train, dev))
            experts.append(self.fit_spans(generalist, own_train, own_dev, EXPERT, folder / "experts" / domain))
        return self.route([self.fit_gate(generalist, train, folder / "gate"), generalist, *experts], dev)
