"""Writing that leaves a whole file or none, and the place for caches."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import BaseFileLock, Timeout

from qa_utils.errors import UserError

PRIVATE_CACHES = ("windows", "trunk", "scratch")  # closed whenever any cache is used, as older ones lie open


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once the block has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:  # a full disk's error names no file, and others name the temporary one
        if error.filename in (None, str(temporary)):
            raise OSError(error.errno, error.strerror or str(error), str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8")


def write_jsonl(path: Path, records: Iterable[Any]) -> None:
    with atomic_path(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False, allow_nan=False) + "\n" for record in records)


def digest(parts: Iterable[Any]) -> str:
    """A fingerprint of values that JSON can hold."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(json.dumps(part, sort_keys=True).encode() + b"\n")
    return hasher.hexdigest()


def checksum(path: Path, algorithm: Callable[[], Any] = xxhash.xxh3_128) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def cache_dir(name: str) -> Path:
    """A folder whose contents can be deleted between runs. They hold users' text, so only the owner may look in."""
    root = Path(os.environ.get("QA_ADAPT_CACHE") or "~/.cache/qa-adapt").expanduser()
    with suppress(OSError):  # whoever writes there next gets the error, and names the file
        (root / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in {name, *PRIVATE_CACHES}:
        with suppress(OSError):
            (root / folder).chmod(0o700)
    return root / name


def acquire(lock: BaseFileLock, folder: Path) -> None:
    """Take the lock that keeps other jobs out of a folder."""
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"another job is writing to {folder}; wait for it, or stop it. "
            f"If it was killed on another machine, delete {lock.lock_file}"
        ) from None


def release(lock: BaseFileLock, made_folders: Iterable[Path]) -> None:
    """Give a lock back. Empty folders go with it, since they would pass for a stopped job."""
    if not lock.is_locked:
        return
    with suppress(OSError):  # Windows keeps an open file
        Path(lock.lock_file).unlink()
    lock.release()
    for folder in made_folders:
        with suppress(OSError):
            folder.rmdir()
