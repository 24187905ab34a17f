"""Ask a list of questions of a folder of documents, and write the answers as a sheet.

    python extract.py --sample --output_file answers.xlsx
    python extract.py --documents reports --questions questions.txt --output_file answers.xlsx
    python adapt.py --train_file answers.xlsx --run_dir runs/mine      # once you have corrected and checked some rows
    python extract.py --run_dir runs/mine --documents reports --questions questions.txt --output_file answers.xlsx

It reads text, Markdown, PDF, Word and HTML. Beside the sheet, an HTML page shows each answer in its document.
Run again, it continues a stopped job, and keeps the rows that you checked or edited and the columns that you added.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from qa_utils.cli import VERSION, from_keywords, log, parse, run
from qa_utils.data.corrections import CHANGED, Corrections
from qa_utils.data.document_files import find_documents, is_own_page, name_in_sheet, read_questions
from qa_utils.data.documents import Document
from qa_utils.data.sheet_labels import log_list
from qa_utils.data.sheets import SHEET_SUFFIXES, Row, write_csv
from qa_utils.data.workbooks import MAX_ROWS
from qa_utils.errors import UserError
from qa_utils.files import atomic_path, digest
from qa_utils.options import DEFAULT_MODEL, AnswerOptions, ExpertOptions, WindowOptions, require
from qa_utils.predict.extraction import ACCEPT_FROM, answer_documents, cell_rows
from qa_utils.predict.progress import Progress, file_state, open_progress
from qa_utils.report.highlights import write_page
from qa_utils.report.precision import run_threshold
from qa_utils.report.workbook import write_workbook
from qa_utils.run_dir import GENERALIST, RunModels, find_models

SAMPLE = Path(__file__).parent / "sample_data"


@dataclass(frozen=True)
class Options:
    models: ExpertOptions
    answering: AnswerOptions
    windows: WindowOptions
    documents: tuple[Path, ...] = ()
    """Files, and folders to read with all that is under them."""
    questions: Path | None = None
    """A text file with a question a line."""
    output_file: Path = Path("answers.xlsx")
    """The sheet, .xlsx or .csv. The page goes beside it, as .html."""
    run_dir: Path | None = None
    """A run folder that adapt.py wrote. Without it or --generalist, the untuned default model answers."""
    gate: str | None = None
    """The folder of a gate."""
    sample: bool = False
    """Copy the sample documents and questions to `sample` beside the sheet, and read them."""
    encoding: str = "utf-8"
    """The encoding of the questions and of an earlier CSV sheet, such as cp1252 or utf-16."""
    document_encoding: str = "utf-8"
    """The encoding of text and Markdown documents."""
    precision: float | None = None
    """Mark for review all but the cells that the run's dev questions show to be this often right, such as 0.9."""

    def __post_init__(self) -> None:
        require(self, "precision", 0, 1)


@dataclass(frozen=True)
class Extraction:
    sheet: Path
    page: Path
    documents: int
    cells: int
    to_review_first: int  # cells
    unread: dict[str, str]  # the status of each document that was not read in full


def copy_sample(folder: Path) -> Path:
    """Installed, the sample lies deep in site-packages, where a sheet's links should not lead."""
    (folder / "documents").mkdir(parents=True, exist_ok=True)
    for source in [SAMPLE / "questions.txt", SAMPLE / "corrected.csv", *(SAMPLE / "documents").iterdir()]:
        if not (target := folder / source.relative_to(SAMPLE)).exists():
            shutil.copyfile(source, target)
    return folder


def list_inputs(options: Options) -> tuple[list[Path], list[str]]:
    """The documents and the questions. Whatever can be refused is refused here, before a model loads."""
    sheet, page = options.output_file, options.output_file.with_suffix(".html")
    if not options.documents or not options.questions:
        raise UserError("give --documents and --questions, or try --sample")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("extraction runs in one process; for several, give each its own documents and --output_file")
    if page.exists() and not is_own_page(page):
        raise UserError(f"{page} exists and would be replaced by the page of answers; choose another --output_file")
    questions = read_questions(options.questions, options.encoding)
    documents = find_documents(options.documents, leave_out=[sheet, page, options.questions])
    if sheet.suffix.lower() == ".xlsx" and len(documents) * len(questions) > MAX_ROWS:
        raise UserError(f"a workbook holds {MAX_ROWS:,} rows, too few for this job; use a .csv as --output_file")
    Corrections.read(sheet, options.encoding)
    return documents, questions


def job_fingerprint(options: Options, models: RunModels, questions: list[str]) -> str:
    """Changes with anything, other than the documents, that would change an answer."""
    folders = [Path(path) for path in [*models.experts.values(), models.gate] if path]
    files = [file_state(file) for folder in folders for file in sorted(folder.glob("*"))]
    flags = [asdict(options.answering), asdict(options.windows), options.document_encoding]
    return digest([VERSION, questions, asdict(models), files, flags])


