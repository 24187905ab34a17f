"""What the timing benchmarks share: data folders of any size, and a stopwatch for whole processes."""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from qa_utils.data.splits import DataOptions, list_domains, load_splits, subset
from qa_utils.errors import UserError
from qa_utils.files import write_jsonl

REPO = Path(__file__).parent.parent
Command = list[object]
# Our flags for ranking spans as the stock contenders do, so that F1 shows what the shortcuts cost and nothing else.
STOCK_DECODING = {"max_answer_length": 30, "length_prior": 0, "null_score_diff_threshold": math.inf}


@dataclass(frozen=True)
class Timing:
    seconds: float
    gigabytes: float
    answers: dict[str, str]


def timed(command: Command, output_dir: Path | None = None, cpu_time: bool = False) -> Timing:
    """Run a script with empty caches. The peak memory is at least this process's, so import nothing heavy first."""
    if output_dir:
        shutil.rmtree(output_dir, ignore_errors=True)
        command = [*command, "--output_dir", output_dir]
    with TemporaryDirectory() as cache, Path(cache, "log").open("w+", encoding="utf-8") as log:
        cold = {name: f"{cache}/{name}" for name in ("QA_ADAPT_CACHE", "TORCHINDUCTOR_CACHE_DIR")}
        words = [sys.executable, *map(str, command)]
        began = time.perf_counter()
        with subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | cold) as process:
            _, status, usage = os.wait4(process.pid, 0)
            seconds = usage.ru_utime + usage.ru_stime if cpu_time else time.perf_counter() - began
        if status:
            log.seek(0)
            raise UserError(f"{' '.join(words)} failed:\n{log.read()[-2000:]}")
    written = output_dir.rglob("predictions.json") if output_dir else ()
    answers: dict[str, str] = next((json.loads(path.read_bytes()) for path in written), {})
    return Timing(seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6), answers)


class DataFolders:
    def __init__(self, data_dir: Path, scratch: Path) -> None:
        self.domains, self.scratch = list_domains(data_dir), scratch
        self.splits = list(load_splits(DataOptions(data_dir, tuple(self.domains))))

    def __call__(self, train: int, dev: int, repeat: bool = False) -> Path:
        """A data folder with this many questions of each domain. Its ids are unique, whatever the source's."""
        folder = self.scratch / f"data-{train}-{dev}-{repeat}"
        for number, both in enumerate(() if folder.exists() else self.splits):
            usable = [[each for each in split if each.spans] for split in both]
            pooled = usable[0] + usable[1]
            for split, size, own in zip(("train", "dev"), (train, dev), usable, strict=True):
                if size > len(own) and not repeat:
                    raise UserError(
                        f"{own[0].domain} has {len(own)} usable {split} questions, not {size}; ask for fewer"
                    )
                # A new ending in each round, or only we would gain, by tokenizing a repeated context once.
                rounds = (replace(each, context=f"{each.context} {turn}") for turn in count() for each in pooled)
                examples = islice(rounds, size) if repeat else subset(own, size)
                records = (replace(each, id=f"{number}-{at}").to_record() for at, each in enumerate(examples))
                write_jsonl(folder / split / f"domain{number}.jsonl", records)
        return folder
