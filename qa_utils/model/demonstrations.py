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
from qa_utils.data.hold_out import context_keys
from qa_utils.data.text import canonical, sentence_spans
from qa_utils.errors import UserError
from qa_utils.files import write_jsonl
from qa_utils.run_dir import POOL_FILE

# The index keeps, for each token, only the questions in which it weighs most. That bounds the cost of a search.
MOST_PER_TOKEN = 256


class Demonstration(NamedTuple):
    question: str
    sentence: str
    start: int  # of the answer in `sentence`
    end: int
    origin: str = ""  # equal for demonstrations from one context or its copies; compared only within a pool


def make_pool(examples: Iterable[Example]) -> list[Demonstration]:
    """Each answered example with the sentence that holds its answer, or the sentences that the answer runs through."""
    examples = list(examples)
    sentences_of = lru_cache(1024)(sentence_spans)
    pool = []
    origins: dict[tuple[str | None, str], str] = {}
    for example, context_key in zip(examples, context_keys(examples), strict=True):
        original = example.domain, example.id.partition(COPY_MARK)[0]
        origin = origins.setdefault(original, context_key[:16])  # an augmented copy takes its original's
        for start, end in example.spans[:1]:
            spans = [(start, end), *(s for s in sentences_of(example.context) if s[0] < end and start < s[1])]
            first, stop = min(span[0] for span in spans), max(span[1] for span in spans)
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
    """An inverted TF-IDF index of the pool's questions."""

    def __init__(self, pool: Sequence[Demonstration], tokenize: Callable[[Sequence[str]], list[list[int]]]) -> None:
        self.pool, self.tokenize = pool, tokenize
        self.by_question = defaultdict(list)
        for demonstration in pool:
            self.by_question[canonical(demonstration.question)].append(demonstration)
        questions_by_token = defaultdict(list)
        for index, tokens in enumerate(tokenize([canonical(demonstration.question) for demonstration in pool])):
            for token in set(tokens):
                questions_by_token[token].append(index)
        squared_idf = {
            token: math.log(1 + len(pool) / len(indices)) ** 2 for token, indices in questions_by_token.items()
        }
        squared_norms = np.zeros(len(pool))
        for token, indices in questions_by_token.items():
            squared_norms[indices] += squared_idf[token]
        self.postings = {}  # a token's questions, and what it adds to the cosine with each
        for token, indices in questions_by_token.items():
            kept = np.array(indices)[np.argsort(squared_norms[indices], kind="stable")[:MOST_PER_TOKEN]]
            self.postings[token] = kept, squared_idf[token] / np.sqrt(squared_norms[kept])

    def similar(self, example: Example) -> Iterator[Demonstration]:
        """The most similar first, without any that could give the example's answer away."""
        question, context = canonical(example.question), canonical(example.context)
        postings = [self.postings[token] for token in sorted(self.postings.keys() & self.tokenize([question])[0])]
        if not postings:
            return
        # An augmented context may reword other questions' sentences, so they are recognised by their origin. The
        # example's own origin is found through its question and its answer's sentence, which never change.
        same_question = self.by_question.get(question, [])
        own_origins = {each.origin for each in same_question if each.origin and canonical(each.sentence) in context}
        indices, weights = map(np.concatenate, zip(*postings, strict=True))
        candidates, inverse = np.unique(indices, return_inverse=True)
        similarities = np.bincount(inverse, weights)
        for index in candidates[np.argsort(-similarities, kind="stable")]:
            other = self.pool[index]
            shares_context = other.origin in own_origins or canonical(other.sentence) in context
            if canonical(other.question) != question and not shares_context:
                yield other
