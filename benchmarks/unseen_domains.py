"""Count a gate's verdicts on files of questions. It reads only first windows, so long documents cost little.

python benchmarks/unseen_domains.py --run_dir runs/robustqa --data_dir DIR --files reviews.json DROP.jsonl
"""

import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from qa_utils import load
from qa_utils.cli import parse, run
from qa_utils.data.reader import read_examples
from qa_utils.data.splits import subset
from qa_utils.errors import UserError
from qa_utils.options import GATE_THRESHOLD


@dataclass(frozen=True)
class Options:
    run_dir: Path
    data_dir: Path
    files: tuple[str, ...]
    """Files in --data_dir."""
    questions: int = 300
    """Of each file."""


def main() -> None:
    options = parse(Options, None, __doc__)
    gate = load(options.run_dir).mixture.gate
    if gate is None:
        raise UserError(f"{options.run_dir} has no gate")
    for file in options.files:
        questions = gate.windower(subset(read_examples(options.data_dir / file), options.questions))
        verdicts = gate.predict(questions)
        counts = Counter(verdict.likeliest if verdict.is_familiar else "unknown" for verdict in verdicts)
        unsure = sum(max(verdict.probabilities.values()) < GATE_THRESHOLD for verdict in verdicts)
        shares = ", ".join(f"{name} {count / len(verdicts):.1%}" for name, count in counts.most_common())
        print(f"{file}, {len(verdicts)} questions: {shares}; under the threshold: {unsure / len(verdicts):.1%}")


if __name__ == "__main__":
    run(main)
