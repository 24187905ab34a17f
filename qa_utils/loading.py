"""Checkpoints to a mixture. Lower layers with equal weights are found here, kept once and run once."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from qa_utils.checkpoints import Checkpoint, load_checkpoint
from qa_utils.cli import UserError
from qa_utils.gates import Gate, GateHead, Pooling
from qa_utils.mixture import Expert, Mixture
from qa_utils.network import (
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
from qa_utils.options import DEFAULT_RUN, GENERALIST, AnswerOptions, WindowOptions
from qa_utils.prompts import PromptWindower
from qa_utils.readouts import Readout
from qa_utils.runtime import pick_dtype
from qa_utils.trunk import Trunk
from qa_utils.windows import Windower

GATE_KINDS = ("head", "mlp", "classifier")


def run_parts(run_dir: Path) -> tuple[dict[str, str], str | None]:
    """A run folder's experts by name, the generalist among them, and its gate."""
    if not run_dir.is_dir():
        raise UserError(f"{run_dir}: no such run folder")
    experts = {path.name: str(path) for path in sorted(run_dir.glob("experts/[!.]*")) if path.is_dir()}
    for part in (GENERALIST,) if experts else (GENERALIST, "icl", "base"):
        if (run_dir / part).is_dir():
            experts.setdefault(GENERALIST, str(run_dir / part))
    if not experts and (run_dir / "config.json").is_file():
        experts[GENERALIST] = str(run_dir)
    if not experts:
        raise UserError(f"{run_dir} holds no model: expected generalist, experts/NAME, icl or base in it")
    return experts, str(run_dir / "gate") if (run_dir / "gate").is_dir() else None


def find_models(named: dict[str, str], run_dir: Path | None) -> tuple[dict[str, str], str | None]:
    """The named experts alone or, with a run folder, in the place of its own. With neither, the default run's."""
    experts, gate = ({}, None) if named and not run_dir else run_parts(run_dir or DEFAULT_RUN)
    return experts | named, gate


def load_mixture(
    expert_paths: Mapping[str, str],
    gate_path: str | None,
    device: torch.device,
    options: AnswerOptions,
    windows: WindowOptions,
    trunk_cache_gb: float = 0,
) -> Mixture:
    dtype = pick_dtype(options.mixed_precision, device)
    checkpoints: dict[str, Checkpoint] = {}
    prefixes: dict[str, list[str]] = {}
    known_layers: dict[str, nn.Module] = {}
    for path in dict.fromkeys(filter(None, [*expert_paths.values(), gate_path])):
        checkpoint = checkpoints[path] = load_checkpoint(path, windows)
        is_gate = checkpoint.settings.kind in GATE_KINDS
        if (is_gate and path in expert_paths.values()) or (not is_gate and path == gate_path):
            raise UserError(f"{path} is {'a gate, not a QA model' if is_gate else 'not a gate'}")
        if is_packable(checkpoint.model):
            prefixes[path] = _share_layers(checkpoint, known_layers, dtype)

    trunks = _shared_trunks(checkpoints, prefixes, device, dtype, trunk_cache_gb)
    windowers: dict[str, Windower] = {}

    def assemble(checkpoint: Checkpoint, head: nn.Module | None) -> tuple[Network, Windower]:
        trunk, depth = trunks.get(checkpoint.name, (None, 0))
        top = for_inference(make_top(checkpoint.model, head, depth, checkpoint.settings.gate_layers), device, dtype)
        is_icl = checkpoint.settings.kind == "icl"
        windower = PromptWindower.load(checkpoint) if is_icl else Windower(checkpoint.tokenizer, checkpoint.settings)
        network = Network(trunk, top, device)
        if options.torch_compile:
            network.compile(dtype)
        return network, windowers.setdefault(windower.key, windower)

    experts = {}
    for name, path in expert_paths.items():
        checkpoint = checkpoints[path]
        readout = Readout.load(checkpoint) if checkpoint.settings.kind == "icl" else SpanHead(checkpoint.model)
        experts[name] = Expert(*assemble(checkpoint, readout), checkpoint.settings)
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
    dtype: torch.dtype,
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
        trunks |= dict.fromkeys(paths, (make_trunk(model, depth, device, dtype, cache_gb), depth))
    return trunks
