"""The answers of an unfinished extraction, on disk: memory stays flat, and a stopped job continues."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path

from qa_utils.data.documents import Document
from qa_utils.errors import UserError
from qa_utils.files import digest
from qa_utils.predict.extraction import Answered, Cell


def file_state(path: Path) -> list[object]:
    """Changes whenever the file does."""
    stat = path.stat() if os.access(path, os.R_OK) else None
    return [str(path.absolute()), stat and stat.st_size, stat and stat.st_mtime_ns]


class Progress:
    def __init__(self, database: sqlite3.Connection, job: str, documents: list[Path]) -> None:
        self.database = database
        # Taken before any file is read, so that a file which changes meanwhile is read again by the next run.
        self.keys = {path: digest([job, file_state(path)]) for path in documents}

    def has(self, path: Path) -> bool:
        return bool(self.database.execute("SELECT 1 FROM answered WHERE key = ?", [self.keys[path]]).fetchone())

    def put(self, answered: Answered) -> None:
        result = json.dumps([asdict(answered.document), [asdict(cell) for cell in answered.cells]], ensure_ascii=False)
        self.database.execute("REPLACE INTO answered VALUES (?, ?)", [self.keys[answered.path], result])

    def get(self, path: Path) -> Answered:
        (result,) = self.database.execute("SELECT result FROM answered WHERE key = ?", [self.keys[path]]).fetchone()
        document, cells = json.loads(result)
        return Answered(path, Document(**document), [Cell(**cell) for cell in cells])


@contextmanager
def open_progress(sheet: Path, job: str, documents: list[Path]) -> Iterator[Progress]:
    """`job` is a fingerprint of the questions, models and flags. The file goes once the block has succeeded."""
    path = sheet.with_name(f".{sheet.name}.progress")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")  # a second job on this sheet is refused
            database.executescript(
                "BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS answered (key TEXT PRIMARY KEY, result TEXT); COMMIT"
            )
            yield Progress(database, job, documents)
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise UserError(f"another extraction is writing {sheet}") from error
        raise UserError(f"cannot keep the job's progress in {path}: {error}. If it is damaged, delete it") from error
    path.unlink(missing_ok=True)
