"""Cut labelled files into 127 training and 500 test questions each, with no context in both.

    python benchmarks/few_shot_split.py --data_dir DIR --files reviews.json DROP.jsonl --output_dir data/more

There is no dev file, so training holds out its own, and the test questions pick nothing.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from qa_utils.cli import parse, run
from qa_utils.data.reader import read_examples
from qa_utils.data.splits import context_keys, domain_of
from qa_utils.errors import UserError
from qa_utils.files import write_jsonl

TRAIN, TEST = 127, 500


@dataclass(frozen=True)
class Options:
    data_dir: Path
    files: tuple[str, ...]
    """Files in --data_dir."""
    output_dir: Path


def main() -> None:
    options = parse(Options, None, __doc__)
    for file in options.files:
        examples = read_examples(options.data_dir / file, training=True)
        keyed = sorted(zip(context_keys(examples), examples, strict=True), key=lambda pair: pair[0])
        train, seen = [example for _, example in keyed[:TRAIN]], dict(keyed[:TRAIN])
        test = [example for key, example in keyed if key not in seen][:TEST]
        if len(test) < TEST:
            raise UserError(f"{file} has only {len(test)} questions left for the test split")
        for split, chosen in (("train", train), ("test", test)):
            records = (example.to_record() for example in chosen)
            write_jsonl(options.output_dir / split / f"{domain_of(file)}.jsonl", records)


if __name__ == "__main__":
    run(main)
