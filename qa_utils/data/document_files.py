"""Which files of a folder are documents, what a sheet calls them, and the list of questions."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from qa_utils.cli import log
from qa_utils.data.documents import NOT_TEXT, read_text
from qa_utils.data.sheets import SHEET_SUFFIXES, question_key
from qa_utils.errors import UserError

MAX_QUESTIONS = 1_000
PAGE_START = b'<!doctype html>\n<meta name="generator" content="qa-adapt">'
CLUTTER = (".*", "~$*", "*~", "Thumbs.db", "desktop.ini", "__MACOSX")


def find_documents(paths: Sequence[Path], leave_out: Iterable[Path] = ()) -> list[Path]:
    """The named files, and the files in and under the named folders, each once."""
    seen = {path.resolve() for path in leave_out}
    documents = []
    for given in paths:
        if not given.exists():
            raise UserError(f"{given}: no such file or folder")
        for path in _files_under(given, set()) if given.is_dir() else [given]:
            if (real := Path(os.path.realpath(path))) in seen:
                continue
            seen.add(real)
            if NOT_TEXT.search(str(path)) or "\\" in path.name or path.name != path.name.strip():
                raise UserError(f"{str(path)!a}: a sheet cannot hold this file's name; rename it")
            if path != given and path.suffix.lower() in SHEET_SUFFIXES:
                log(f"{path} is a table, not a document, and is left out")
            elif path == given or not is_own_page(path):
                documents.append(path)
    if not documents:
        raise UserError(f"there are no documents in {', '.join(map(str, paths)) or 'an empty list'}")
    return documents


def _files_under(folder: Path, visited: set[Path]) -> Iterator[Path]:
    if folder.resolve() in visited:  # a link back to a folder above
        return
    visited.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if not any(path.match(pattern) for pattern in CLUTTER):
            yield from _files_under(path, visited) if path.is_dir() else [path]


def is_own_page(path: Path) -> bool:
    """Whether an earlier extraction wrote this file."""
    if path.suffix != ".html" or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(len(PAGE_START)) == PAGE_START


def name_in_sheet(document: Path, sheet: Path) -> str:
    """The document's path from the sheet's folder."""
    name = os.path.relpath(document, sheet.parent)
    if os.path.realpath(sheet.parent / name) != os.path.realpath(document):  # ".." leads out of a linked folder
        name = os.path.relpath(document.parent.resolve() / document.name, sheet.parent.resolve())
    return Path(name).as_posix()


def read_questions(path: Path, encoding: str) -> list[str]:
    """A question a line, without blank lines and repeats."""
    try:
        lines = NOT_TEXT.sub(" ", read_text(path, encoding, "--encoding")).split("\n")
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except OSError as error:
        raise UserError(f"--questions {path}: {error.strerror}. It is a text file with a question a line") from error
    questions: dict[str, str] = {}
    for line in filter(str.strip, lines):
        questions.setdefault(question_key(line), " ".join(line.split()))
    if not 1 <= len(questions) <= MAX_QUESTIONS:
        raise UserError(f"{path} has {len(questions):,} questions; it needs from 1 to {MAX_QUESTIONS:,}, one a line")
    return list(questions.values())
