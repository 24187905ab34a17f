"""Time our scripts against stock transformers and two int8 engines, with each one's F1 beside its speed.

    python benchmarks/speed.py --data_dir data
    python benchmarks/speed.py --data_dir data --run_dir runs/mine --work answer --contenders tuned ours routed

Each figure is a whole process with empty caches. Start-up is the same job on one question of each domain, and the
steady state is the rest. Run nothing else meanwhile. docs/speed.md describes the jobs and the contenders.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Literal, get_args

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.harness import REPO, STOCK_DECODING, Command, DataFolders, Timing, timed
from qa_utils.cli import log, parse, run
from qa_utils.data.splits import DataOptions, load_split
from qa_utils.errors import UserError
from qa_utils.metrics import score_answers
from qa_utils.options import DEFAULT_MODEL
from qa_utils.run_dir import GENERALIST, run_models

Work = Literal["answer", "adapt", "train", "pipeline"]
Theirs = Literal["plain", "tuned", "compile", "onnxruntime", "openvino"]
Ours = Literal["exact", "ours", "routed", "ask", "ask_many", "larger"]
CONTENDERS = (*get_args(Theirs), *get_args(Ours))
TRAINERS = ("plain", "tuned", "compile", "ours")
ENTRANTS = {"answer": CONTENDERS, "adapt": TRAINERS, "train": TRAINERS, "pipeline": ("plain", "ours")}
COLUMNS = ("work", "contender", "whole, s", "start-up", "steady", "speed, whole", "steady", "peak GB", "F1", "same")
Runs = dict[str, list[tuple[Timing, Timing]]]  # for each contender and repeat: start-up, and the whole job


@dataclass(frozen=True)
class Options:
    data_dir: Path
    work: tuple[Work, ...] = get_args(Work)
    contenders: tuple[Literal[Theirs, Ours], ...] = tuple(each for each in CONTENDERS if each != "compile")
    """onnxruntime and openvino need `pip install onnx onnxruntime openvino nncf`."""
    model_name_or_path: str = DEFAULT_MODEL
    """A RoBERTa or a DistilBERT."""
    run_dir: Path | None = None
    """Answer with this run and its generalist. Default: the model itself, and for routed a run trained briefly."""
    larger_model: str = "deepset/roberta-base-squad2"
    train_questions: int = 24
    """Of each domain, in train and in dev, for the two training jobs. The int8 engines calibrate on as many."""
    predict_questions: int = 100
    """Of each domain."""
    pipeline_questions: int = 50_000
    """In all; the data is repeated as needed."""
    repeat_data: bool = False
    """Go round the questions as often as needed, so that a small data set keeps a GPU busy. Not for adapt."""
    repeats: int = 3
    batch_tokens: tuple[int, ...] = (512, 2048)
    """Each stock contender but plain answers with whichever of these is fastest for it. On a GPU, try 65536."""
    max_seq_length: int = 384
    cpu_time: bool = False
    """Count the processor's time instead of the clock's. For a busy machine, with OMP_NUM_THREADS=1."""


class Benchmark:
    def __init__(self, options: Options, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.data = DataFolders(options.data_dir, scratch)
        self.window: Command = ["--max_seq_length", options.max_seq_length]
        self.reader = options.model_name_or_path  # the one model that answers
        if options.run_dir:
            experts = run_models(options.run_dir).experts
            if GENERALIST not in experts:
                raise UserError(f"{options.run_dir} has no generalist for the one-model contenders")
            self.reader = experts[GENERALIST]

    @cached_property
    def run_dir(self) -> Path:
        if self.options.run_dir:
            return self.options.run_dir
        timed(self.our_command("adapt", "ours", self.data(2, 1)), self.scratch / "run")
        return self.scratch / "run"

    def stock_job(self, job: str, engine: str, model: str, data: Path) -> Command:
        flags = ["--job", job, "--engine", engine, "--model_name_or_path", model, "--data_dir", data]
        return [REPO / "benchmarks/stock_job.py", *flags, *self.window]

    def stock_command(self, work: str, engine: str, data: Path) -> Command:
        if work != "answer" or engine == "plain":
            model = self.reader if work == "answer" else self.options.model_name_or_path
            return self.stock_job(work, engine, model, data)
        folder = self.scratch / "prepared" / engine
        if not folder.exists():  # untimed, since a user converts and tunes once
            job = self.stock_job("prepare", engine, self.reader, self.data(self.options.train_questions, 1))
            timed([*job, "--batch_choices", *self.options.batch_tokens], folder)
            log(f"{engine} is prepared: {json.loads((folder / 'prepared.json').read_bytes())}")
        prepared = json.loads((folder / "prepared.json").read_bytes())
        return [*self.stock_job(work, engine, prepared["model"], data), "--batch_tokens", prepared["batch_tokens"]]

    def our_command(self, work: str, contender: str, data: Path) -> Command:
        options = self.options
        flags: Command = ["--data_dir", data, *self.window]
        start = ["--model_name_or_path", options.model_name_or_path]
        if work == "pipeline":
            return [REPO / "benchmarks/pipeline.py", *flags, *start]
        if contender in ("ask", "ask_many"):
            manner = ["--one_by_one"] if contender == "ask" else []
            return [REPO / "benchmarks/asking.py", *flags, "--model_name_or_path", self.reader, *manner]
        if work == "adapt":
            return [REPO / "adapt.py", *flags, *start]
        if work == "train":
            recipe = "--freeze_layers 0 --loss window --total_train_batch_size 16 --num_train_epochs 1"
            return [REPO / "train_qa.py", *flags, *start, *recipe.split()]
        for name, value in STOCK_DECODING.items():
            flags += [f"--{name}", value]
        if contender == "exact":
            flags.append("--exact")
        if contender == "routed":
            return [REPO / "run_moe.py", *flags, "--run_dir", self.run_dir]
        model = options.larger_model if contender == "larger" else self.reader
        return [REPO / "run_moe.py", *flags, "--generalist", model]

    def measure(self, work: str) -> list[list[str]]:
        options = self.options
        train, dev = {
            "adapt": (options.train_questions, options.train_questions),
            "train": (options.train_questions, 1),
            "pipeline": (1, -(-options.pipeline_questions // len(self.data.splits))),
        }.get(work, (1, options.predict_questions))
        small = self.data(1, 1)
        large = self.data(train, dev, repeat=work == "pipeline" or (options.repeat_data and work != "adapt"))
        runs: Runs = {contender: [] for contender in ENTRANTS[work] if contender in options.contenders}
        for repeat in range(options.repeats):  # in turn, so that a slow spell of the machine falls on all
            for contender, timings in runs.items():
                log(f"{work}: {contender}, run {repeat + 1} of {options.repeats}")
                command = self.stock_command if contender in get_args(Theirs) else self.our_command
                start_up, whole = (
                    timed(command(work, contender, data), self.scratch / "out", options.cpu_time)
                    for data in (small, large)
                )
                timings.append((start_up, whole))
        scored = load_split(DataOptions(large), "dev") if work in ("answer", "adapt") else []
        return rows(work, runs, {example.id: example.answers or () for example in scored})


def rows(work: str, runs: Runs, golds: dict[str, Sequence[str]]) -> list[list[str]]:
    """Speeds and "same" are relative to the tuned contender, or without it to the first."""

    def medians(contender: str) -> list[float]:
        seconds = [(whole.seconds, start.seconds, whole.seconds - start.seconds) for start, whole in runs[contender]]
        return [median(column) for column in zip(*seconds, strict=True)]

    lines = []
    for contender, timings in runs.items():
        baseline = "tuned" if "tuned" in runs else next(iter(runs))
        seconds, usual = medians(contender), medians(baseline)
        times = [f"{each:.1f}" for each in seconds]
        speeds = [f"{usual[at] / seconds[at]:.2f}x" if min(seconds[at], usual[at]) > 0 else "–" for at in (0, 2)]
        if contender == "compile":  # its two runs compile different graphs, so their difference means nothing
            times[1:], speeds[1] = ["–", "–"], "–"
        answers, reference = timings[0][1].answers, runs[baseline][0][1].answers
        f1 = same = "–"
        if golds:
            f1 = f"{score_answers([answers[key] for key in golds], list(golds.values()))['f1']:.1f}"
        if reference:
            same = f"{sum(answers[key] == text for key, text in reference.items()) / len(reference):.0%}"
        memory = f"{max(whole.gigabytes for _, whole in timings):.2f}"
        lines.append([work, contender, *times, *speeds, memory, f1, same])
    return lines


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(Options, argv, __doc__)
    with TemporaryDirectory() as scratch:
        benchmark = Benchmark(options, Path(scratch))
        print(f"Domains: {', '.join(benchmark.data.domains)}. Answering with {benchmark.reader}.\n")
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for work in options.work:
            for line in benchmark.measure(work):
                print(f"| {' | '.join(line)} |", flush=True)

    import torch  # last, because a child's peak memory starts from its parent's

    has = {"VNNI": torch.cpu._is_vnni_supported(), "bf16": torch.cpu._is_avx512_bf16_supported()}
    extras = ", ".join(f"{'with' if is_there else 'no'} {name}" for name, is_there in has.items())
    print(f"\nCPU: {torch.backends.cpu.get_cpu_capability()}, {extras}. Threads: {torch.get_num_threads()}.")


if __name__ == "__main__":
    run(main)
