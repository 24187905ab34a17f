"""Tables and results as report.md and report.html."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from qa_utils.files import atomic_path
from qa_utils.report.results import BINS, KINDS
from qa_utils.report.tables import Section, duration

PAGE_FILE = "report.html"
MARKUP = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


def escape_markdown(text: str) -> str:
    return MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def markdown(sections: Sequence[Section]) -> Iterator[str]:
    yield "# Results"
    for folder, notes, tables in sections:
        yield f"## {escape_markdown(folder.name)}"
        yield from map(escape_markdown, notes if tables else ["This folder has trained models, but no answers."])
        for table in tables:
            rule = ["---" if at < table.label_columns else "---:" for at in range(len(table.header))]
            lines = [table.header, rule, *(map(escape_markdown, row) for row in table.rows)]
            yield f"### {table.title}"
            yield "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
            yield from map(escape_markdown, table.notes)


def render(template: str, **values: object) -> str:
    """Fill one of this folder's templates. Every value is escaped, so users' text stays text."""
    return _templates().get_template(template).render(**values)


@cache
def _templates() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader("qa_utils.report", ".")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def write_pages(sections: Sequence[Section], folder: Path) -> list[Path]:
    pages = {
        folder / "report.md": "\n\n".join(markdown(sections)) + "\n",
        folder / PAGE_FILE: render("page.html", sections=sections, bins=BINS, kinds=KINDS, duration=duration),
    }
    for path, content in pages.items():
        with atomic_path(path) as temporary:
            temporary.write_text(content, encoding="utf-8", errors="replace")  # a folder's name need not be UTF-8
    return list(pages)
