"""Flags in, errors out. Imports nothing heavy, so that --help is instant."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import Field, fields, is_dataclass
from typing import Any, TypeVar

import tyro

Options = TypeVar("Options")
FLAG_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
KEEP_FREED_MEMORY = {-1: 1 << 28, -3: 1 << 25}  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, in bytes


class UserError(Exception):
    """A fault in the input or the flags. Its message names the cause, and scripts print it without a traceback."""


def parse(options: type[Options], argv: Sequence[str] | None, description: str | None) -> Options:
    """Make flags of a dataclass's fields, nested dataclasses included, and help texts of their docstrings."""
    argv = sys.argv[1:] if argv is None else argv
    parsed = tyro.cli(options, args=argv, description=description, use_underscores=True, config=FLAG_STYLE)
    given = [word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")]
    for field, value in _flag_values(parsed):
        if isinstance(value, tuple) and given.count(field.name) > 1:  # the last would win, and files would be lost
            raise UserError(f"--{field.name} is given more than once; list all its values after one --{field.name}")
    return parsed


def _flag_values(*options: Any) -> Iterator[tuple[Field, Any]]:
    for each in options:
        for field in fields(each):
            value = getattr(each, field.name)
            yield from _flag_values(value) if is_dataclass(value) else [(field, value)]


def to_flags(*options: Any) -> list[str]:
    """The flags that `parse` would turn into these dataclasses."""
    flags = []
    for field, value in _flag_values(*options):
        if isinstance(value, tuple) and value:
            flags += [f"--{field.name}", *value]
        elif value != field.default:
            flags.append(f"--{field.name}" if value is True else f"--{field.name}={value}")
    return flags


def report(message: str) -> None:
    """Tell the user, once however many processes the launch has."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr)


def run(main: Callable[[], object]) -> None:
    """Run a script's `main`, turning bad input and failed file operations into a one-line exit."""
    # Otherwise the collector spends over a second on the objects that PyTorch and transformers make at import.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if platform.libc_ver()[0] == "glibc":  # which would return each layer's activations, and fault them in again
        for option, size in KEEP_FREED_MEMORY.items():
            ctypes.CDLL(None).mallopt(option, size)
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
