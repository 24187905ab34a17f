"""Flags in, errors out. Imports nothing heavy, so that --help is instant."""

import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import tyro

Options = TypeVar("Options")
FLAG_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff)


class UserError(Exception):
    """A fault in the input or the flags. Its message names the cause, and scripts print it without a traceback."""


def parse(options: type[Options], argv: Sequence[str] | None, description: str | None) -> Options:
    """Make flags of a dataclass's fields, nested dataclasses included, and help texts of their docstrings."""
    return tyro.cli(options, args=argv, description=description, use_underscores=True, config=FLAG_STYLE)


def run(main: Callable[[], object]) -> None:
    """Run a script's `main`, turning bad input and failed file operations into a one-line exit."""
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
