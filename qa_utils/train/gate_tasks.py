"""What the three kinds of gate learn from. Whatever is frozen is computed once, before the first step."""

import copy
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from qa_utils.data.windows import Window, Windower
from qa_utils.errors import UserError
from qa_utils.files import cache_dir
from qa_utils.metrics import score_answer, score_routes, summarize_scores
from qa_utils.model.batches import Batch
from qa_utils.model.checkpoints import Checkpoint
from qa_utils.model.encoder import Network, Top, for_inference
from qa_utils.model.gate import GateHead, GatePrediction, window_rows
from qa_utils.model.novelty import POOLED_PARTS
from qa_utils.model.trunk import fingerprint
from qa_utils.predict.mixture import Mixture, expert_logits
from qa_utils.runtime import map_in_parallel
from qa_utils.train.dataset import TrainingSet
from qa_utils.train.guard import fit_detectors
from qa_utils.train.loop import Task
from qa_utils.train.losses import question_loss


def classifier_task(
    checkpoint: Checkpoint, top: Top, data: TrainingSet, windower: Windower, device: torch.device, dtype: torch.dtype
) -> Task:
    """The first report's gate: a whole sequence classifier, picked by dev precision."""
    domains = checkpoint.settings.domains
    labels = torch.tensor([domains.index(name) for name in data.domains], device=device)

    def losses(model: nn.Module, items: Sequence[int]) -> Tensor:
        logits = model(Batch([data[item][0] for item in items], device), None)
        return functional.cross_entropy(logits, labels[list(items)], reduction="none")

    def evaluate() -> dict[str, Any]:
        network = Network(None, for_inference(copy.deepcopy(top), device, dtype), device)
        return _route_results(_dev_rows(network, windower, data), data, domains)

    def save(folder: Path, results: dict[str, Any]) -> None:
        checkpoint.save(folder, checkpoint.settings)

    return Task(top, data.sizes, losses, evaluate, "precision", save, data.identity)


def head_task(checkpoint: Checkpoint, encoder: Network, data: TrainingSet, windower: Windower) -> Task:
    """A linear domain classifier on the trunk. It is picked by likelihood, because the threshold reads confidence."""
    domains, device = checkpoint.settings.domains, encoder.device
    labels = torch.tensor([domains.index(name) for name in data.domains], device=device)
    features = _feature_table(checkpoint, data)
    dev_features = cache(lambda: _dev_rows(encoder, windower, data))
    head = GateHead("head", features.shape[1], len(domains))

    def encode(items: Sequence[int]) -> list[Tensor]:
        return _rows(encoder, [data[item][0] for item in items])

    def encode_windows(windows: Sequence[Window]) -> Tensor:
        return torch.stack(list(map_in_parallel(lambda part: _rows(encoder, part), windows, "guard")))

    def prepare() -> None:
        for item, row in enumerate(map_in_parallel(encode, range(len(features)), "gate")):
            features[item] = row
        head.standardize_on(features)
        head.detectors = fit_detectors(features, data, domains, windower, encode_windows)

    def losses(model: nn.Module, items: Sequence[int]) -> Tensor:
        logits = model(features[list(items)].to(device))
        return functional.cross_entropy(logits, labels[list(items)], reduction="none")

    def evaluate() -> dict[str, Any]:
        return _route_results(head(dev_features()).detach(), data, domains)

    sizes = np.ones(len(features), int)
    return Task(
        head, sizes, losses, evaluate, "log_likelihood", _saver(checkpoint, head), data.identity, prepare=prepare
    )


