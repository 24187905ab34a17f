"""The contenders that use stock transformers: the same jobs as ours, done as its examples do them.

plain: fp32, every window padded to full length, and a whole classifier as the gate, on every window.
tuned: the hardware's fast precision, batches sorted by length, fused AdamW, and the gate on first windows only.

benchmarks/speed.py runs this file. From the project it takes only flags, precision, pack size, uploads and the metric.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    get_linear_schedule_with_warmup,
)

sys.path.insert(0, str(Path(__file__).parent.parent))

from qa_utils.cli import parse, run
from qa_utils.metrics import score_answers
from qa_utils.model.batches import pack_tokens
from qa_utils.model.flash import upload
from qa_utils.runtime import pick_dtype

Record = dict[str, Any]
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
CANDIDATES = 20  # the best starts and ends of a window, as in transformers' examples


@dataclass(frozen=True)
class Options:
    job: Literal["adapt", "train", "route", "blend", "pipeline"]
    models: tuple[str, ...]
    """The model to start from, or those that answer. To route: the gate, the generalist, then the experts."""
    data_dir: Path
    output_dir: Path
    tuned: bool = False
    engine: Literal["eager", "compile", "onnxruntime", "openvino"] = "eager"
    batch_tokens: int = pack_tokens(DEVICE)
    """Tokens in a tuned forward pass."""
    max_seq_length: int = 384
    max_answer_length: int = 30
    abstains: bool = False
    """Give no answer when each window's first token outscores the best span."""


@dataclass
class Feature:
    question: int
    ids: list[int]
    offsets: list[tuple[int, int]]
    context: range  # the positions of the context's tokens
    label: tuple[int, int] = (0, 0)


def read(path: Path) -> list[Record]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


