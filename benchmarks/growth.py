"""Time the scripts as whole processes, on one input and on ten times as much.

    python benchmarks/growth.py --data_dir data

The jobs `swap` and `synonym` need what augment.py needs. Run nothing else meanwhile.
"""

import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Literal, get_args

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.harness import REPO, DataFolders, Timing, timed
from qa_utils.cli import parse, run
from qa_utils.options import DEFAULT_MODEL

Job = Literal["prepare", "answer", "answer_hollow", "report", "swap", "synonym", "train_icl", "answer_icl"]
LARGE: dict[Job, int] = {
    "prepare": 150_000,
    "answer": 300,
    "answer_hollow": 50_000,
    "report": 50_000,
    "swap": 3000,
    "synonym": 3000,
    "train_icl": 60,
    "answer_icl": 120,
}


@dataclass(frozen=True)
class Options:
    data_dir: Path
    jobs: tuple[Job, ...] = get_args(Job)
    """answer_hollow uses a model of one tiny layer, which leaves all that a script does around the model."""
    model_name_or_path: str = DEFAULT_MODEL
    """A RoBERTa or a DistilBERT."""
    run_dir: Path | None = None
    """A trained mixture, to ask one question of it too."""
    scale: float = 1
    """Multiplies every number of questions."""


def save_hollow(model: str, folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForQuestionAnswering, AutoTokenizer

    from qa_utils.runtime import start_processes

    start_processes()  # which keeps the libraries' notices out of the table
    config = AutoConfig.from_pretrained(model)
    inner = "hidden_dim" if config.model_type == "distilbert" else "intermediate_size"
    config.update({"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 8, inner: 8})
    AutoModelForQuestionAnswering.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def measure(job: Job, questions: int, model: str, data: DataFolders) -> Timing:
    each, scratch = -(-questions // len(data.splits)), data.scratch
    out = scratch / f"{job}-{questions}"

    def output_of(earlier: Job) -> Path:
        if not (scratch / f"{earlier}-{questions}").exists():
            measure(earlier, questions, model, data)
        return scratch / f"{earlier}-{questions}"

    match job:
        case "prepare":
            flags = ["--model_name_or_path", model, "--data_dir", data(each, 1, repeat=True)]
            return timed([REPO / "benchmarks/pipeline.py", "--prepare", *flags], out)
        case "report":
            return timed([REPO / "report.py", "--result_dirs", output_of("answer_hollow")], out)
        case "swap" | "synonym":
            files = ["--input_file", data(questions, 1, repeat=True) / "train/domain0.jsonl"]
            return timed([REPO / "augment.py", "--method", job, *files, "--output_file", f"{out}.jsonl"])
        case "train_icl":
            flags = ["--model_name_or_path", model, "--data_dir", data(each, 1), "--num_train_epochs", 1]
            return timed([REPO / "train_icl.py", *flags], out)
        case "answer_icl":
            model = str(next(scratch.glob("train_icl-*"), None) or output_of("train_icl"))
        case "answer_hollow":
            with ProcessPoolExecutor(1) as elsewhere:  # PyTorch must not swell this process
                elsewhere.submit(save_hollow, model, scratch / "hollow").result()
            model = str(scratch / "hollow")
    questions_dir = data(1, each, repeat=job == "answer_hollow")
    return timed([REPO / "run_moe.py", "--generalist", model, "--data_dir", questions_dir], out)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(Options, argv, __doc__)
    model = options.model_name_or_path
    slowest = max((timed([script, "--help"]).seconds, script.name) for script in REPO.glob("*.py"))
    print(f"The slowest --help takes {slowest[0]:.2f} s ({slowest[1]}).")
    for flag, value in {"--generalist": model, "--run_dir": options.run_dir}.items():
        if value:
            asking = [REPO / "run_moe.py", flag, value, "--question", "Who pays?", "--context", "The Tenant pays."]
            print(f"One question with {flag} takes {median(timed(asking).seconds for _ in range(3)):.1f} s.")
    print("\n| job | questions | seconds | peak GB |\n|---|---|---|---|")
    with TemporaryDirectory() as scratch:
        data = DataFolders(options.data_dir, Path(scratch))
        for job in options.jobs:
            sizes = [max(1, round(LARGE[job] * options.scale / share)) for share in (10, 1)]
            small, large = (measure(job, size, model, data) for size in sizes)
            cells = f"{sizes[0]:,} → {sizes[1]:,} | {small.seconds:.1f} → {large.seconds:.1f}"
            print(f"| {job} | {cells} | {small.gigabytes:.2f} → {large.gigabytes:.2f} |", flush=True)


if __name__ == "__main__":
    run(main)
