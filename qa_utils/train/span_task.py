"""Training any model that gives start and end logits, and checking it on dev the way that prediction will use it."""

import copy
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from qa_utils.data.hold_out import context_keys
from qa_utils.data.windows import Windower
from qa_utils.metrics import bootstrap, score_answer, summarize_scores
from qa_utils.model.batches import Batch
from qa_utils.model.checkpoints import LEAST_ANSWER_LIMIT, Checkpoint, Settings
from qa_utils.model.encoder import Network, Top, for_inference, is_packable, make_top, make_trunk
from qa_utils.model.int8 import to_int8
from qa_utils.model.skim import to_skimming
from qa_utils.model.trunk import fingerprint
from qa_utils.options import TrainingOptions
from qa_utils.predict.answers import Answer
from qa_utils.predict.calibration import (
    UNCALIBRATED,
    abstains,
    evidence,
    fit_calibration,
    fit_null_threshold,
    scored_words,
)
from qa_utils.predict.loading import answers_in_int8
from qa_utils.predict.mixture import Expert, Mixture
from qa_utils.run_dir import GENERALIST
from qa_utils.runtime import DTYPES, map_in_parallel
from qa_utils.train.dataset import TrainingSet
from qa_utils.train.loop import Task
from qa_utils.train.losses import LOSS_NAMES, Loss, question_loss
from qa_utils.train.sampled_gradients import SampledGradients

LEAST_OVERLAP = 32  # tokens
FEWEST_DEV_CONTEXTS = 8  # to drop an expert: a bootstrap over fewer often takes noise for a loss


def answer_limit(longest: int) -> int:
    """Headroom over the longest training answer, since a hundred questions rarely hold a domain's longest."""
    return max(math.ceil(1.25 * longest) + 2, LEAST_ANSWER_LIMIT)


def answer_overlap(answer_tokens: np.ndarray) -> int:
    """Windows need to overlap only by as much as a long answer takes."""
    return max(LEAST_OVERLAP, math.ceil(1.25 * np.percentile(answer_tokens, 98)))


def fit_on_dev(
    answers: Sequence[Answer], golds: Sequence[Sequence[str]], can_abstain: bool, is_sheet: bool = False
) -> tuple[dict[str, Any], np.ndarray]:
    """For uncalibrated answers that never abstain: the scores, threshold and calibration, and each question's F1."""
    texts, fitted = [answer.answer for answer in answers], {}
    margins_over_threshold = [0.0] * len(answers)
    if can_abstain:
        margins = [answer.null_margin or 0.0 for answer in answers]
        fitted["null_threshold"] = threshold = fit_null_threshold(texts, margins, golds)
        texts = ["" if abstains(margin, threshold) else text for text, margin in zip(texts, margins, strict=True)]
        margins_over_threshold = [margin - threshold for margin in margins]
    scores = [score_answer(text, gold) for text, gold in zip(texts, golds, strict=True)]
    rows, exact = [], []
    for answer, margin_over_threshold, (is_exact, _) in zip(answers, margins_over_threshold, scores, strict=True):
        if answer.logit is not None:  # an empty context tells nothing about the model
            is_abstaining, words = abstains(margin_over_threshold, 0), scored_words(answer.answer, is_sheet)
            rows.append(evidence(answer.score, answer.logit, margin_over_threshold, is_abstaining, words))
            exact.append(is_exact)
    calibration = fit_calibration(np.array(rows), np.array(exact), is_sheet) if rows else None
    return {**summarize_scores(scores, golds), **fitted, "calibration": calibration}, 100 * np.array(scores)[:, 1]