class Stock:
    def __init__(self, options: Options) -> None:
        self.options, self.tokenizer = options, AutoTokenizer.from_pretrained(options.models[0])
        self.dtype = pick_dtype(None if options.tuned else "no", DEVICE)
        if options.tuned:
            torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each batch's shape

    def windows(self, records: Sequence[Record]) -> list[Feature]:
        encoded = self.tokenizer(
            [record["question"].strip() for record in records],
            [record["context"] for record in records],
            truncation="only_second",
            max_length=self.options.max_seq_length,
            stride=self.options.max_seq_length // 3,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        features = []
        for at, question in enumerate(encoded["overflow_to_sample_mapping"]):
            sides = encoded.sequence_ids(at)
            context = range(sides.index(1), len(sides) - sides[::-1].index(1))
            features.append(Feature(question, encoded["input_ids"][at], encoded["offset_mapping"][at], context))
        return features

    def labelled(self, records: Sequence[Record], limit: int) -> list[list[Feature]]:
        """Each question's windows: at most `limit`, as in our training, those with the answer first."""
        questions: list[list[Feature]] = [[] for _ in records]
        for feature in self.windows(records):
            answers, offsets = records[feature.question]["answers"], feature.offsets
            start = answers["answer_start"][0]
            end = start + len(answers["text"][0])
            inside = [at for at in feature.context if offsets[at][1] > start and offsets[at][0] < end]
            if inside and offsets[feature.context[0]][0] <= start and end <= offsets[feature.context[-1]][1]:
                feature.label = inside[0], inside[-1]
            questions[feature.question].append(feature)
        return [sorted(windows, key=lambda each: each.label == (0, 0))[:limit] for windows in questions]

    def inputs(self, features: Sequence[Feature]) -> dict[str, torch.Tensor]:
        width = max(len(each.ids) for each in features) if self.options.tuned else self.options.max_seq_length
        ids, mask = np.full((len(features), width), self.tokenizer.pad_token_id), np.zeros((len(features), width), int)
        for row, feature in enumerate(features):
            ids[row, : len(feature.ids)], mask[row, : len(feature.ids)] = feature.ids, 1
        return {"input_ids": self.tensor(ids), "attention_mask": self.tensor(mask)}

    def tensor(self, values: Any) -> torch.Tensor:
        return (upload if self.options.tuned else torch.Tensor.to)(torch.as_tensor(values), DEVICE)

    def batches(self, features: Sequence[Feature]) -> Iterator[list[int]]:
        order = list(range(len(features)))
        if self.options.tuned:
            order.sort(key=lambda at: -len(features[at].ids))
        first = 0
        while first < len(order):
            size = max(1, self.options.batch_tokens // len(features[order[first]].ids)) if self.options.tuned else 16
            yield order[first : first + size]
            first += size

    def load(self, name: str, kind: Any = AutoModelForQuestionAnswering) -> Callable[..., Any]:
        """A model for prediction, on the chosen engine."""
        engine = self.options.engine
        if engine in ("eager", "compile"):
            model = kind.from_pretrained(name, dtype=self.dtype).to(DEVICE)
            return torch.compile(model, dynamic=True) if engine == "compile" else model
        with TemporaryDirectory() as folder:
            example = self.inputs([Feature(0, [1] * length, [], range(0)) for length in (8, 5)])
            names, path = ["start_logits", "end_logits"], f"{folder}/model.onnx"
            axes = {name: {0: "windows", 1: "tokens"} for name in [*example, *names]}
            arguments = {"input_names": list(example), "output_names": names, "dynamic_axes": axes, "dynamo": False}
            torch.onnx.export(kind.from_pretrained(name), (), path, kwargs=example, **arguments)  # type: ignore[arg-type]
            if engine == "openvino":
                sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or the import reports home
                import openvino

                compiled = openvino.compile_model(path, "CPU")

                def answer(arrays: dict[str, np.ndarray]) -> Any:
                    return compiled(arrays).to_tuple()
            else:
                os.environ["ORT_DISABLE_TELEMETRY"] = "1"
                import onnxruntime

                session = onnxruntime.InferenceSession(path)

                def answer(arrays: dict[str, np.ndarray]) -> Any:
                    return session.run(None, arrays)

        return lambda **inputs: dict(
            zip(
                names,
                map(torch.from_numpy, answer({key: value.cpu().numpy() for key, value in inputs.items()})),
                strict=True,
            )
        )

    @torch.inference_mode()
    def logits(self, model: Callable[..., Any], features: Sequence[Feature]) -> list[np.ndarray]:
        queued, rows = [], dict[int, np.ndarray]()
        for batch in self.batches(features):
            output = model(**self.inputs([features[at] for at in batch]))
            spans = "start_logits" in output
            logits = torch.stack([output["start_logits"], output["end_logits"]], 1) if spans else output["logits"]
            queued.append((batch, logits.float() if self.options.tuned else logits.cpu()))
        for batch, logits in queued:  # read afterwards, so that a GPU never waits for its next batch
            rows.update(zip(batch, logits.cpu().numpy(), strict=True))
        return [rows[at] for at in range(len(features))]

    def decode(self, records: Sequence[Record], features: Sequence[Feature], logits: Sequence[np.ndarray]) -> list[str]:
        best, nulls = [(-np.inf, 0, 0)] * len(records), [np.inf] * len(records)
        for feature, (starts, ends) in zip(features, logits, strict=True):
            at, context, limit = feature.question, feature.context, self.options.max_answer_length
            firsts, lasts = (
                (np.argsort(side[context.start : context.stop])[-CANDIDATES:] + context.start).tolist()
                for side in (starts, ends)
            )
            spans = [
                (starts[first] + ends[last], feature.offsets[first][0], feature.offsets[last][1])
                for first in firsts
                for last in lasts
                if 0 <= last - first < limit
            ]
            best[at], nulls[at] = max([best[at], *spans]), min(nulls[at], starts[0] + ends[0])
        if self.options.abstains:
            best = [max(span, (null, 0, 0)) for span, null in zip(best, nulls, strict=True)]
        return [record["context"][start:end].strip() for record, (_, start, end) in zip(records, best, strict=True)]

    def blend(self, names: Sequence[str], records: Sequence[Record]) -> list[str]:
        features = self.windows(records)
        each = [self.logits(self.load(name), features) for name in names]
        return self.decode(records, features, [np.mean(rows, 0) for rows in zip(*each, strict=True)])

    def gate_logits(self, gate: Callable[..., Any], features: Sequence[Feature]) -> torch.Tensor:
        firsts = list({each.question: each for each in reversed(features)}.values())
        seen = firsts if self.options.tuned else features
        sums, counts = {each.question: np.zeros(()) for each in seen}, np.bincount([each.question for each in seen])
        for feature, row in zip(seen, self.logits(gate, seen), strict=True):
            sums[feature.question] = sums[feature.question] + row
        return torch.tensor(np.array([sums[at] / count for at, count in enumerate(counts)]))

    def route(self, names: Sequence[str], records: Sequence[Record]) -> list[str]:
        features = self.windows(records)
        gate = self.load(names[0], AutoModelForSequenceClassification)
        confidence, domain = self.gate_logits(gate, features).softmax(1).max(1)
        routes = torch.where(confidence >= 0.95, domain + 2, 1).tolist()
        features.sort(key=lambda each: routes[each.question])
        logits = []
        for route in sorted(set(routes)):
            logits += self.logits(
                self.load(names[route]), [each for each in features if routes[each.question] == route]
            )
        return self.decode(records, features, logits)

    def fit(
        self,
        model: Any,
        items: Sequence[Sequence[Feature]],
        batch_size: int,
        epochs: int,
        labels: Callable[[Sequence[Feature]], dict[str, list[int]]],
        evaluate: Callable[[Callable[..., Any]], float],
        folder: Path,
    ) -> None:
        """Train, and save the best epoch."""
        frozen = freeze(model.to(DEVICE)) if self.options.job == "adapt" else []
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, 5e-5, fused=self.options.tuned or None)
        steps = epochs * -(-len(items) // batch_size)
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        scaler = torch.amp.GradScaler(DEVICE.type, enabled=self.dtype == torch.float16)
        forward = torch.compile(model, dynamic=True) if self.options.engine == "compile" else model
        precision = torch.autocast(DEVICE.type, self.dtype, enabled=self.dtype != torch.float32)
        generator, best, kept = np.random.default_rng(0), -1.0, {}
        for _ in range(epochs):
            model.train()
            for module in frozen if self.options.tuned else ():
                module.eval()  # their dropout is costly, and ours has none
            order = generator.permutation(len(items)).tolist()
            if self.options.tuned:
                order.sort(key=lambda item: len(items[item][0].ids))
            for first in generator.permutation(range(0, len(order), batch_size)):
                features = [feature for item in order[first : first + batch_size] for feature in items[item]]
                for batch in self.batches(features):
                    part = [features[at] for at in batch]
                    targets = {name: self.tensor(values) for name, values in labels(part).items()}
                    with precision:
                        loss = forward(**self.inputs(part), **targets).loss * len(part) / len(features)
                    scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(trained, 1.0)
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
                optimizer.zero_grad()
            model.eval()
            with precision:
                score = evaluate(forward)
            if score > best:
                best = score
                kept = {name: value.detach().clone() for name, value in model.named_parameters() if value.requires_grad}
        model.load_state_dict(kept, strict=False)
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def fit_spans(self, start: str, train: list[Record], dev: list[Record], folder: Path) -> str:
        few_shot, dev_features = self.options.job == "adapt", self.windows(dev)
        model, questions = AutoModelForQuestionAnswering.from_pretrained(start), self.labelled(train, 6)

        def labels(features: Sequence[Feature]) -> dict[str, list[int]]:
            return {f"{side}_positions": [f.label[at] for f in features] for at, side in enumerate(["start", "end"])}

        def evaluate(forward: Callable[..., Any]) -> float:
            texts = self.decode(dev, dev_features, self.logits(forward, dev_features))
            return score_answers(texts, [record["answers"]["text"] for record in dev])["f1"]

        if few_shot:
            self.fit(model, questions, 8, 3, labels, evaluate, folder)
        else:
            self.fit(model, [[window] for each in questions for window in each], 16, 1, labels, evaluate, folder)
        return str(folder)

    def fit_gate(self, start: str, train: list[Record], dev: list[Record], folder: Path) -> str:
        domains = sorted({record["domain"] for record in train})
        questions: list[list[Feature]] = [[] for _ in train]
        for feature in self.windows(train):
            if len(questions[feature.question]) < (1 if self.options.tuned else 6):
                questions[feature.question].append(feature)
        dev_features, true = self.windows(dev), torch.tensor([domains.index(record["domain"]) for record in dev])
        config = AutoConfig.from_pretrained(start, num_labels=max(2, len(domains)))  # one label would mean regression
        self.fit(
            AutoModelForSequenceClassification.from_pretrained(start, config=config),
            questions,
            16,
            3,
            lambda features: {"labels": [domains.index(train[each.question]["domain"]) for each in features]},
            lambda forward: float((self.gate_logits(forward, dev_features).argmax(1) == true).sum()),
            folder,
        )
        return str(folder)

    def adapt(self, train: list[Record], dev: list[Record]) -> list[str]:
        folder = self.options.output_dir
        generalist = self.fit_spans(self.options.models[0], train, dev, folder / "generalist")
        experts = []
        for domain in sorted({record["domain"] for record in train}):
            own_train, own_dev = ([record for record in split if record["domain"] == domain] for split in (train, dev))
            experts.append(self.fit_spans(generalist, own_train, own_dev, folder / "experts" / domain))
        return self.route([self.fit_gate(generalist, train, dev, folder / "gate"), generalist, *experts], dev)

    def pipeline(self, records: Sequence[Record]) -> list[str]:
        """Everything but the model, in blocks of the size that `Dataset.map` uses."""
        noise = np.random.default_rng(0).standard_normal((2, self.options.max_seq_length), np.float32) * 3
        texts = []
        for first in range(0, len(records), 1000):
            features = self.windows(records[first : first + 1000])
            for batch in self.batches(features):
                self.inputs([features[at] for at in batch])
            texts += self.decode(records[first : first + 1000], features, [noise] * len(features))
        return texts


def freeze(model: Any) -> list[Any]:
    """The embeddings and two thirds of DistilBERT's layers."""
    layers = model.base_model.transformer.layer
    return [module.requires_grad_(False) for module in (model.base_model.embeddings, layers[: len(layers) * 2 // 3])]


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(Options, argv, __doc__)
    stock, files = Stock(options), {split: sorted(options.data_dir.glob(f"{split}/*")) for split in ("train", "dev")}
    train, dev = ([r | {"domain": path.stem} for path in paths for r in read(path)] for paths in files.values())
    match options.job:
        case "train":
            stock.fit_spans(options.models[0], train, dev, options.output_dir)
            return
        case "adapt":
            texts = stock.adapt(train, dev)
        case "route":
            texts = stock.route(options.models, dev)
        case "blend":
            texts = stock.blend(options.models, dev)
        case "pipeline":
            texts = stock.pipeline(dev)
    options.output_dir.mkdir(parents=True, exist_ok=True)
    predictions = {record["id"]: text for record, text in zip(dev, texts, strict=True)}
    (options.output_dir / "predictions.json").write_text(json.dumps(predictions), encoding="utf-8")


if __name__ == "__main__":
    run(main)