def mlp_task(checkpoint: Checkpoint, encoder: Network, data: TrainingSet, windower: Windower, blend: Mixture) -> Task:
    """The second report's gate: it weighs frozen experts, and learns through the QA loss of their blended logits."""
    names, experts, device = list(blend.experts), list(blend.experts.values()), encoder.device

    def outputs(items: Sequence[Sequence[Window]]) -> list[tuple[Tensor, list[np.ndarray]]]:
        features = _rows(encoder, [windows[0] for windows in items])
        with torch.no_grad():
            logits = expert_logits(
                [expert.network for expert in experts], [window for windows in items for window in windows]
            )
        return [(row, [logits[window] for window in windows]) for row, windows in zip(features, items, strict=True)]

    bounds = np.cumsum([0, *data.sizes])
    logits = _on_disk((bounds[-1], len(names), 2))
    features = _feature_table(checkpoint, data)
    dev: list[tuple[Tensor, list[np.ndarray]]] = []
    head = _starting_mlp(checkpoint, features.shape[1])

    def prepare() -> None:
        computed = map_in_parallel(
            lambda items: outputs([data[item] for item in items]), range(len(features)), "experts"
        )
        for item, (row, windows) in enumerate(computed):
            features[item] = row
            logits[bounds[item] : bounds[item + 1]] = torch.from_numpy(np.concatenate(windows, 1)).transpose(0, 1)
        dev.extend(map_in_parallel(lambda examples: outputs([q.windows for q in windower(examples)]), data.dev, "dev"))
        if checkpoint.stored.kind != "mlp":
            head.standardize_on(features)

    def losses(model: nn.Module, indices: Sequence[int]) -> Tensor:
        weights = model(features[list(indices)].to(device)).softmax(1)
        blended = [
            weights[row] @ logits[bounds[item] : bounds[item + 1]].to(device) for row, item in enumerate(indices)
        ]
        items = [data[item] for item in indices]
        batch = Batch([window for item in items for window in item], device)
        return question_loss(torch.cat(blended), batch, items, data.can_abstain)

    def evaluate() -> dict[str, Any]:
        weights = head(torch.stack([row for row, _ in dev])).softmax(1).tolist()

        def decode(indices: Sequence[int]) -> list[str]:
            questions = windower([data.dev[index] for index in indices])
            return [
                blend.decode(
                    question, dev[index][1], dict(zip(names, weights[index], strict=True)), GatePrediction()
                ).answer
                for index, question in zip(indices, questions, strict=True)
            ]

        texts = list(map_in_parallel(decode, range(len(dev)), "dev"))
        golds = [example.answers or () for example in data.dev]
        return summarize_scores([score_answer(*pair) for pair in zip(texts, golds, strict=True)], golds)

    blended_weights = [fingerprint(part) for expert in experts for part in expert.network.modules()]
    identity = data.identity | {"experts' weights": blended_weights, "starting head": fingerprint(head)}
    return Task(head, data.sizes, losses, evaluate, data.metric, _saver(checkpoint, head), identity, prepare=prepare)


def _rows(network: Network, windows: Sequence[Window]) -> list[Tensor]:
    return [row.clone() for row in window_rows(network, windows)]  # a view would send its whole batch between processes


def _dev_rows(network: Network, windower: Windower, data: TrainingSet) -> Tensor:
    rows = map_in_parallel(lambda examples: _rows(network, [q.windows[0] for q in windower(examples)]), data.dev, "dev")
    return torch.stack(list(rows))


def _route_results(logits: Tensor, data: TrainingSet, domains: list[str]) -> dict[str, Any]:
    true = [str(example.domain) for example in data.dev]
    likelihood = -functional.cross_entropy(logits, torch.tensor([domains.index(name) for name in true])).item()
    return {**score_routes([domains[index] for index in logits.argmax(1)], true, domains), "log_likelihood": likelihood}


def _on_disk(shape: tuple[int, ...]) -> Tensor:
    """Scratch space that 150,000 questions can fill without filling memory."""
    with tempfile.TemporaryFile(dir=cache_dir("scratch")) as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))


def _feature_table(checkpoint: Checkpoint, data: TrainingSet) -> Tensor:
    return _on_disk((len(data.sizes), POOLED_PARTS * checkpoint.model.config.hidden_size))


def _starting_mlp(checkpoint: Checkpoint, features: int) -> GateHead:
    """The checkpoint's own MLP, to be tuned further, else a new head."""
    stored, settings = checkpoint.stored, checkpoint.settings
    if stored.kind == "mlp":
        if (stored.domains, stored.gate_layers) != (settings.domains, settings.gate_layers):
            raise UserError(
                f"{checkpoint.name} weighs {', '.join(stored.domains)} from layer {stored.gate_layers}, "
                f"not {', '.join(settings.domains)} from layer {settings.gate_layers}"
            )
        return GateHead.load(checkpoint)
    return GateHead("mlp", features, len(settings.domains))


def _saver(checkpoint: Checkpoint, head: GateHead) -> Callable[[Path, dict[str, Any]], None]:
    def save(folder: Path, results: dict[str, Any]) -> None:
        checkpoint.save(folder, checkpoint.settings)
        head.save(folder)

    return save
