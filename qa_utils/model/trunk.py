"""The frozen lower layers, run once per window: their output stays on the window and, in training, on disk."""

import os
import shutil
from contextlib import suppress

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from qa_utils.data.windows import Window
from qa_utils.files import atomic_path, cache_dir
from qa_utils.model.batches import Batch


def fingerprint(module: nn.Module, salt: str = "") -> str:
    """A digest of a module's weights."""
    hasher = xxhash.xxh3_128(salt.encode())
    for parameter in module.parameters():
        hasher.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


class TrunkCache:
    """A file per window, named by content, so that the generalist, the experts and the gate all find it."""

    def __init__(self, trunk_key: str, limit_gb: float) -> None:
        self.folder, self.trunk_key = cache_dir("trunk"), trunk_key
        self.folder.mkdir(parents=True, exist_ok=True)
        files = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):  # another process is pruning too
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        used = sum(size for _, size, _ in files)
        limit = min(limit_gb * 1e9, (used + shutil.disk_usage(self.folder).free) / 2)
        # The least recently used files go, until half of the space is free for this run.
        for _, size, path in sorted(files):
            if used > limit / 2:
                path.unlink(missing_ok=True)
                used -= size
        world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        self.free_bytes = (limit - used) / world

    def get(self, window: Window, layers: nn.Module) -> Tensor:
        hasher = xxhash.xxh3_128(f"{self.trunk_key} {window.context_start} {window.context_type}".encode())
        hasher.update(window.input_ids.tobytes())
        path = self.folder / hasher.hexdigest()
        with suppress(OSError, SafetensorError, KeyError):  # not there yet, just pruned, or damaged
            output = load(path.read_bytes())["output"]  # read whole, since another job may prune a mapped file
            os.utime(path)
            return output
        # Alone in its batch, a window's rounding cannot depend on what was cached before.
        output = layers(Batch([window], torch.device("cpu")))
        if output.nbytes <= self.free_bytes:
            self.free_bytes -= output.nbytes
            with suppress(OSError), atomic_path(path) as temporary:  # a full disk costs only the speed-up
                temporary.write_bytes(save({"output": output}))
        return output


class Trunk:
    def __init__(self, layers: nn.Module, key: str, cache: TrunkCache | None = None) -> None:
        self.layers, self.key, self.cache = layers, key, cache

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Tensor:
        new = [window for window in batch.windows if self.key not in window.trunk_outputs]
        if new:
            if self.cache:
                outputs = [self.cache.get(window, self.layers) for window in new]
            else:
                rest = batch if len(new) == len(batch.windows) else Batch(new, batch.device)
                outputs = self.layers(rest).split(rest.lengths)
            for window, output in zip(new, outputs, strict=True):
                window.trunk_outputs[self.key] = output
        return torch.cat([window.trunk_outputs[self.key] for window in batch.windows])
