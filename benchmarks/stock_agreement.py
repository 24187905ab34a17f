"""Compare our answers with stock transformers' on a SQuAD 2.0 file: the speed benchmark's plain contender.

    python benchmarks/stock_agreement.py --data_dir DIR --file squad_v2_dev.json

Ours takes no shortcuts. Both sides abstain when "no answer" outscores the best span.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from qa_utils import load
from qa_utils.cli import parse, run
from qa_utils.data.reader import read_examples
from qa_utils.data.splits import subset
from qa_utils.metrics import score_answers


@dataclass(frozen=True)
class Options:
    data_dir: Path
    file: str
    """A labelled file in --data_dir."""
    model_name_or_path: str = "deepset/roberta-base-squad2"
    questions: int = 1000


def main() -> None:
    options = parse(Options, None, __doc__)

    from benchmarks.stock import Settings, Stock

    name = options.model_name_or_path
    examples = subset(read_examples(options.data_dir / options.file), options.questions)
    model = load(name, exact=True, null_score_diff_threshold=0, max_answer_length=30, length_prior=0)
    ours = [answer.answer for answer in model.mixture.answer(examples)]
    plain = Stock(name, Settings(engine="plain", abstains=True))
    theirs = plain.answer([example.to_record() for example in examples])
    for side, texts in (("ours", ours), ("stock", theirs)):
        scores = score_answers(texts, [example.answers or () for example in examples])
        print(f"{side}: {scores['exact_match']:.2f} EM, {scores['f1']:.2f} F1")
    print(f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(examples)} answers are the same")


if __name__ == "__main__":
    run(main)
