"""Time our scripts against the same mixture on plain and on tuned stock transformers.

    python benchmarks/speed.py --data_dir data
    python benchmarks/speed.py --data_dir data --work single --engines eager onnxruntime openvino

Each figure is a whole process with empty caches. Start-up is the same job on one question of each domain, and the
steady state is the rest. Run nothing else meanwhile.
"""

import json
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Literal, get_args

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.harness import REPO, Command, DataFolders, Timing, timed
from qa_utils.cli import log, parse, run
from qa_utils.data.splits import DataOptions, load_split
from qa_utils.options import DEFAULT_MODEL

Work = Literal["adapt", "routed", "shared_blend", "single", "separate_blend", "train", "pipeline"]
STOCK_JOBS = {"adapt": "adapt", "routed": "route", "train": "train", "pipeline": "pipeline"}  # the others blend
STOCK_DECODING = ("--max_answer_length", 30, "--length_prior", 0)  # so that the answers can be compared
FOR_ONE_MODEL = ("onnxruntime", "openvino")


@dataclass(frozen=True)
class Options:
    data_dir: Path
    work: tuple[Work, ...] = get_args(Work)
    model_name_or_path: str = DEFAULT_MODEL
    """A DistilBERT."""
    train_questions: int = 24
    """Of each domain, in train and in dev, for the two training jobs."""
    predict_questions: int = 100
    """Of each domain."""
    pipeline_questions: int = 50_000
    """In all; the data is repeated as needed."""
    repeat_data: bool = False
    """Go round the questions as often as needed, so that a small data set keeps a GPU busy. Not for adapt."""
    repeats: int = 3
    engines: tuple[Literal["eager", "compile", "onnxruntime", "openvino"], ...] = ("eager", "compile")
    """A tuned contender for each. The last two need their packages and onnx, and run only the single model."""
    batch_tokens: tuple[int, ...] = (512, 2048, 8192)
    """The tuned contenders predict with whichever of these batch sizes is fastest. On a GPU, try 65536."""
    max_seq_length: int = 384
    torch_compile: bool = False
    """Pass this flag to our scripts."""


def matrix_ceiling() -> float:
    """The FLOP/s of DistilBERT's largest matrix product, alone, at the precision that the contenders choose."""
    import torch

    from qa_utils.runtime import pick_dtype

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    dtype, rows, best = pick_dtype(None, device), 2048 if device.type == "cpu" else 65536, 0.0
    tokens, weights = (torch.randn(size, 768, dtype=dtype, device=device) for size in (rows, 3072))
    for _ in range(20):
        began = time.perf_counter()
        torch.nn.functional.linear(tokens, weights)[0, 0].item()
        best = max(best, 2 * rows * 768 * 3072 / (time.perf_counter() - began))
    return best


def operations(model: Path, data: Path) -> int:
    """The FLOP in the matrix products of one model's answers, attention included."""
    from qa_utils import load

    (expert,) = load(model).mixture.experts.values()
    config = json.loads((model / "config.json").read_bytes())
    lengths = [len(w) for question in expert.windower(load_split(DataOptions(data), "dev")) for w in question.windows]
    return sum(
        4 * config["n_layers"] * config["dim"] * n * (2 * config["dim"] + config["hidden_dim"] + n) for n in lengths
    )


