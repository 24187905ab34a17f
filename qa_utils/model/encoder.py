"""A transformers model as a frozen trunk and a top. Both are views of the model's own modules."""

import copy
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from qa_utils.errors import UserError
from qa_utils.files import digest
from qa_utils.model.attention import ByteDropout, packed_attention
from qa_utils.model.batches import Batch
from qa_utils.model.checkpoints import first_position
from qa_utils.model.trunk import Trunk, TrunkCache, fingerprint

# The families on the fast path, and where each keeps its layers. Any other model runs whole and padded.
LAYERS = {
    "distilbert": "transformer.layer",
    "bert": "encoder.layer",
    "roberta": "encoder.layer",
    "xlm-roberta": "encoder.layer",
    "modernbert": "layers",
}
# The entries of a config that cannot change what an encoder's layers compute in prediction.
INERT_SETTINGS = re.compile(
    r"^_|dropout|label|classif|^(qa_settings|architectures|problem_type|dtype|transformers_version)$"
)


def is_packable(model: PreTrainedModel) -> bool:
    # A sequence classifier reads one window a row, so it cannot be packed.
    return model.config.model_type in LAYERS and not type(model).__name__.endswith("Classification")


def layers_of(model: PreTrainedModel) -> nn.ModuleList:
    """The model's stack of layers; empty if it has none to freeze, as with ALBERT's shared layer."""
    stacks = (module for module in model.base_model.modules() if isinstance(module, nn.ModuleList))
    return next((stack for stack in stacks if len(stack) == model.config.num_hidden_layers), nn.ModuleList())


def trunk_depth(model: PreTrainedModel) -> int:
    """How many layers the experts and the gate share with the generalist, by default."""
    return model.config.num_hidden_layers * 2 // 3


def frozen_depth(model: PreTrainedModel, requested: int | None, is_bare: bool) -> int:
    total = len(layers_of(model))
    if requested is not None and requested > total:
        raise UserError(f"--freeze_layers {requested} is more than the model's {total} layers")
    if requested is not None:
        return requested
    return 0 if is_bare else min(total, trunk_depth(model))


def config_fingerprint(model: PreTrainedModel) -> str:
    """Equal weights give equal outputs only under equal settings, such as the activation or the number of heads."""
    config = model.config.to_dict()
    return digest((key, str(config[key])) for key in sorted(config) if not INERT_SETTINGS.search(key))


def prefix_fingerprints(model: PreTrainedModel, depth: int | None = None) -> list[str]:
    """Entry k stands for the weights of the embeddings and the first k layers."""
    prefixes = [fingerprint(model.base_model.embeddings, config_fingerprint(model))]
    for layer in layers_of(model)[:depth]:
        prefixes.append(fingerprint(layer, prefixes[-1]))
    return prefixes


