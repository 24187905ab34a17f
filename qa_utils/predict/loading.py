"""Checkpoints to a mixture. Lower layers with equal weights are found here, kept once and run once."""

import math
import os
from collections import defaultdict
from dataclasses import replace

import torch
from torch import nn

from qa_utils.data.windows import Windower
from qa_utils.errors import UserError
from qa_utils.model.checkpoints import Checkpoint, Settings, load_checkpoint
from qa_utils.model.encoder import (
    Network,
    SpanHead,
    cast,
    for_inference,
    frozen_depth,
    is_packable,
    layers_of,
    make_top,
    make_trunk,
    prefix_fingerprints,
)
from qa_utils.model.gate import Gate, GateHead, Pooling
from qa_utils.model.int8 import has_fast_int8, suits_int8, to_int8
from qa_utils.model.prompts import PromptWindower
from qa_utils.model.readouts import Readout
from qa_utils.model.skim import to_skimming
from qa_utils.model.trunk import Trunk
from qa_utils.options import AnswerOptions, Precision, WindowOptions
from qa_utils.predict.mixture import Expert, Mixture, learned_to_abstain
from qa_utils.run_dir import RunModels
from qa_utils.runtime import pick_dtype, tune_process

GATE_KINDS = ("head", "mlp", "classifier")


def allows_int8(options: AnswerOptions, device: torch.device) -> bool:
    """Whether the models that suit int8 answer in it. A precision that the user chose always wins."""
    chosen = options.mixed_precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
    return has_fast_int8(device) and not (options.exact or chosen)


def answers_in_int8(checkpoint: Checkpoint, mixed_precision: Precision | None, device: torch.device) -> bool:
    """Trainers ask this, to fit thresholds, limits and calibration in the mode that will answer."""
    return allows_int8(AnswerOptions(mixed_precision=mixed_precision), device) and suits_int8(checkpoint.model.config)


def _allows_skimming(options: AnswerOptions, settings: Settings) -> bool:
    """Skimming lowers the score of "no answer", so it is only for a model that always answers."""
    forced = options.null_score_diff_threshold
    threshold = settings.null_threshold if forced is None else forced
    return not options.exact and threshold in (None, math.inf)


def load_mixture(
    models: RunModels,
    device: torch.device,
    options: AnswerOptions,
    windows: WindowOptions,
    trunk_cache_gb: float = 0,
) -> Mixture:
    expert_paths, gate_path = models.experts, models.gate
    float_dtype, is_int8_allowed = pick_dtype(options.mixed_precision, device), allows_int8(options, device)
    tune_process(device, float_dtype, is_int8_allowed)
    dtypes: dict[str, torch.dtype] = {}
    checkpoints: dict[str, Checkpoint] = {}
    prefixes: dict[str, list[str]] = {}
    known_layers: dict[str, nn.Module] = {}
    paths = dict.fromkeys(filter(None, [*expert_paths.values(), gate_path]))
    for path in paths:
        checkpoint = checkpoints[path] = load_checkpoint(path, windows)
        is_gate = checkpoint.settings.kind in GATE_KINDS
        if (is_gate and path in expert_paths.values()) or (not is_gate and path == gate_path):
            raise UserError(f"{path} is {'a gate, not a QA model' if is_gate else 'not a gate'}")
        is_int8 = is_int8_allowed and is_packable(checkpoint.model) and suits_int8(checkpoint.model.config)
        dtypes[path] = torch.float32 if is_int8 else float_dtype  # int8 is made from fp32, and works in it in between
        # Comparing weights reads them all into memory, so a model that has nothing to share is spared it.
        if is_packable(checkpoint.model) and (len(paths) > 1 or trunk_cache_gb):
            prefixes[path] = _share_layers(checkpoint, known_layers, dtypes[path])

    trunks = _shared_trunks(checkpoints, prefixes, device, dtypes, trunk_cache_gb)
    int8_trunks: dict[str, Trunk] = {}
    windowers: dict[str, Windower] = {}

    def assemble(checkpoint: Checkpoint, head: nn.Module | None) -> tuple[Network, Windower]:
        trunk, depth = trunks.get(checkpoint.name, (None, 0))
        dtype = dtypes[checkpoint.name]
        top = for_inference(make_top(checkpoint.model, head, depth, checkpoint.settings.gate_layers), device, dtype)
        is_icl = checkpoint.settings.kind == "icl"
        windower = PromptWindower.load(checkpoint) if is_icl else checkpoint.windower()
        network = Network(trunk, top, device)
        if is_int8_allowed:
            network = to_int8(network, windower, int8_trunks)
        return network, windowers.setdefault(windower.key, windower)

    known_layers.clear()  # so that each model's float layers are freed as soon as int8 ones replace them
    by_path = {}
    for path in dict.fromkeys(expert_paths.values()):
        checkpoint = checkpoints.pop(path)
        readout = Readout.load(checkpoint) if checkpoint.settings.kind == "icl" else SpanHead(checkpoint.model)
        by_path[path] = expert = Expert(*assemble(checkpoint, readout), checkpoint.settings, checkpoint.load_selector())
        if checkpoint.is_foreign and learned_to_abstain(expert):
            expert.settings = replace(expert.settings, null_threshold=0.0)
        if _allows_skimming(options, expert.settings):
            expert.skimming = to_skimming(expert.network, expert.windower)
    experts = {name: by_path[path] for name, path in expert_paths.items()}
    if gate_path is None:
        return Mixture(experts, None, options)
    checkpoint = checkpoints[gate_path]
    head = None if checkpoint.settings.kind == "classifier" else GateHead.load(checkpoint)
    network, windower = assemble(checkpoint, Pooling() if head else None)
    return Mixture(experts, Gate(network, head, windower, checkpoint.settings), options)


