"""Examples to windows: each distinct context is tokenized once, and windows are slices of it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qa_utils.data.examples import Example
from qa_utils.data.words import TokenEdges
from qa_utils.errors import UserError
from qa_utils.files import digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Label(NamedTuple):
    """An answer's place in a training window. Of one that no window holds whole, the missing end is None."""

    first: int | None  # positions in input_ids
    last: int | None
    group: int = 0  # which of a cell's answers this is
    is_marked: bool = True  # False for another place with the same text


@dataclass(eq=False, slots=True)
class Window:
    input_ids: np.ndarray
    context_start: int  # where the context's tokens begin in input_ids
    context_length: int
    first_token: int  # where they begin in the tokenized context
    context_type: int = 0  # their token type
    answers: Sequence[Label] = ()
    trunk_outputs: dict[str, Any] = field(default_factory=dict)  # kept here between the gate and the experts

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def context(self) -> slice:
        return slice(self.context_start, self.context_start + self.context_length)

    @property
    def tokens(self) -> slice:
        """The same tokens, in the tokenized context."""
        return slice(self.first_token, self.first_token + self.context_length)


@dataclass(frozen=True)
class TokenizedContext:
    """The regions of a context that are read, end to end."""

    ids: np.ndarray
    edges: TokenEdges  # with offsets in the whole context
    regions: list[tuple[int, int]]  # the tokens of each region that has any


@dataclass(slots=True)
class Question:
    """An example in tokens."""

    example: Example
    prefix: list[int]  # all that stands before the context in each window
    context: TokenizedContext
    windows: list[Window] = field(default_factory=list)

    @property
    def offsets(self) -> np.ndarray:
        return self.context.edges.offsets


def chunks(examples: Sequence[Example], characters: int) -> Iterator[Sequence[Example]]:
    """Runs of examples with about this much text, so that memory does not grow with the input."""
    first = size = 0
    for stop, example in enumerate(examples, start=1):
        size += len(example.question) + sum(end - start for start, end in example.regions)
        if size >= characters or stop == len(examples):
            yield examples[first:stop]
            first, size = stop, 0


def _region_text(context: str, region: tuple[int, int], is_cell: bool) -> tuple[str, np.ndarray]:
    """The text to tokenize, and where each of its offsets lies in the context."""
    text, origins = context[slice(*region)], np.arange(region[0], region[1] + 1, dtype=np.int32)
    if not is_cell:
        return text, origins
    # A document's line breaks and padding follow its file format, and would each cost a token: keep one space of a run.
    is_kept = np.ones(len(origins), bool)
    for run in re.finditer(r"\s{2,}", text):
        is_kept[run.start() + 1 : run.end()] = False
    return re.sub(r"\s+", " ", text), origins[is_kept]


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
        self.context_type = pair.type_ids[context[0]]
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

    def __call__(self, examples: Sequence[Example], overlap: int | None = None) -> list[Question]:
        """`overlap` may lower the model's own."""
        if not examples:
            return []
        overlap = self.doc_stride if overlap is None else min(overlap, self.doc_stride)
        contexts = self._tokenize_contexts(examples)
        questions = []
        for example, prefix, context in zip(examples, self.prefixes(examples), contexts, strict=True):
            question = Question(example, prefix, context)
            room = self.room(question)
            # A long question shrinks the overlap, so that it cannot multiply the windows without bound.
            step = max(room - overlap, room // 8, 1)
            question.windows = [
                self.window(question, first, stop)
                for begin, stop in context.regions
                for first in range(begin, max(stop - room, begin) + step, step)
            ] or [self.window(question, 0)]
            questions.append(question)
        return questions

    def _tokenize_contexts(self, examples: Sequence[Example]) -> list[TokenizedContext]:
        keys = [(example.context, example.regions, example.is_cell) for example in examples]
        distinct = list(dict.fromkeys(keys))
        ids, edges, lengths = self._tokenize_regions(
            [_region_text(context, region, is_cell) for context, regions, is_cell in distinct for region in regions]
        )
        tokenized, first, remaining = {}, 0, iter(lengths)
        for key in distinct:
            bounds = [0, *accumulate(islice(remaining, len(key[1])))]
            tokens = slice(first, first + bounds[-1])
            regions = [(begin, stop) for begin, stop in pairwise(bounds) if begin < stop]
            tokenized[key], first = TokenizedContext(ids[tokens], edges[tokens], regions), tokens.stop
        return [tokenized[key] for key in keys]

    def _tokenize_regions(self, regions: list[tuple[str, np.ndarray]]) -> tuple[np.ndarray, TokenEdges, list[int]]:
        """The tokens of all regions end to end, and how many each has. One pass over all saves many small ones."""
        texts, origins = zip(*regions, strict=True)
        encodings = self.backend.encode_batch(texts, add_special_tokens=False)
        lengths = [len(encoding) for encoding in encodings]
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int32)
        pairs = chain.from_iterable(encoding.offsets for encoding in encodings)
        offsets = np.fromiter(chain.from_iterable(pairs), np.int32).reshape(-1, 2)
        del encodings  # they take more memory than all that follows
        offsets += np.repeat(np.cumsum([0, *map(len, origins[:-1])]), lengths)[:, None]
        edges = TokenEdges.find(" ".join(texts), offsets)
        return ids, replace(edges, offsets=np.concatenate(origins).take(edges.offsets)), lengths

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
        context = question.context.ids[first_token:stop][: self.room(question)]
        input_ids = np.concatenate([question.prefix, context, self.closing], dtype=np.int32)
        return Window(input_ids, len(question.prefix), len(context), first_token, self.context_type)
