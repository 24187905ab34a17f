"""Accuracy and speed on long documents, against tuned stock transformers reading every window.

    python benchmarks/long_documents.py --data_dir DIR --labels dev.csv --questions questions.txt --model runs/mine
    python benchmarks/long_documents.py --data_dir DIR --labels articles.json --stock_every 3

With --questions, the labels are a sheet, and `extract` answers its documents. Otherwise they are any labelled file.
Each side is timed from loading its model to its last answer. Run nothing else meanwhile.
"""

import csv
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parent.parent))

from extract import extract
from qa_utils import load
from qa_utils.cli import parse, run
from qa_utils.data.examples import Example
from qa_utils.data.reader import read_examples
from qa_utils.data.sheets import NONE, unescape
from qa_utils.metrics import score_answer
from qa_utils.options import DEFAULT_MODEL
from qa_utils.run_dir import GENERALIST, run_models

Answers = list[list[str]]  # for each question, best first; empty for none


@dataclass(frozen=True)
class Options:
    data_dir: Path
    labels: str
    """A labelled file in --data_dir."""
    questions: str | None = None
    """For a sheet: its file of questions, in --data_dir."""
    model: str = DEFAULT_MODEL
    """A run folder or a model."""
    copies: str | None = None
    """A folder in --data_dir with some of the sheet's documents in another format. Only those are scored, in both."""
    stock_every: int = 0
    """Compare with stock transformers, on every so many-th document or, outside a sheet, question."""


def quality(answers: Answers, examples: Sequence[Example]) -> str:
    """The first answer against the nearest gold one. For lists, each cell's mean F1 of one side against the other."""

    def cover(texts: Sequence[str], others: Sequence[str]) -> float:
        return fmean(score_answer(text, others)[1] for text in texts or [""])

    pairs = [(own, example.answers or ()) for own, example in zip(answers, examples, strict=True)]
    first = [score_answer(next(iter(own), ""), gold) for own, gold in pairs]
    figures = {"EM": fmean(exact for exact, _ in first), "F1": fmean(f1 for _, f1 in first)}
    if examples[0].is_cell:
        figures["F1 where there is an answer"] = fmean(cover(own[:1], gold) for own, gold in pairs if gold)
        figures["list recall"] = fmean(cover(gold, own) for own, gold in pairs)
        figures["list precision"] = fmean(cover(own, gold) for own, gold in pairs)
    return ", ".join(f"{name} {100 * value:.1f}" for name, value in figures.items())


def extract_cells(options: Options, documents: dict[str, Path], cells: Sequence[Example]) -> Answers:
    """`documents` has the file to read for each cell's context."""
    model = {"run_dir" if Path(options.model).is_dir() else "generalist": options.model}
    found = defaultdict(list)
    with TemporaryDirectory() as folder:
        sheet, questions = Path(folder, "answers.csv"), options.data_dir / str(options.questions)
        extract(**model, documents=list(documents.values()), questions=questions, output_file=sheet)
        with sheet.open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                if row["answer"] not in (NONE, ""):
                    found[Path(row["document"]).name, row["question"]].append(unescape(row["answer"]))
    return [found[documents[cell.context].name, cell.question] for cell in cells]


def stock_answers(options: Options, examples: Sequence[Example]) -> Answers:
    from benchmarks.stock import Settings, Stock

    name = run_models(Path(options.model)).experts[GENERALIST] if Path(options.model).is_dir() else options.model
    stock = Stock(name, Settings(max_answer_length=200, abstains=not all(example.answers for example in examples)))
    return [[text] if text else [] for text in stock.answer([example.to_record() for example in examples])]


def sheet_documents(sheet: Path) -> dict[str, Path]:
    """A sheet's files, by their text."""
    from qa_utils.data.documents import read_document

    with sheet.open(encoding="utf-8-sig", newline="") as file:
        paths = sorted({sheet.parent / row["document"] for row in csv.DictReader(file)})
    return {read_document(path, "utf-8").text: path for path in paths}


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(Options, argv, __doc__)
    examples, step = read_examples(options.data_dir / options.labels), options.stock_every or 1
    import benchmarks.stock  # noqa: F401 - so that neither side pays for importing PyTorch

    if options.questions:
        documents = dict(list(sheet_documents(options.data_dir / options.labels).items())[::step])
        copies = {path.stem: path for path in (options.data_dir / options.copies).iterdir()} if options.copies else {}
        documents = {text: path for text, path in documents.items() if path.stem in copies or not copies}
        examples = [example for example in examples if example.context in documents]
        sides = {"ours": lambda: extract_cells(options, documents, examples)}
        if copies:
            others = {text: copies[path.stem] for text, path in documents.items()}
            sides[f"ours, from {options.copies}"] = lambda: extract_cells(options, others, examples)
    else:
        examples = examples[::step]
        threshold = float("inf") if all(example.answers for example in examples) else None

        def ask() -> Answers:
            model = load(options.model, null_score_diff_threshold=threshold)
            replies = model.ask_many([each.question for each in examples], [each.context for each in examples])
            return [[reply.answer] if reply.answer else [] for reply in replies]

        sides = {"ours": ask}
    if options.stock_every:
        sides["stock"] = lambda: stock_answers(options, examples)

    for name, answer in sides.items():
        began = time.perf_counter()
        answers = answer()
        print(f"{name}: {len(examples)} questions in {time.perf_counter() - began:.1f} s; {quality(answers, examples)}")


if __name__ == "__main__":
    run(main)