def _share_layers(checkpoint: Checkpoint, known: dict[str, nn.Module], dtype: torch.dtype) -> list[str]:
    """Swap the model's lower layers for equal ones that are loaded already. Returns its prefix fingerprints."""
    encoder, layers = checkpoint.model.base_model, layers_of(checkpoint.model)
    prefixes = prefix_fingerprints(checkpoint.model, checkpoint.settings.gate_layers)
    loaded = {parameter for module in known.values() for parameter in module.parameters()}
    encoder.embeddings = known.setdefault(prefixes[0], encoder.embeddings)
    for index, prefix in enumerate(prefixes[1:]):
        layers[index] = known.setdefault(prefix, layers[index])
    cast(layers[: len(prefixes) - 1].parameters(), dtype)
    # Weights are views of their mapped file, and any one of them would keep the whole file in memory.
    parameters = set(checkpoint.model.parameters())
    for parameter in parameters - loaded if parameters & loaded else ():
        if parameter.dtype == torch.float32:  # a cast has copied the others
            parameter.data = parameter.data.clone()
    return prefixes


def _shared_trunks(
    checkpoints: dict[str, Checkpoint],
    prefixes: dict[str, list[str]],
    device: torch.device,
    dtypes: dict[str, torch.dtype],
    cache_gb: float,
) -> dict[str, tuple[Trunk | None, int]]:
    """Models with the same first layer get one trunk, as deep as they all agree."""
    families = defaultdict(list)
    for path, fingerprints in prefixes.items():
        families[tuple(fingerprints[:2])].append(path)
    trunks: dict[str, tuple[Trunk | None, int]] = {}
    for paths in families.values():
        model = checkpoints[paths[0]].model
        # A fingerprint covers all that lies under it, so models that part never agree again.
        depth = sum(len(set(level)) == 1 for level in zip(*(prefixes[path] for path in paths), strict=False)) - 1
        if len(paths) == 1:  # alone, a model needs a trunk only to use the cache
            depth = min(depth, frozen_depth(model, None, is_bare=False)) if cache_gb else 0
        trunks |= dict.fromkeys(paths, (make_trunk(model, depth, device, dtypes[paths[0]], cache_gb), depth))
    return trunks
