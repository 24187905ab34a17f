"""Parsing flags, logging and exiting. Imports nothing heavy, so that --help is instant."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import tyro

from qa_utils.errors import TrainingStopped, UserError

VERSION = "0.3.0"
EXIT_STOPPED = 75  # EX_TEMPFAIL: not finished, so nothing that depends on this run may start
FLAG_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
Options = TypeVar("Options")


def parse(options: type[Options], argv: Sequence[str] | None, description: str | None) -> Options:
    """Make flags of a dataclass's fields, nested dataclasses included, and help texts of their docstrings."""
    argv = sys.argv[1:] if argv is None else argv
    if "--version" in argv:
        print(f"qa-adapt {VERSION}")
        raise SystemExit(0)
    parsed = tyro.cli(options, args=argv, description=description, use_underscores=True, config=FLAG_STYLE)
    given = [word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")]
    for name, kind in _flag_types(options):
        if get_origin(kind) is tuple and given.count(name) > 1:  # the last would win, and files would be lost
            raise UserError(f"--{name} is given more than once; list all its values after one --{name}")
    return parsed


def from_keywords(options: type[Options], keywords: dict[str, Any]) -> Options:
    """The options that a script's flags would give, from Python keywords of the same names."""
    if unknown := keywords.keys() - dict(_flag_types(options)).keys():
        raise UserError(f"there is no option {', '.join(sorted(unknown))}")

    def build(group: Any) -> Any:
        values = {}
        for field in fields(group):
            if is_dataclass(field.type):
                values[field.name] = build(field.type)
            elif field.name in keywords:
                values[field.name] = _as_flag(field.name, keywords[field.name], field.type)
        return group(**values)

    return build(options)


def _flag_types(options: Any) -> Iterator[tuple[str, Any]]:
    for field in fields(options):
        if is_dataclass(field.type):
            yield from _flag_types(field.type)
        else:
            yield field.name, field.type


def _as_flag(name: str, value: Any, kind: Any) -> Any:
    """Python callers pass paths for strings, strings for paths, and one value for a list."""
    if get_origin(kind) is tuple:
        values = [value] if isinstance(value, str | os.PathLike) else value
        return tuple(_as_flag(name, each, get_args(kind)[0]) for each in values)
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise UserError(f"unknown {name} {value!r}; choose from {', '.join(get_args(kind))}")
    if isinstance(value, str | os.PathLike):
        return Path(value) if Path in (kind, *get_args(kind)) else os.fspath(value)
    return value


def log(message: str) -> None:
    """Tell the user, once however many processes the launch has."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr)


def echo(text: str) -> None:
    """Print a result. What the console cannot show is escaped, also when the caller did not come through `run`."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def run(main: Callable[[], object]) -> None:
    """Run a script's `main`, turning bad input and failed file operations into a one-line exit."""
    # Collect garbage rarely: scanning the objects that PyTorch and transformers make at import takes over a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a cp1252 console cannot show every user's text
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except TrainingStopped as stop:
        log(str(stop))
        sys.exit(EXIT_STOPPED)
    except KeyboardInterrupt:
        sys.exit(130)
