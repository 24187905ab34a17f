"""One job of a stock contender, as a process for benchmarks/speed.py to time."""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Literal

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.stock import Record, Settings, Stock
from benchmarks.stock_engines import convert
from benchmarks.stock_training import ALL_WEIGHTS, StockTrainer
from qa_utils.cli import parse, run
from qa_utils.files import write_json

CALIBRATION_WINDOWS = 48
TRIAL_PASSES = 2  # of the largest batch size


@dataclass(frozen=True)
class Options:
    job: Literal["prepare", "answer", "adapt", "train", "pipeline"]
    """prepare converts the model if its engine needs that, and writes the fastest batch size to prepared.json."""
    model_name_or_path: str
    data_dir: Path
    output_dir: Path
    settings: Settings
    batch_choices: tuple[int, ...] = ()
    """The values of --batch_tokens that prepare tries."""


def read(folder: Path) -> list[Record]:
    records = []
    for path in sorted(folder.iterdir()):
        with path.open(encoding="utf-8") as lines:
            records += [json.loads(line) | {"domain": path.stem} for line in lines]
    return records


def prepare(stock: Stock, train: list[Record], choices: Sequence[int], folder: Path) -> None:
    name, engine, features = stock.name, stock.settings.engine, stock.windows(train)
    features = [features[at] for at in np.random.default_rng(0).permutation(len(features))]
    if engine in ("onnxruntime", "openvino"):
        convert(engine, name, [stock.inputs([each]) for each in features[:CALIBRATION_WINDOWS]], folder)
        name = str(folder)
    seconds = dict.fromkeys(choices, 0.0)
    if len(choices) > 1:
        model = stock.load(name)
        trial = list(islice(cycle(features), TRIAL_PASSES * max(choices) // stock.settings.max_seq_length + 1))
        for size in [*choices, *choices]:  # the first round warms up
            stock.settings = replace(stock.settings, batch_tokens=size)
            began = time.perf_counter()
            stock.logits(model, trial)
            seconds[size] = time.perf_counter() - began
    write_json(folder / "prepared.json", {"model": name, "batch_tokens": min(seconds, key=seconds.__getitem__)})


def without_model(stock: Stock, records: Sequence[Record]) -> list[str]:
    """Everything around the model, in blocks of the size that `Dataset.map` uses."""
    noise = np.random.default_rng(0).standard_normal((2, stock.settings.max_seq_length), np.float32) * 3
    texts = []
    for first in range(0, len(records), 1000):
        features = stock.windows(records[first : first + 1000])
        for batch in stock.batches(features):
            stock.inputs([features[at] for at in batch])
        texts += stock.decode(records[first : first + 1000], features, [noise] * len(features))
    return texts


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(Options, argv, __doc__)
    stock, folder = StockTrainer(options.model_name_or_path, options.settings), options.output_dir
    train, dev = read(options.data_dir / "train"), read(options.data_dir / "dev")
    match options.job:
        case "prepare":
            prepare(stock, train, options.batch_choices or [options.settings.batch_tokens], folder)
            return
        case "train":
            stock.fit_spans(stock.name, train, dev, ALL_WEIGHTS, folder)
            return
        case "adapt":
            texts = stock.adapt(train, dev, folder)
        case "answer":
            texts = stock.answer(dev)
        case "pipeline":
            texts = without_model(stock, dev)
    write_json(folder / "predictions.json", {record["id"]: text for record, text in zip(dev, texts, strict=True)})


if __name__ == "__main__":
    run(main)
