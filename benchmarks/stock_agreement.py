"""Compare our answers with stock transformers' on a SQuAD 2.0 file: fp32, the tokenizer's own windows, top-20 decoding.

    python benchmarks/stock_agreement.py --data_dir DIR --file squad_v2_dev.json

Both sides abstain when "no answer" outscores the best span.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

from qa_utils import load
from qa_utils.cli import parse, run
from qa_utils.examples import Example
from qa_utils.reading import read_examples
from qa_utils.scoring import score_answers
from qa_utils.splits import subset


@dataclass(frozen=True)
class Options:
    data_dir: Path
    file: str
    """A labelled file in --data_dir."""
    model_name_or_path: str = "deepset/roberta-base-squad2"
    questions: int = 1000


def stock_answer(model: Any, tokenizer: Any, example: Example) -> str:
    windows = tokenizer(
        example.question.strip(),
        example.context,
        truncation="only_second",
        max_length=384,
        stride=128,
        padding=True,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
        return_tensors="pt",
    )
    output = model(**{name: windows[name] for name in tokenizer.model_input_names})
    candidates = [(float((output.start_logits[:, 0] + output.end_logits[:, 0]).min()), "")]
    for index, (starts, ends) in enumerate(zip(output.start_logits, output.end_logits, strict=True)):
        sides, offsets = windows.sequence_ids(index), windows.offset_mapping[index].tolist()
        for first in starts.argsort(descending=True)[:20].tolist():
            for last in ends.argsort(descending=True)[:20].tolist():
                if sides[first] == sides[last] == 1 and 0 <= last - first < 30:
                    text = example.context[offsets[first][0] : offsets[last][1]]
                    candidates.append((float(starts[first] + ends[last]), text.strip()))
    return max(candidates)[1]


def main() -> None:
    options = parse(Options, None, __doc__)

    import torch
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    name = options.model_name_or_path
    examples = subset(read_examples(options.data_dir / options.file), options.questions)
    ours = [answer.answer for answer in load(name, null_score_diff_threshold=0).mixture.answer(examples)]
    model, tokenizer = AutoModelForQuestionAnswering.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    with torch.inference_mode():
        stock = [stock_answer(model, tokenizer, example) for example in examples]
    for side, texts in (("ours", ours), ("stock", stock)):
        scores = score_answers(texts, [example.answers or () for example in examples])
        print(f"{side}: {scores['exact_match']:.2f} EM, {scores['f1']:.2f} F1")
    print(f"{sum(a == b for a, b in zip(ours, stock, strict=True))} of {len(examples)} answers are the same")


if __name__ == "__main__":
    run(main)