def answer_remaining(
    options: Options, models: RunModels, documents: list[Path], questions: list[str], progress: Progress
) -> None:
    remaining = [path for path in documents if not progress.has(path)]
    if done := len(documents) - len(remaining):
        log(f"Continuing: {done:,} of the {len(documents):,} documents are answered already")
    if not remaining:
        return

    from tqdm import tqdm

    from qa_utils.predict.loading import load_mixture
    from qa_utils.runtime import start_processes

    mixture = load_mixture(models, start_processes().device, options.answering, options.windows)
    log(f"Answering with {', '.join(models.experts.values())}")
    answers = answer_documents(mixture, remaining, questions, options.document_encoding)
    for answered in tqdm(answers, "documents", len(documents), initial=done, leave=False, disable=None, smoothing=0):
        progress.put(answered)


def back_up(sheet: Path) -> None:
    """The new sheet has the old one's text, but not its formulas, colours or comments."""
    folder = sheet.with_name(f".{sheet.name}.backups")
    folder.mkdir(exist_ok=True)
    copies = (folder / f"{number}{sheet.suffix}" for number in count(1))
    log(f"The earlier sheet is kept as {shutil.copy2(sheet, next(copy for copy in copies if not copy.exists()))}")


def write_outputs(
    options: Options, documents: list[Path], questions: list[str], progress: Progress, accept_from: float
) -> Extraction:
    sheet, page = options.output_file, options.output_file.with_suffix(".html")
    names = {path: name_in_sheet(path, sheet) for path in documents}
    corrections = Corrections.read(sheet, options.encoding)  # only now: it may have been corrected during the job
    if corrections.missing(sheet):
        corrections.follow_moves(sheet, [(names[path], progress.get(path).document.fingerprint) for path in documents])

    def merged() -> Iterator[tuple[str, Document, list[list[Row]]]]:
        for path, name in names.items():
            answered = progress.get(path)
            fresh = [cell_rows(name, answered.document, cell, accept_from) for cell in answered.cells]
            yield name, answered.document, corrections.merge(name, answered.document, fresh)

    unread, changed, urgent = {}, [], 0

    def tallied() -> Iterator[tuple[str, list[list[Row]]]]:
        nonlocal urgent
        for name, document, cells in merged():
            if document.status:
                unread[name] = document.status
            if any(row["status"] == CHANGED for cell in cells for row in cell):
                changed.append(name)
            urgent += sum(cell[0]["review"] == "first" for cell in cells)
            yield name, cells

    with atomic_path(page) as temporary:
        write_page(temporary, sheet.name, list(names.values()), merged())
    table = chain(tallied(), corrections.left_over(sheet, set(names.values())))
    with atomic_path(sheet.resolve()) as temporary:
        if sheet.suffix.lower() == ".csv":
            write_csv(temporary, (row for _, cells in table for cell in cells for row in cell), corrections.own_columns)
        else:
            write_workbook(temporary, table, questions, corrections.own_columns, earlier=sheet)
        if sheet.exists():
            back_up(sheet)
            shutil.copymode(sheet, temporary)

    log_list("Documents that moved, with their rows", [f"{old} -> {new}" for old, new in corrections.moved.items()])
    log_list("Documents that are missing, whose corrected rows are kept", corrections.missing(sheet))
    log_list("Documents that have changed since you corrected their rows", changed)
    log_list("Rows that were edited but not checked: they are kept, but teach nothing yet", corrections.unchecked())
    log_list("Not read, or not in full", [f"{name}: {status}" for name, status in unread.items()])
    return Extraction(sheet, page, len(documents), len(documents) * len(questions), urgent, unread)


def run_extraction(options: Options) -> Extraction:
    if options.output_file.suffix.lower() not in SHEET_SUFFIXES:
        raise UserError(f"--output_file {options.output_file}: its name must end in .xlsx or .csv")
    if options.sample and options.documents:
        raise UserError("--sample brings its own documents, so leave out --documents")
    if options.sample:
        folder = copy_sample(options.output_file.parent / "sample")
        questions_file = options.questions or folder / "questions.txt"
        options = replace(options, documents=(folder / "documents",), questions=questions_file)
    documents, questions = list_inputs(options)
    named = options.models.paths()
    if not named and not options.run_dir:
        named = {GENERALIST: DEFAULT_MODEL}
    models = find_models(named, options.run_dir, options.gate)
    accept_from = ACCEPT_FROM
    if options.precision is not None:
        threshold = run_threshold(None if named else options.run_dir, options.precision)
        accept_from = threshold.score
        print(threshold.explain())

    with open_progress(options.output_file, job_fingerprint(options, models, questions), documents) as progress:
        answer_remaining(options, models, documents, questions, progress)
        result = write_outputs(options, documents, questions, progress, accept_from)
    print(f"Wrote {result.cells:,} cells of {result.documents:,} documents to {result.sheet} and {result.page}")
    if result.to_review_first:
        print(
            f'Start with the {result.to_review_first:,} whose review is "first"; put an x in checked on each right row'
        )
    return result


def extract(**flags: Any) -> Extraction:
    """Extraction from Python, with the script's flags as keywords."""
    return run_extraction(from_keywords(Options, flags))


def main(argv: Sequence[str] | None = None) -> None:
    run_extraction(parse(Options, argv, __doc__))


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
