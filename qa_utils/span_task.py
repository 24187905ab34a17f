"""Training any model that gives start and end logits, and checking it on dev the way that prediction will use it."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from qa_utils.checkpoints import Checkpoint
from qa_utils.losses import Items
from qa_utils.mixture import Expert, Mixture
from qa_utils.network import Network, for_inference, make_top, make_trunk
from qa_utils.options import GENERALIST
from qa_utils.packing import Batch
from qa_utils.runtime import DTYPES, map_in_parallel
from qa_utils.scoring import fit_null_threshold, score_answers
from qa_utils.training import Task
from qa_utils.training_set import TrainingSet
from qa_utils.trunk import fingerprint
from qa_utils.windows import Windower


def answer_limit(longest: int) -> int:
    """Headroom over the longest training answer, since a hundred questions rarely hold a domain's longest."""
    return math.ceil(1.25 * longest) + 2


def span_task(
    accelerator: Accelerator,
    checkpoint: Checkpoint,
    windower: Windower,
    head: nn.Module,
    depth: int,
    data: TrainingSet,
    loss: Callable[[Tensor, Batch, Items, bool], Tensor],
    trunk_cache_gb: float,
) -> Task:
    """Train `head` and all but the first `depth` layers of the checkpoint's model."""
    device, dtype = accelerator.device, DTYPES[accelerator.mixed_precision]
    trunk = make_trunk(checkpoint.model, depth, device, dtype, trunk_cache_gb)
    top = make_top(checkpoint.model, head, depth)
    limit = {"max_answer_length": answer_limit(data.longest_answer)} if data.longest_answer else {}
    settings = replace(checkpoint.settings, **limit)  # type: ignore[arg-type]

    def losses(trained_top: nn.Module, indices: Sequence[int]) -> Tensor:
        items = [data[index] for index in indices]
        batch = Batch([window for item in items for window in item], device)
        return loss(Network(trunk, trained_top, device)(batch), batch, items, data.has_unanswerable)

    @torch.inference_mode()
    def evaluate() -> dict[str, Any]:
        network = Network(trunk, for_inference(copy.deepcopy(top), device, dtype), device)
        # A threshold that is never reached leaves every best span, with its margin, for the fit below.
        expert = Expert(network, windower, replace(settings, null_threshold=math.inf))
        answers = list(map_in_parallel(Mixture({GENERALIST: expert}).answer, data.dev, "dev"))
        texts, golds = [answer.answer for answer in answers], [example.answers or () for example in data.dev]
        if not data.has_unanswerable:
            return score_answers(texts, golds)
        margins = [answer.null_margin or 0.0 for answer in answers]
        threshold = fit_null_threshold(texts, margins, golds)
        texts = ["" if margin > threshold else text for text, margin in zip(texts, margins, strict=True)]
        return {**score_answers(texts, golds), "null_threshold": threshold}

    def save(folder: Path, results: dict[str, Any]) -> None:
        checkpoint.save(folder, replace(settings, null_threshold=results.get("null_threshold")))

    identity = data.identity | {"starting weights": fingerprint(checkpoint.model), "loss": loss.__name__}
    return Task(top, data.sizes, losses, evaluate, "f1", save, identity | {"freeze_layers": depth})
