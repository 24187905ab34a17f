"""Examples to windows: each distinct context is tokenized once, and windows are slices of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from qa_utils.data.examples import Example
from qa_utils.errors import UserError
from qa_utils.files import digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(eq=False, slots=True)
class Window:
    input_ids: np.ndarray
    context_start: int  # where the context's tokens begin in input_ids
    context_length: int
    first_token: int  # where they begin in the whole context
    context_type: int = 0  # their token type
    answers: Sequence[Sequence[int]] = ()  # for training: first and last position of each answer in input_ids
    trunk_outputs: dict[str, Any] = field(default_factory=dict)  # kept here between the gate and the experts

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def context(self) -> slice:
        return slice(self.context_start, self.context_start + self.context_length)


@dataclass(slots=True)
class Question:
    """An example in tokens."""

    example: Example
    prefix: list[int]  # all that stands before the context in each window
    context_ids: np.ndarray
    offsets: np.ndarray  # (tokens, 2): each context token's characters
    windows: list[Window] = field(default_factory=list)


def chunks(examples: Sequence[Example], characters: int) -> Iterator[Sequence[Example]]:
    """Runs of examples with about this much text, so that memory does not grow with the input."""
    first = size = 0
    for stop, example in enumerate(examples, start=1):
        size += len(example.question) + len(example.context)
        if size >= characters or stop == len(examples):
            yield examples[first:stop]
            first, size = stop, 0


class Windower:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_seq_length: int, doc_stride: int) -> None:
        self.max_seq_length, self.doc_stride = max_seq_length, doc_stride
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True  # "[SEP]" in a user's text is text
        self.tokenizer_key = digest([self.backend.to_str()])

        # An encoded pair shows where this tokenizer puts its special tokens.
        pair = self.backend.encode("a", "b")
        question, context = ([at for at, part in enumerate(pair.sequence_ids) if part == side] for side in (0, 1))
        self.opening = pair.ids[: question[0]]
        self.separator = pair.ids[question[-1] + 1 : context[0]]
        self.closing = np.array(pair.ids[context[-1] + 1 :], np.int32)
        self.context_type = pair.type_ids[context[0]] if "token_type_ids" in tokenizer.model_input_names else 0
        self.key = digest([self.tokenizer_key, self.context_type, max_seq_length, doc_stride])
        room = max_seq_length - len(self.opening) - len(self.separator) - len(self.closing) - 1
        if doc_stride >= room:
            raise UserError(
                f"--doc_stride {doc_stride} leaves no room for new text in a window of {max_seq_length} tokens; "
                f"it must be under {room}"
            )

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def prefixes(self, examples: Sequence[Example]) -> list[list[int]]:
        questions = self.tokenize([example.question.strip() for example in examples])
        return [self.opening + question + self.separator for question in questions]

    def __call__(self, examples: Sequence[Example]) -> list[Question]:
        texts = list(dict.fromkeys(example.context for example in examples))
        contexts = {}
        for text, encoding in zip(texts, self.backend.encode_batch(texts, add_special_tokens=False), strict=True):
            offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int32).reshape(-1, 2)
            contexts[text] = np.array(encoding.ids, np.int32), offsets

        questions = []
        for example, prefix in zip(examples, self.prefixes(examples), strict=True):
            question = Question(example, prefix, *contexts[example.context])
            room = self.room(question)
            # A long question shrinks the overlap, so that it cannot multiply the windows without bound.
            step = max(room - self.doc_stride, room // 8, 1)
            breaks = np.searchsorted(question.offsets[:, 0], example.breaks).tolist() if example.breaks else []
            question.windows = [
                self.window(question, first, stop)
                for begin, stop in pairwise(sorted({0, *breaks, len(question.context_ids)}))
                for first in range(begin, max(stop - room, begin) + step, step)
            ] or [self.window(question, 0)]
            questions.append(question)
        return questions

    def room(self, question: Question) -> int:
        """How many context tokens fit in one of the question's windows."""
        room = self.max_seq_length - len(question.prefix) - len(self.closing)
        if room < 1:
            raise UserError(
                f"{question.example.where}: the question takes {len(question.prefix)} tokens, which leaves none for "
                f"the context in a window of {self.max_seq_length}; raise --max_seq_length, or shorten it "
                f"(it begins {question.example.question[:60]!r})"
            )
        return room

    def window(self, question: Question, first_token: int, stop: int | None = None) -> Window:
        context = question.context_ids[first_token:stop][: self.room(question)]
        input_ids = np.concatenate([question.prefix, context, self.closing], dtype=np.int32)
        return Window(input_ids, len(question.prefix), len(context), first_token, self.context_type)
