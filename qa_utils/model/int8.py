"""Float networks to int8 ones: transformers' own layers, with their linear modules swapped. Heads stay in fp32."""

import copy
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from transformers import PretrainedConfig

from qa_utils.data.windows import Window, Windower
from qa_utils.files import cache_dir, digest
from qa_utils.model.batches import Batch
from qa_utils.model.checkpoints import first_position
from qa_utils.model.encoder import Network, PackedLayers, Top, config_fingerprint
from qa_utils.model.int8_linear import Int8Linear, measure_inputs
from qa_utils.model.tensor_cache import cached_tensors
from qa_utils.model.trunk import Trunk

FAMILIES = ("distilbert", "bert", "roberta", "xlm-roberta")  # those whose int8 outputs were compared with fp32
LEAST_WIDTH = 256  # in a narrower model, rounding the inputs costs what the products save
RECIPE = 2  # part of the caches' keys: raise it with any change to what is measured, or to how values are rounded
# Inputs are measured on this model-written text, so that no answer depends on what else a user has asked.
SAMPLE_QUESTION = "When did the harbour ferry start running again?"
SAMPLE_CONTEXT = (
    "The ferry between Port Alder and the Keln Islands started running again on 14 March 2019, after a storm had "
    'closed the harbour for 11 weeks. "We lost nearly $2.4 million," the town\'s mayor told reporters, "but nobody '
    'was hurt!" Under Section 7(b) of the lease, the Operator shall repair the pier within thirty (30) days; '
    "otherwise, either party may terminate. Biologists found that salt water inhibits an enzyme (ATPase) in 63% of "
    "the samples. I took the boat twice, and honestly it's great: cheap, clean and quick. Why would anyone drive?"
)
Measures = dict[str, Tensor]  # by "linear module's name/measure"


def has_fast_int8(device: torch.device) -> bool:
    """x86 CPUs from AVX2 on. With AMX, bf16 is fast too, and the two have not been compared."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    is_built = torch.backends.mkldnn.is_available()
    return device.type == "cpu" and is_x86 and is_built and not torch.cpu._is_amx_tile_supported()


def suits_int8(config: PretrainedConfig) -> bool:
    return config.model_type in FAMILIES and config.hidden_size >= LEAST_WIDTH


@torch.no_grad()
def to_int8(network: Network, windower: Windower, trunks: dict[str, Trunk] | None = None) -> Network:
    """An int8 copy of an fp32 network in eval mode, or the network itself where int8 does not apply.

    Pass the same `trunks` for networks that share a trunk, and their copies share one too.
    """
    top, trunk = network.top, network.trunk
    if not (has_fast_int8(network.device) and isinstance(top, Top) and isinstance(top.layers, PackedLayers)):
        return network
    config = top.layers.encoder.config
    if not suits_int8(config):
        return network
    sample = _sample(windower, config)
    settings = config_fingerprint(top.layers.encoder)
    salt = digest([RECIPE, sample.input_ids.tolist(), sample.context_type, settings, trunk and trunk.key])
    path = cache_dir("int8") / _weights_key(top, sample, salt)
    measures = cached_tensors(path, lambda: _measure(trunk, top, Batch([sample], network.device)))

    int8_top = Top(_swap_linears(top.layers, "top", measures), top.head).eval()
    if trunk is None:
        return Network(None, int8_top, network.device)
    trunks = {} if trunks is None else trunks
    key = digest([salt, "int8"])
    if key not in trunks:
        cache = copy.copy(trunk.cache)
        if cache:
            cache.trunk_key = key
        trunks[key] = Trunk(_swap_linears(trunk.layers, "trunk", measures), key, cache)
    return Network(trunks[key], int8_top, network.device)


def _weights_key(top: Top, sample: Window, salt: str) -> str:
    hasher = xxhash.xxh3_128(salt.encode())
    for name, weights in top.named_parameters():
        # The words' vectors can be most of a model, and stay out of memory until they are read.
        used = weights[sample.input_ids] if name.endswith("word_embeddings.weight") else weights
        hasher.update(used.detach().contiguous().numpy().data)
    return hasher.hexdigest()


def _sample(windower: Windower, config: PretrainedConfig) -> Window:
    """Its length ignores the window options, so that they do not change the weights."""
    question, context = windower.tokenize([SAMPLE_QUESTION, SAMPLE_CONTEXT])
    room = config.max_position_embeddings - first_position(config) - len(windower.closing)
    prefix = (windower.opening + question + windower.separator)[: room // 2]
    context = context[: room - len(prefix)]
    input_ids = np.concatenate([prefix, context, windower.closing], dtype=np.int32)
    return Window(input_ids, len(prefix), len(context), 0, windower.context_type)


def _linears(module: nn.Module, prefix: str) -> dict[str, nn.Linear]:
    return {name: each for name, each in module.named_modules(prefix=prefix) if isinstance(each, nn.Linear)}


def _measure(trunk: Trunk | None, top: Top, sample: Batch) -> Measures:
    linears = _linears(top.layers, "top") | (_linears(trunk.layers, "trunk") if trunk else {})
    names, measures = {linear: name for name, linear in linears.items()}, Measures()

    def record(linear: nn.Linear, inputs: tuple[Tensor]) -> None:
        for measure, value in measure_inputs(linear, inputs[0].flatten(0, -2)).items():
            measures[f"{names[linear]}/{measure}"] = value

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # fp32 sums round differently on more, and int8 weights would then differ too
    try:
        with ExitStack() as hooks:
            for linear in names:
                hooks.enter_context(linear.register_forward_pre_hook(record))
            trunk_output = trunk.layers(sample) if trunk else None
            top.layers(sample, trunk_output)
    finally:
        torch.set_num_threads(threads)
    return measures


def _swap_linears(layers: Any, prefix: str, measures: Measures) -> Any:
    """A copy that shares all other weights with `layers`."""
    replacements: dict[int, Any] = {id(parameter): parameter for parameter in layers.parameters()}
    for name, linear in _linears(layers, prefix).items():
        replacements[id(linear)] = Int8Linear(
            linear,
            mean=measures[f"{name}/mean"],
            smoothing=measures[f"{name}/smoothing"],
            zero_point=measures[f"{name}/zero_point"],
        )
    return copy.deepcopy(layers, replacements)