def span_task(
    accelerator: Accelerator,
    checkpoint: Checkpoint,
    windower: Windower,
    head: nn.Module,
    depth: int,
    data: TrainingSet,
    loss: Loss,
    options: TrainingOptions,
    may_drop: bool = False,
) -> Task:
    """Train `head` and all but the first `depth` layers of the checkpoint's model.

    With `may_drop`, the starting model stays if dev shows the best epoch to be worse, beyond chance.
    """
    device, dtype = accelerator.device, DTYPES[accelerator.mixed_precision]
    trunk = make_trunk(checkpoint.model, depth, device, dtype, options.trunk_cache_gb)
    top = make_top(checkpoint.model, head, depth)
    settings, can_abstain = checkpoint.settings, data.can_abstain
    if data.longest_answer:
        settings = replace(settings, max_answer_length=answer_limit(data.longest_answer), has_selector=data.has_cells)
    if settings.answer_overlap != settings.doc_stride:  # equal only if the user chose the overlap, which then holds
        settings = replace(settings, answer_overlap=answer_overlap(data.answer_tokens))

    # Other precisions and GPUs would prepare a kernel for each size of sample.
    can_sample = device.type == "cpu" and dtype == torch.float32 and is_packable(checkpoint.model)
    # The reports' losses stay as the reports had them, and a model that abstains lost F1 by sampling.
    wants_exact = options.exact_gradients or loss is not question_loss or can_abstain
    gradients = SampledGradients if can_sample and not wants_exact else nullcontext

    def losses(trained_top: nn.Module, indices: Sequence[int]) -> Tensor:
        items = [data[index] for index in indices]
        batch = Batch([window for item in items for window in item], device)
        with gradients():
            logits = Network(trunk, trained_top, device)(batch)
        return loss(logits, batch, items, can_abstain)

    is_int8 = answers_in_int8(checkpoint, options.mixed_precision, device)
    dev_dtype = torch.float32 if is_int8 else dtype
    dev_trunk = trunk if dev_dtype == dtype else make_trunk(checkpoint.model, depth, device, dev_dtype)

    @torch.inference_mode()
    def on_dev(tried: Top, settings: Settings) -> tuple[dict[str, Any], np.ndarray]:
        network = Network(dev_trunk, for_inference(copy.deepcopy(tried), device, dev_dtype), device)
        if is_int8:
            network = to_int8(network, windower)
        # The fit needs every best span with its margin, and its plain probability, which a cell's default tempers.
        unfitted = replace(settings, null_threshold=math.inf, calibration=list(UNCALIBRATED))
        expert = Expert(network, windower, unfitted, data.selector)
        expert.skimming = None if can_abstain else to_skimming(network, windower)
        answers = list(map_in_parallel(Mixture({GENERALIST: expert}).answer, data.dev, "dev"))
        return fit_on_dev(answers, [example.answers or () for example in data.dev], can_abstain, data.has_cells)

    start = copy.deepcopy(top) if may_drop else top
    stored = checkpoint.stored
    start_settings = replace(
        settings,
        max_answer_length=max(stored.max_answer_length, LEAST_ANSWER_LIMIT),
        answer_lengths=stored.answer_lengths,
    )
    start_on_dev = cache(lambda: on_dev(start, start_settings))
    contexts = context_keys(data.dev) if may_drop else []

    def evaluate() -> dict[str, Any]:
        results, f1 = on_dev(top, settings)
        if may_drop:
            gains = f1 - start_on_dev()[1]
            interval = bootstrap(gains[:, None], contexts) if len(set(contexts)) >= FEWEST_DEV_CONTEXTS else None
            results["f1_gain"] = float(gains.mean())
            results["f1_gain_interval"] = None if interval is None else interval[0].tolist()
        return results

    def review(best: dict[str, Any]) -> dict[str, Any]:
        low, high = best.get("f1_gain_interval") or (0, 0)
        if high >= 0:
            return best
        accelerator.print(f"Training lost dev F1: between {-high:.1f} and {-low:.1f} points, with 95% confidence")
        top.load_state_dict(start.state_dict())
        return {"epoch": 0, "step": 0, **start_on_dev()[0], "dropped": best}

    def save(folder: Path, results: dict[str, Any]) -> None:
        kept = settings if results["epoch"] else start_settings
        kept = replace(kept, null_threshold=results.get("null_threshold"), calibration=results["calibration"])
        checkpoint.save(folder, kept, data.selector if data.has_cells else None)

    identity = data.identity | {"starting weights": fingerprint(checkpoint.model), "loss": LOSS_NAMES[loss]}
    identity |= {"freeze_layers": depth, "exact_gradients": options.exact_gradients or None}
    return Task(top, data.sizes, losses, evaluate, data.metric, save, identity, review)
