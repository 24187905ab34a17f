"""Small tensors that are worked out from a model once, and kept on disk for later loads."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash
from safetensors.torch import load, save
from torch import Tensor

from qa_utils.files import atomic_path

CHECKSUM_BYTES = 16


def cached_tensors(path: Path, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """A missing, damaged or unwritable file costs only time."""
    with suppress(OSError):
        stored = path.read_bytes()
        checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
        if checksum == xxhash.xxh3_128_digest(content):
            return load(content)
    tensors = compute()
    content = save(tensors)
    with suppress(OSError), atomic_path(path) as temporary:
        temporary.write_bytes(xxhash.xxh3_128_digest(content) + content)
    return tensors
