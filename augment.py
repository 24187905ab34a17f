"""Make more English training data: new contexts around untouched answers.

    python augment.py --input_file data/train/duorc.jsonl --output_file augmented/duorc.jsonl --method swap
    python augment.py --input_file train.csv --output_file more.jsonl --method back_translation synonym --copies 3

The output holds the original questions, then their copies, and is a --train_file as it stands.
Under `accelerate launch` the processes share the work.
"""

import random
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Literal

from qa_utils import rewriting
from qa_utils.cli import UserError, parse, run
from qa_utils.examples import COPY_MARK, Example
from qa_utils.files import digest, write_jsonl
from qa_utils.options import require
from qa_utils.reading import ReadOptions, read_examples
from qa_utils.sentences import sentence_spans
from qa_utils.splits import FOLDERS, domain_of


@dataclass(frozen=True)
class Options:
    input_file: str
    """Labelled training questions, in any format that training reads."""
    output_file: Path
    """The .jsonl file to write."""
    method: tuple[Literal["swap", "synonym", "back_translation"], ...]
    """One or more methods, applied in this order."""
    translation: rewriting.TranslationOptions
    reading: ReadOptions
    copies: int = 1
    """The most new contexts for each question. One that repeats the original or another copy is left out."""
    only_copies: bool = False
    """Leave the original questions out of the output."""
    seed: int = 42
    """The same seed gives the same output."""
    max_changes: int = 10
    """The most swaps, and the most synonyms, in one context."""


@dataclass(frozen=True)
class Draft:
    """One copy of a context for the questions that share it: where it may change, and what now stands there."""

    examples: list[Example]
    spans: list[tuple[int, int]]
    sentences: list[str]
    copy: int


def mentions(example: Example) -> list[re.Pattern[str]]:
    """Training counts every occurrence of an answer, so a copy must neither lose one nor gain one."""
    texts = {example.context[start:end] for start, end in example.spans} | set(example.answers or ())
    return [re.compile(rf"(?<!\w){re.escape(text)}(?!\w)", re.IGNORECASE) for text in texts]


def make_drafts(examples: Sequence[Example], copies: int) -> Iterator[Draft]:
    """Questions go on sharing their context, unless between them their answers hold every sentence."""
    by_context = defaultdict(list)
    for example in examples:
        by_context[example.context].append(example)
    for context, group in by_context.items():
        spans = [(start, end) for start, end in sentence_spans(context) if len(context[start:end].split()) > 1]
        starts, ends = [start for start, _ in spans], [end for _, end in spans]
        by_held = defaultdict(list)
        for example in group:
            found = [match.span() for mention in mentions(example) for match in mention.finditer(context)]
            found += example.spans
            touched = (range(bisect_right(ends, start), bisect_left(starts, end)) for start, end in found)
            by_held[frozenset().union(*touched)].append(example)
        all_held = frozenset().union(*by_held)
        for held, sharing in ({all_held: group} if len(all_held) < len(spans) else by_held).items():
            if free := [span for index, span in enumerate(spans) if index not in held]:
                sentences = [context[start:end] for start, end in free]
                yield from (Draft(sharing, free, sentences, copy) for copy in range(1, copies + 1))


def apply_method(method: str, drafts: list[Draft], options: Options) -> list[Draft]:
    from qa_utils.runtime import map_in_parallel

    trips = {}
    if method == "back_translation":
        trips = rewriting.back_translate((text for draft in drafts for text in draft.sentences), options.translation)

    def rewrite(draft: Draft) -> list[str]:
        random.seed(digest([options.seed, method, draft.copy, draft.sentences]))  # whichever process gets it
        if method == "swap":
            return rewriting.swap_words(draft.sentences, options.max_changes)
        if method == "synonym":
            return rewriting.replace_synonyms(draft.sentences, options.max_changes)
        # A sentence has one round trip, so later copies differ by taking a random half of them.
        return [trips.get(text, text) if draft.copy == 1 or random.random() < 0.5 else text for text in draft.sentences]

    results = map_in_parallel(lambda share: [rewrite(draft) for draft in share], drafts, method)
    return [replace(draft, sentences=sentences) for draft, sentences in zip(drafts, list(results), strict=True)]


