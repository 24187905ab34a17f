"""Solved examples to show beside a question: cut to the answer's sentence, and found by TF-IDF over the questions."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers.utils import cached_file

from qa_utils.data.examples import COPY_MARK, Example
from qa_utils.data.text import canonical, sentence_spans
from qa_utils.errors import UserError
from qa_utils.files import digest, write_jsonl

POOL_FILE = "demonstrations.jsonl"
# A token leads only to the questions in which it weighs most, so a search costs the same in a pool of any size.
MOST_PER_TOKEN = 256


class Demonstration(NamedTuple):
    question: str
    sentence: str
    start: int  # of the answer in `sentence`
    end: int
    origin: str = ""  # a digest of the context, or of the original's for an augmented copy


def make_pool(examples: Iterable[Example]) -> list[Demonstration]:
    """Each answered example with the sentence that holds its answer, or the sentences that the answer runs through."""
    sentences_of = lru_cache(1024)(sentence_spans)
    pool = []
    origins: dict[tuple[str | None, str], str] = {}
    for example in examples:
        original = example.domain, example.id.partition(COPY_MARK)[0]
        origin = origins.setdefault(original, digest([example.context])[:16])
        for start, end in example.spans[:1]:
            touched = [at for span in sentences_of(example.context) if span[0] < end and start < span[1] for at in span]
            first, stop = min([start, *touched]), max([end, *touched])
            sentence = example.context[first:stop]
            pool.append(Demonstration(example.question.strip(), sentence, start - first, end - first, origin))
    return list(dict.fromkeys(pool))  # augmented copies keep the question and this sentence


def save_pool(folder: Path, pool: Sequence[Demonstration]) -> None:
    write_jsonl(folder / POOL_FILE, (demonstration._asdict() for demonstration in pool))


def load_pool(model: str) -> list[Demonstration]:
    try:
        with Path(cached_file(model, POOL_FILE)).open(encoding="utf-8") as lines:
            return [Demonstration(**json.loads(line)) for line in lines]
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{model} is broken: cannot load {POOL_FILE}: {error}") from error


class Retriever:
    def __init__(self, pool: Sequence[Demonstration], tokenize: Callable[[Sequence[str]], list[list[int]]]) -> None:
        self.pool, self.tokenize = pool, tokenize
        self.by_question = defaultdict(list)
        for demonstration in pool:
            self.by_question[canonical(demonstration.question)].append(demonstration)
        holders = defaultdict(list)
        for index, tokens in enumerate(tokenize([canonical(demonstration.question) for demonstration in pool])):
            for token in set(tokens):
                holders[token].append(index)
        squared_idf = {token: math.log(1 + len(pool) / len(indices)) ** 2 for token, indices in holders.items()}
        squared_norms = np.zeros(len(pool))
        for token, indices in holders.items():
            squared_norms[indices] += squared_idf[token]
        self.postings = {}  # a token's questions, and what it adds to the cosine with each
        for token, indices in holders.items():
            kept = np.array(indices)[np.argsort(squared_norms[indices], kind="stable")[:MOST_PER_TOKEN]]
            self.postings[token] = kept, squared_idf[token] / np.sqrt(squared_norms[kept])

    def similar(self, example: Example) -> Iterator[Demonstration]:
        """The most similar first, without any that could give the example's answer away."""
        question, context = canonical(example.question), canonical(example.context)
        postings = [self.postings[token] for token in sorted(self.postings.keys() & self.tokenize([question])[0])]
        if not postings:
            return
        # An augmented copy rewords its siblings' sentences but keeps its own, which leads back to the original.
        own = {each.origin for each in self.by_question.get(question, []) if canonical(each.sentence) in context} - {""}
        indices, weights = map(np.concatenate, zip(*postings, strict=True))
        candidates, slots = np.unique(indices, return_inverse=True)
        for index in candidates[np.argsort(-np.bincount(slots, weights), kind="stable")]:
            other = self.pool[index]
            shares_context = other.origin in own or canonical(other.sentence) in context
            if canonical(other.question) != question and not shares_context:
                yield other
