"""Labelled training windows in memory-mapped Arrow files, cached by content and settings."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.compute
from accelerate import PartialState
from datasets.arrow_writer import ArrowWriter
from tqdm import tqdm

from qa_utils.data.examples import COPY_MARK, Example
from qa_utils.data.hold_out import context_keys
from qa_utils.data.labels import token_spans, training_windows
from qa_utils.data.passages import Selector
from qa_utils.data.windows import Label, Window, Windower, chunks
from qa_utils.files import atomic_path, cache_dir, checksum, digest

CACHE_VERSION = 3  # raise it when the same examples and settings would give other rows
NUMBERS = ("context_start", "context_length", "first_token", "context_type")


def digest_examples(examples: Iterable[Example]) -> str:
    return digest((e.question, e.context, e.answers, e.spans, e.domain) for e in examples)


class TrainingSet:
    """Item i is a list of windows: all of a question's, or with `by_window` a single one.

    `splits` gives one domain's train and dev examples at a time; of the train examples only the windows are kept.
    """

    def __init__(
        self,
        splits: Iterable[tuple[list[Example], list[Example]]],
        windower: Windower,
        max_windows: int,
        by_window: bool = False,
        is_labelled: bool = True,
    ) -> None:
        self.dev: list[Example] = []
        self.domains: list[str] = []  # of each question
        self.contexts: list[str | None] = []  # of each question; None for an augmented copy
        self.selector, self.has_cells = Selector(), False
        digests, parts, is_in_dev = [], [], []
        for train, dev in splits:
            windower([replace(example, context="") for example in dev])  # refuse an overlong question before training
            train = self.selector.learn(train, include_answers=is_labelled)
            if not is_labelled:  # a gate's: without spans, the windows that are kept are the first ones
                train = [replace(example, spans=()) for example in train]
            digests.append(digest_examples(train))
            self.dev += [self.selector.select(example) if example.is_cell else example for example in dev]
            self.has_cells |= any(example.is_cell for example in train)
            passages = digest((example.is_cell, example.passages) for example in train)
            key = digest([CACHE_VERSION, digests[-1], passages, windower.key, max_windows, by_window])
            path = cache_dir("windows") / f"{key}.arrow"
            # The first process prepares; another repeats the work only if its node does not share the cache.
            with PartialState().main_process_first(), PartialState().local_main_process_first():
                parts.append(_cached(path, _rows(train, windower, max_windows, every_occurrence=not by_window)))
            dev_ids = {(example.source, example.id) for example in dev}
            is_in_dev += [(example.source, example.id) in dev_ids for example in train]
            self.domains += [str(example.domain) for example in train]
            keys = iter(context_keys(example for example in train if COPY_MARK not in example.id))
            self.contexts += [None if COPY_MARK in example.id else next(keys) for example in train]
        self.is_in_dev = np.array(is_in_dev)  # of each question; true only when held-out ones are being learned
        self.identity = {
            "training data": digest(digests),
            "dev data": digest_examples(self.dev),
            "max_seq_length": windower.max_seq_length,
            "doc_stride": windower.doc_stride,
            "tokenizer": windower.tokenizer_key,
            "max_train_windows": max_windows,
        }
        self.table = datasets.concatenate_datasets(parts).data
        lengths = pyarrow.compute.list_value_length(self.table.column("input_ids")).to_numpy()
        starts = (
            np.arange(len(lengths)) if by_window else np.flatnonzero(self.table.column("opens_question").to_numpy())
        )
        self.bounds = np.append(starts, len(lengths))
        self.sizes = np.add.reduceat(lengths, starts)
        self.answer_tokens = self.table.column("answer_tokens").to_numpy()[starts]  # an item's longest; 0 if none
        self.longest_answer = int(self.answer_tokens.max())
        self.can_abstain = self.has_cells or bool((self.answer_tokens == 0).any())  # any document may lack an answer
        # Where most questions have no answer, plain F1 would pick a model that gives none.
        is_mixed = self.can_abstain and len({bool(example.answers) for example in self.dev}) == 2
        self.metric = "balanced_f1" if is_mixed else "f1"

    def __getitem__(self, item: int) -> list[Window]:
        first, stop = self.bounds[item : item + 2].tolist()
        return [
            Window(
                input_ids=np.array(row["input_ids"], np.int32),
                answers=[Label(*answer) for answer in row["answers"]],
                **{key: row[key] for key in NUMBERS},
            )
            for row in self.table.fast_slice(first, stop - first).to_pylist()
        ]


def _rows(
    examples: Sequence[Example], windower: Windower, max_windows: int, every_occurrence: bool
) -> Iterator[dict[str, Any]]:
    questions = (question for chunk in chunks(examples, 1_000_000) for question in windower(chunk))
    for question in tqdm(questions, "windows", len(examples), leave=False, disable=None):
        spans = token_spans(question, question.example.spans)
        answer_tokens = max((last - first + 1 for first, last in spans), default=0)
        for number, window in enumerate(training_windows(question, windower, every_occurrence, max_windows)):
            yield {
                **{key: getattr(window, key) for key in NUMBERS},
                "input_ids": window.input_ids,
                "answers": [[first, last, group, int(is_marked)] for first, last, group, is_marked in window.answers],
                "answer_tokens": answer_tokens,
                "opens_question": number == 0,
            }


def _cached(path: Path, rows: Iterable[dict[str, Any]]) -> datasets.Dataset:
    """The file's windows. `rows` is read only if the file is missing or damaged."""
    with suppress(OSError, pyarrow.ArrowException):
        if checksum(path) == path.with_suffix(".sum").read_text(encoding="utf-8", errors="replace"):
            return datasets.Dataset.from_file(str(path))
    _write(path, rows)
    with atomic_path(path.with_suffix(".sum")) as temporary:  # a file that is cut between two batches looks whole
        temporary.write_text(checksum(path), encoding="utf-8")
    return datasets.Dataset.from_file(str(path))


def _write(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    number = pyarrow.int32()
    columns = dict.fromkeys((*NUMBERS, "answer_tokens"), number) | {
        "input_ids": pyarrow.list_(number),
        "answers": pyarrow.list_(pyarrow.list_(number)),
        "opens_question": pyarrow.bool_(),
    }
    with (
        atomic_path(path) as temporary,
        ArrowWriter(pyarrow.schema(columns), path=str(temporary), writer_batch_size=1000) as writer,
    ):
        for row in rows:
            writer.write(row)
        writer.finalize()
