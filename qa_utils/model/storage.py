"""Store the weights that several models share once, while each folder stays a whole transformers checkpoint.

A model is cut into shards: its embeddings, each layer, and the rest. A shard is named after its content, and equal
shards are hard links to one file. Symbolic links would break when a folder is copied alone.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from transformers import MODEL_MAPPING, AutoConfig

from qa_utils.errors import UserError
from qa_utils.files import atomic_path
from qa_utils.run_dir import is_finished_model

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SHARD_PATTERN = "model-*.safetensors"


def share_weights(model_folders: Iterable[Path]) -> None:
    """Rewrite each finished model as shards, and link the equal ones.

    Files are replaced, never changed in place, since another run may link to them. Each folder loads at every moment.
    """
    stored: dict[str, Path] = {}  # the first file of each shard, by its name
    for folder in model_folders:
        if not is_finished_model(folder):
            continue
        try:
            if sources := _weight_files(folder):
                _rewrite(folder, sources, stored)
        except (SafetensorError, ValueError, KeyError) as error:
            raise UserError(f"{folder} is broken: cannot read its weights: {error}") from error


def _weight_files(folder: Path) -> set[Path]:
    """The files that transformers would load: it prefers the single file to an index."""
    if (folder / SINGLE_FILE).exists():
        return {folder / SINGLE_FILE}
    if (folder / INDEX_FILE).exists():
        return {folder / name for name in json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()}
    return set()


def _rewrite(folder: Path, sources: set[Path], stored: dict[str, Path]) -> None:
    weight_map: dict[str, str] = {}
    total_size = 0
    locations = _locate_tensors(sources)
    prefix = _missing_prefix(folder, locations)
    for keys in _group_by_layer(locations):
        tensors = {prefix + key: _read_tensor(locations[key], key) for key in keys}
        content = save(tensors, metadata={"format": "pt"})
        shard = folder / SHARD_PATTERN.replace("*", xxhash.xxh3_128_hexdigest(content))
        is_linked = shard.name in stored and _link(stored[shard.name], shard)
        if not is_linked and shard not in sources:
            _write(shard, content)
        stored.setdefault(shard.name, shard)
        weight_map |= dict.fromkeys(tensors, shard.name)
        total_size += sum(tensor.nbytes for tensor in tensors.values())

    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    _write(folder / INDEX_FILE, json.dumps(index, indent=2, sort_keys=True).encode())
    for path in [folder / SINGLE_FILE, *folder.glob(SHARD_PATTERN)]:
        if path.name not in weight_map.values():
            path.unlink(missing_ok=True)


def _locate_tensors(sources: set[Path]) -> dict[str, Path]:
    locations: dict[str, Path] = {}
    for path in sources:
        with safe_open(path, framework="pt") as file:
            locations |= dict.fromkeys(file.keys(), path)
    return locations


def _read_tensor(path: Path, key: str) -> Tensor:
    with safe_open(path, framework="pt") as file:
        return file.get_tensor(key)


def _missing_prefix(folder: Path, keys: Iterable[str]) -> str:
    """A gate is a bare encoder, whose keys lack the `roberta.` of a QA model's. AutoModel loads either form."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    prefix = MODEL_MAPPING[type(config)].base_model_prefix + "."
    return "" if any(key.startswith(prefix) for key in keys) else prefix


def _group_by_layer(keys: Iterable[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for key in sorted(keys):
        layer = re.match(r".*?(\bembeddings|\.\d+)\.", key)
        groups[layer[0] if layer else "other"].append(key)
    return list(groups.values())


def _link(source: Path, target: Path) -> bool:
    """False where the file system has no hard links, or the two lie on different ones."""
    with suppress(OSError), atomic_path(target) as temporary:
        temporary.hardlink_to(source)
    return target.exists() and target.samefile(source)


def _write(path: Path, content: bytes) -> None:
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # the old weights are deleted next