def assemble(draft: Draft) -> Iterator[Example]:
    """The draft's questions on its new context, with their offsets moved and checked."""
    context = draft.examples[0].context
    answers = {mention for example in draft.examples for mention in mentions(example)}
    pieces, growth, ends = [], [], [0]
    for (start, end), sentence in zip(draft.spans, draft.sentences, strict=True):
        if any(answer.search(sentence) for answer in answers):
            sentence = context[start:end]
        pieces += [context[ends[-1] : start], sentence]
        growth.append(len(sentence) - (end - start))
        ends.append(end)
    new_context, shifts = "".join(pieces) + context[ends[-1] :], [0, *accumulate(growth)]
    for example in draft.examples:
        spans = []
        for start, end in example.spans:
            shift = shifts[bisect_right(ends, start) - 1]
            if new_context[start + shift : end + shift] != context[start:end]:
                raise RuntimeError(f"{example.where}: augmentation moved the answer")
            spans.append((start + shift, end + shift))
        yield replace(example, context=new_context, spans=tuple(spans))


def augment(examples: Sequence[Example], options: Options) -> Iterator[Example]:
    drafts = list(make_drafts(examples, options.copies))
    for method in options.method:
        drafts = apply_method(method, drafts, options)
    ids = {example.id for example in examples}
    seen = {(example.id, example.context) for example in examples}
    for draft in drafts:
        for example in assemble(draft):
            if (example.id, example.context) not in seen:
                seen.add((example.id, example.context))
                new_id = f"{example.id}{COPY_MARK}{'-'.join(options.method)}-{options.seed}-{draft.copy}"
                while new_id in ids:  # the input may hold copies already
                    new_id += "+"
                ids.add(new_id)
                yield replace(example, id=new_id)


def check(options: Options) -> None:
    source, target = Path(options.input_file), options.output_file
    for path in source, target:
        # A Hub data set is hf://datasets/NAME:SPLIT, and the course's folders are named like oodomain_val.
        splits = [folder.parent.name.rpartition("_")[2] for folder in (path.absolute(), path.resolve())]
        splits = [path.name.partition("[")[0].rpartition(":")[2]] if "hf:" in path.parts else [*splits, domain_of(path)]
        if split := next((name for name in splits if name.lower() in FOLDERS["dev"] + FOLDERS["test"]), None):
            raise UserError(f"{path} belongs to the held-out split {split!r}, and only training data is augmented")
    if source.exists() and target.resolve().exists() and source.samefile(target.resolve()):
        raise UserError(f"--output_file {target} is the input file: name another")
    if target.suffix != ".jsonl" or target.is_dir():
        raise UserError(f"--output_file {target} should be a file whose name ends in .jsonl")
    if not options.method:
        raise UserError("give at least one --method")
    require(options, "copies max_changes", 1)
    require(options.translation, "batch_size", 1)
    require(options.translation, "min_entailment", 0, 1)
    if "synonym" in options.method:
        rewriting.require_wordnet()


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(Options, argv, __doc__)
    check(options)
    examples = read_examples(options.input_file, options.reading, training=True)

    from qa_utils.runtime import start_processes

    state = start_processes()
    if state.num_processes > 1:
        state.print(f"Sharing the work between {state.num_processes} processes")
    copies = list(augment(examples, options))
    if not copies and options.only_copies:
        raise UserError(f"{options.input_file}: nothing could be changed outside the sentences that hold answers")
    if state.is_main_process:
        written = copies if options.only_copies else examples + copies
        records = (example.to_record() | ({"domain": example.domain} if example.domain else {}) for example in written)
        write_jsonl(options.output_file, records)
        print(f"{len(copies)} copies of {len(examples)} questions; wrote {len(written)} to {options.output_file}")


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