def cast(parameters: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
    """Unlike `Module.to`, this spares buffers: rotary frequencies need fp32."""
    for parameter in parameters:
        parameter.data = parameter.data.to(dtype)


def _view(module: nn.Module, path: str, replacement: nn.Module | None) -> nn.Module:
    """A shallow copy of `module` with one descendant replaced, if it has that descendant."""
    name, _, rest = path.partition(".")
    clone = copy.copy(module)
    clone._modules = dict(module._modules)
    if name in clone._modules:
        clone._modules[name] = _view(module.get_submodule(name), rest, replacement) if rest else replacement
    return clone


def _token_types(model: PreTrainedModel, token_type_ids: Tensor) -> dict[str, Tensor]:
    has_segments = getattr(model.config, "type_vocab_size", 0) > 1 or model.config.model_type == "xlnet"
    return {"token_type_ids": token_type_ids} if has_segments else {}


class _AlreadyEmbedded(nn.Module):
    def forward(self, input_ids: None = None, inputs_embeds: Tensor | None = None, *_: Any, **__: Any) -> Any:
        return inputs_embeds


class PackedLayers(nn.Module):
    """Layers `first` to `stop` of an encoder, with its embeddings when `first` is 0: (tokens, width) out."""

    def __init__(self, model: PreTrainedModel, first: int = 0, stop: int | None = None) -> None:
        super().__init__()
        AttentionInterface.register("packed", packed_attention)
        model.config._attn_implementation = "packed"
        encoder = _view(model.base_model, LAYERS[model.config.model_type], layers_of(model)[first:stop])
        encoder = _view(encoder, "pooler", None)
        if first:
            encoder = _view(encoder, "embeddings", _AlreadyEmbedded())
        self.encoder: Any = encoder if stop is None else _view(encoder, "final_norm", nn.Identity())

    @property
    def stack(self) -> nn.ModuleList:
        return self.encoder.get_submodule(LAYERS[self.encoder.config.model_type])

    def without_last(self, count: int) -> nn.Module:
        return _view(self, f"encoder.{LAYERS[self.encoder.config.model_type]}", self.stack[:-count])

    def forward(self, batch: Batch, hidden: Tensor | None = None) -> Tensor:
        if hidden is None:
            inputs = {"input_ids": batch.input_ids[None], **_token_types(self.encoder, batch.token_type_ids[None])}
        else:
            inputs = {"inputs_embeds": hidden[None]}
        inputs["position_ids"] = batch.position_ids[None] + first_position(self.encoder.config)
        return self.encoder(**inputs, pack=batch).last_hidden_state.squeeze(0)


class PaddedModel(nn.Module):
    """The plain path: each token's span logits or state after `stop` layers, or each window's class logits."""

    def __init__(self, model: PreTrainedModel, stop: int | None = None) -> None:
        super().__init__()
        self.model, self.stop = model, stop
        self.autocast_dtype = torch.float32

    def train(self, mode: bool = True) -> Self:
        """Frozen modules stay as in prediction, like a trunk. Apple's MPS refuses their dropout."""
        super().train(mode)
        for module in self.model.modules():
            parameters = list(module.parameters())
            if parameters and not any(parameter.requires_grad for parameter in parameters):
                module.eval()
        return self

    def forward(self, batch: Batch, hidden: None = None) -> Tensor:
        precision: AbstractContextManager = nullcontext()
        if self.autocast_dtype != torch.float32:
            precision = torch.autocast(batch.device.type, self.autocast_dtype)
        token_types = batch.token_type_ids.clone()
        if self.model.config.model_type == "xlnet":  # its closing <cls> is a segment of its own
            token_types[batch.tensor(batch.starts + batch.lengths - 1)] = 2
        inputs = _token_types(self.model, batch.pad(token_types))
        inputs["input_ids"] = batch.pad(batch.input_ids, self.model.config.pad_token_id or 0)
        with precision:
            output = self.model(**inputs, attention_mask=batch.mask.long(), output_hidden_states=bool(self.stop))
        if self.stop:
            return batch.unpad(output.hidden_states[self.stop])
        if "start_logits" in output:
            return batch.unpad(torch.stack([output.start_logits, output.end_logits], -1))
        return batch.unpad(output.last_hidden_state) if "last_hidden_state" in output else output.logits


class SpanHead(nn.Module):
    """A QA model's own head: (tokens, 2) start and end logits. On the plain path the model has applied it already."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        steps = [child for child in model.children() if child is not model.base_model and is_packable(model)]
        if model.config.model_type == "distilbert":  # it declares its dropout after the layer that it feeds
            steps.reverse()
        self.steps = nn.Sequential(*steps)

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self.steps(hidden)


class Top(nn.Module):
    """All that is trained: the layers above the trunk, and a head that takes (hidden states, batch)."""

    def __init__(self, layers: PackedLayers | PaddedModel, head: nn.Module | None) -> None:
        super().__init__()
        self.layers, self.head = layers, head

    def forward(self, batch: Batch, trunk_output: Tensor | None) -> Tensor:
        hidden = self.layers(batch, trunk_output)
        if self.head is None:
            return hidden.float()
        # Heads run in their weights' precision, because bf16 logits are so coarse that close spans would tie.
        with torch.autocast(batch.device.type, enabled=False):
            return self.head(hidden.to(next(self.head.parameters(), hidden).dtype), batch).float()


@dataclass
class Network:
    trunk: Trunk | None
    top: nn.Module
    device: torch.device

    def __call__(self, batch: Batch) -> Tensor:
        return self.top(batch, self.trunk(batch) if self.trunk else None)

    def modules(self) -> list[nn.Module]:
        return [self.trunk.layers, self.top] if self.trunk else [self.top]


def freeze_embeddings(model: PreTrainedModel) -> None:
    embeddings = getattr(model.base_model, "embeddings", None) or model.get_input_embeddings()
    embeddings.requires_grad_(False)


def make_top(model: PreTrainedModel, head: nn.Module | None, depth: int, stop: int | None = None) -> Top:
    """The part above `depth` frozen layers. It shares its weights with `model`."""
    if is_packable(model):
        top = Top(PackedLayers(model, depth, stop), head)
        for name, module in list(top.named_modules()):
            if isinstance(module, nn.Dropout):
                top.set_submodule(name, ByteDropout(module.p))
        return top
    if depth and not stop:
        *_, last_frozen = layers_of(model)[depth - 1].parameters()
        for parameter in model.base_model.parameters():  # the embeddings come first, whatever they are called
            parameter.requires_grad_(False)
            if parameter is last_frozen:
                break
    return Top(PaddedModel(model, stop), head)


def make_trunk(
    model: PreTrainedModel, depth: int, device: torch.device, dtype: torch.dtype, cache_gb: float = 0
) -> Trunk | None:
    """The embeddings and the first `depth` layers at `dtype`. `model` keeps its exact weights, for saving."""
    if not depth or not is_packable(model):
        return None
    view = PackedLayers(model, 0, depth)
    frozen = {id(each): nn.Parameter(each.data.to(dtype), requires_grad=False) for each in view.parameters()}
    layers = copy.deepcopy(view, frozen).eval()  # weights that need no cast are not copied
    key = fingerprint(layers, config_fingerprint(model))
    # A GPU recomputes the trunk faster than it could read it back.
    cache = TrunkCache(key, cache_gb) if cache_gb and device.type == "cpu" else None
    return Trunk(layers.to(device), key, cache)


def for_inference(top: Top, device: torch.device, dtype: torch.dtype) -> Top:
    """Change `top`, in place, to run at `dtype`."""
    if isinstance(top.layers, PaddedModel):
        top.layers.autocast_dtype = dtype  # not every architecture survives half-precision weights
    else:
        cast(top.layers.parameters(), dtype)
    return top.eval().requires_grad_(False).to(device)
