"""Answer a data folder's dev questions through the Python API, as a process for benchmarks/speed.py to time."""

import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.harness import STOCK_DECODING
from qa_utils import load
from qa_utils.cli import parse, run
from qa_utils.data.splits import DataOptions, load_split
from qa_utils.files import write_json


@dataclass(frozen=True)
class Options:
    model_name_or_path: str
    data_dir: Path
    output_dir: Path
    max_seq_length: int = 384
    one_by_one: bool = False
    """Call ask() for each question, instead of ask_many() once."""


def main() -> None:
    options = parse(Options, None, __doc__)
    model = load(options.model_name_or_path, device=None, max_seq_length=options.max_seq_length, **STOCK_DECODING)
    examples = load_split(DataOptions(options.data_dir), "dev")
    if options.one_by_one:
        replies = [model.ask(example.question, example.context) for example in examples]
    else:
        replies = model.ask_many([example.question for example in examples], [example.context for example in examples])
    answers = {example.id: reply.answer for example, reply in zip(examples, replies, strict=True)}
    write_json(options.output_dir / "predictions.json", answers)


if __name__ == "__main__":
    run(main)