class Benchmark:
    def __init__(self, options: Options, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.data = DataFolders(options.data_dir, scratch)
        self.window: Command = ["--max_seq_length", options.max_seq_length]
        self.batch_tokens = options.batch_tokens[0]

    def trained(self, contender: str) -> Path:
        """A run folder to predict with: the last that was timed, else a brief one, since weights do not alter speed."""
        folder = self.scratch / "adapt" / contender
        if not folder.exists():
            timed(self.command("adapt", contender, self.data(2, 1)), folder)
        return folder

    def members(self, work: str) -> list[Path]:
        """The generalist and the experts. A blend has four, if need be the same ones again."""
        generalist = self.trained("ours") / "generalist"
        models = [generalist, *sorted(generalist.parent.glob("experts/*"))]
        if work in ("single", "routed"):
            return models[:1] if work == "single" else models
        blended = [self.scratch / work / f"member{at}" for at in range(4)]
        for at, (model, folder) in enumerate(zip(cycle(models), blended, strict=False)):
            if not folder.exists():
                nudge(model, folder, work == "separate_blend", at)
        return blended

    def command(self, work: str, contender: str, data: Path) -> Command:
        start = self.options.model_name_or_path
        models: Sequence[object] = [start] if work in ("adapt", "train", "pipeline") else self.members(work)
        if contender != "ours":
            if work == "routed":
                models = [self.trained("tuned eager") / "gate", *models]
            tuned = ["--tuned", "--engine", contender.split()[-1]]
            tuned += [] if work in ("adapt", "train") else ["--batch_tokens", str(self.batch_tokens)]
            job = ["--job", STOCK_JOBS.get(work, "blend"), "--models", *models, "--data_dir", data, *self.window]
            return [REPO / "benchmarks/stock.py", *job, *(tuned if contender != "plain" else [])]
        training: Command = ["--data_dir", data, "--model_name_or_path", start, *self.window]
        answering: Command = [REPO / "run_moe.py", "--data_dir", data, *STOCK_DECODING]
        if self.options.torch_compile and work != "pipeline":
            training, answering = [*training, "--torch_compile"], [*answering, "--torch_compile"]
        match work:
            case "adapt":
                return [REPO / "adapt.py", *training, "--num_train_epochs", 3]
            case "train":
                flags = "--freeze_layers 0 --loss window --total_train_batch_size 16 --num_train_epochs 1"
                return [REPO / "train_qa.py", *training, *flags.split()]
            case "pipeline":
                return [REPO / "benchmarks/pipeline.py", *training]
            case "routed":
                return [*answering, "--run_dir", self.trained("ours")]
        experts = [f"expert{at}={model}" for at, model in enumerate(models[1:])]
        return [*answering, "--routing", "uniform", "--generalist", models[0], "--experts", *experts]

    def pick_batch_size(self) -> None:
        seconds, data = {}, self.data(1, self.options.predict_questions, self.options.repeat_data)
        for size in self.options.batch_tokens:
            self.batch_tokens = size
            seconds[size] = timed(self.command("single", "tuned eager", data), self.scratch / "out").seconds
        self.batch_tokens = min(seconds, key=seconds.__getitem__)
        print(f"The tuned contenders predict in batches of {self.batch_tokens:,} tokens.")

    def measure(self, work: str) -> float:
        """Print a row for each contender, and return our steady seconds."""
        options = self.options
        sizes = {
            "adapt": (options.train_questions, options.train_questions),
            "train": (options.train_questions, 1),
            "pipeline": (1, -(-options.pipeline_questions // len(self.data.splits))),
        }.get(work, (1, options.predict_questions))
        small, large = (
            self.data(1, 1),
            self.data(*sizes, repeat=work == "pipeline" or (options.repeat_data and work != "adapt")),
        )
        engines = [engine for engine in options.engines if work == "single" or engine not in FOR_ONE_MODEL]
        contenders = ["plain", *(f"tuned {engine}" for engine in engines if work != "pipeline"), "ours"]
        runs: dict[str, list[tuple[Timing, Timing]]] = {contender: [] for contender in contenders}
        for repeat in range(options.repeats):  # in turn, so that a slow spell of the machine falls on all
            for contender in contenders:
                log(f"{work}: {contender}, run {repeat + 1} of {options.repeats}")
                folder = self.scratch / work / contender
                start_up = timed(self.command(work, contender, small), folder)
                runs[contender].append((start_up, timed(self.command(work, contender, large), folder)))
        for line in rows(work, runs):
            print(f"| {' | '.join(line)} |", flush=True)
        return median(whole.seconds - start_up.seconds for start_up, whole in runs["ours"])


def nudge(model: Path, folder: Path, whole: bool, steps: int) -> None:
    """Copy a model with one bias a little changed, which ends the sharing of its top, or of the whole."""
    from safetensors.numpy import load_file, save_file

    first_of_top = json.loads((model / "run.json").read_bytes())["freeze_layers"]
    layer = "embeddings.LayerNorm" if whole else f"layer.{first_of_top}.ffn.lin2"
    weights = load_file(shutil.copytree(model, folder) / "model.safetensors")
    weights = {name: value + 1e-5 * steps * name.endswith(f"{layer}.bias") for name, value in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def rows(work: str, runs: dict[str, list[tuple[Timing, Timing]]]) -> list[list[str]]:
    def medians(contender: str) -> list[float]:
        seconds = [(whole.seconds, start.seconds, whole.seconds - start.seconds) for start, whole in runs[contender]]
        return [median(column) for column in zip(*seconds, strict=True)]

    ours, reference, lines = medians("ours"), runs["plain"][0][1].answers, []
    for contender, timings in runs.items():
        seconds, answers = medians(contender), timings[0][1].answers
        ratios = [f"{seconds[at] / ours[at]:.2f}x" if min(seconds[at], ours[at]) > 0 else "–" for at in (0, 2)]
        same = sum(answers[key] == text for key, text in reference.items())
        agreement = f"{same / len(reference):.1%}" if reference else "–"
        memory = f"{max(whole.gigabytes for _, whole in timings):.2f}"
        times = [f"{each:.1f}" for each in seconds]
        if contender.endswith("compile"):  # the two runs compile different graphs, so their difference means nothing
            times[1:], ratios[1] = "––", "–"
        lines.append([work, contender, *times, *ratios, memory, agreement])
    return lines


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(Options, argv, __doc__)
    with TemporaryDirectory() as scratch:
        benchmark = Benchmark(options, Path(scratch))
        print(f"The domains, each with an expert: {', '.join(benchmark.data.domains)}.")
        if len(options.batch_tokens) > 1:
            benchmark.pick_batch_size()
        print("\n| work | contender | whole, s | start-up | steady | ratio, whole | steady | peak host GB | as plain |")
        print("|---" * 9 + "|")
        steady = {work: benchmark.measure(work) for work in options.work}
        ceiling = matrix_ceiling()  # last, because a child's peak memory starts from its parent's
        print(f"\nA matrix product alone reaches {ceiling / 1e9:,.0f} GFLOP/s.")
        if steady.get("single", 0) > 0:
            (model,) = benchmark.members("single")
            large = operations(model, benchmark.data(1, options.predict_questions, options.repeat_data))
            small = operations(model, benchmark.data(1, 1))
            print(f"Our single model reaches {(large - small) / steady['single'] / ceiling:.0%} of that.")


if __name__ == "__main__":
    run(main)
