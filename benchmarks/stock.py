"""Answering with stock transformers, as its examples do it: every window is read. For RoBERTa or DistilBERT.

    Stock("deepset/tinyroberta-squad2", Settings(max_answer_length=200, abstains=True)).answer(records)

From the project it takes only the choice of precision and of pack size, and uploads.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from benchmarks.stock_engines import Engine, Model, load_converted
from qa_utils.model.batches import pack_tokens, upload
from qa_utils.runtime import pick_dtype

Record = dict[str, Any]  # with a question and a context
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
CANDIDATES = 20  # the best starts and ends of a window, as in transformers' examples


@dataclass(frozen=True)
class Settings:
    engine: Engine = "tuned"
    """plain: fp32, padded to full length. The others sort by length; tuned and compile use the fast precision."""
    batch_tokens: int = pack_tokens(DEVICE)
    """Tokens in a forward pass, for all but plain."""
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


class Stock:
    def __init__(self, name: str, settings: Settings) -> None:
        """`name` is a model, or for an int8 engine a folder from `stock_engines.convert`."""
        self.name, self.settings, self.tokenizer = name, settings, AutoTokenizer.from_pretrained(name)
        self.is_tuned = settings.engine != "plain"
        self.dtype = pick_dtype(None if self.is_tuned else "no", DEVICE)
        if self.is_tuned:
            torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each batch's shape

    @cached_property
    def model(self) -> Model:
        return self.load(self.name)

    def answer(self, records: Sequence[Record]) -> list[str]:
        """Each record's best answer, which is empty if the model abstains."""
        features = self.windows(records)
        return self.decode(records, features, self.logits(self.model, features))

    def windows(self, records: Sequence[Record]) -> list[Feature]:
        encoded = self.tokenizer(
            [record["question"].strip() for record in records],
            [record["context"] for record in records],
            truncation="only_second",
            max_length=self.settings.max_seq_length,
            stride=self.settings.max_seq_length // 3,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        features, ids, offsets = [], encoded["input_ids"], encoded["offset_mapping"]
        for at, question in enumerate(encoded["overflow_to_sample_mapping"]):
            sides = encoded.sequence_ids(at)
            context = range(sides.index(1), len(sides) - sides[::-1].index(1))
            features.append(Feature(question, ids[at], offsets[at], context))
        return features

    def inputs(self, features: Sequence[Feature]) -> dict[str, torch.Tensor]:
        width = max(len(each.ids) for each in features) if self.is_tuned else self.settings.max_seq_length
        ids, mask = np.full((len(features), width), self.tokenizer.pad_token_id), np.zeros((len(features), width), int)
        for row, feature in enumerate(features):
            ids[row, : len(feature.ids)], mask[row, : len(feature.ids)] = feature.ids, 1
        return {"input_ids": self.tensor(ids), "attention_mask": self.tensor(mask)}

    def tensor(self, values: Any) -> torch.Tensor:
        return (upload if self.is_tuned else torch.Tensor.to)(torch.as_tensor(values), DEVICE)

    def batches(self, features: Sequence[Feature]) -> Iterator[list[int]]:
        order = list(range(len(features)))
        if self.is_tuned:
            order.sort(key=lambda at: -len(features[at].ids))
        first = 0
        while first < len(order):
            size = max(1, self.settings.batch_tokens // len(features[order[first]].ids)) if self.is_tuned else 16
            yield order[first : first + size]
            first += size

    def load(self, name: str, kind: Any = AutoModelForQuestionAnswering) -> Model:
        engine = self.settings.engine
        if engine in ("onnxruntime", "openvino"):
            return load_converted(engine, name)
        model = kind.from_pretrained(name, dtype=self.dtype).to(DEVICE)
        return torch.compile(model, dynamic=True) if engine == "compile" else model

    @torch.inference_mode()
    def logits(self, model: Model, features: Sequence[Feature]) -> list[np.ndarray]:
        queued, rows = [], dict[int, np.ndarray]()
        for batch in self.batches(features):
            output = model(**self.inputs([features[at] for at in batch]))
            spans = "start_logits" in output
            logits = torch.stack([output["start_logits"], output["end_logits"]], 1) if spans else output["logits"]
            queued.append((batch, logits.float() if self.is_tuned else logits.cpu()))
        for batch, logits in queued:  # read afterwards, so that a GPU never waits for its next batch
            rows.update(zip(batch, logits.cpu().numpy(), strict=True))
        return [rows[at] for at in range(len(features))]

    def decode(self, records: Sequence[Record], features: Sequence[Feature], logits: Sequence[np.ndarray]) -> list[str]:
        best, nulls = [(-np.inf, 0, 0)] * len(records), [np.inf] * len(records)
        for feature, (starts, ends) in zip(features, logits, strict=True):
            at, context, limit = feature.question, feature.context, self.settings.max_answer_length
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
        if self.settings.abstains:
            best = [max(span, (null, 0, 0)) for span, null in zip(best, nulls, strict=True)]
        return [record["context"][start:end].strip() for record, (_, start, end) in zip(records, best, strict=True)]
