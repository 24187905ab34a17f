"""Make more English training data: new contexts around untouched answers.

    python augment.py --input_file data/train/duorc.jsonl --output_file augmented/duorc.jsonl --method swap
    python augment.py --input_file train.csv --output_file more.jsonl --method back_translation synonym --copies 3

The output holds the original questions, then their copies, and is a --train_file as it stands.
Under `accelerate launch` the processes share the work.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from qa_utils import augmentation
from qa_utils.cli import parse, run
from qa_utils.data.drafts import Draft, assemble, make_drafts
from qa_utils.data.examples import COPY_MARK, Example
from qa_utils.data.reader import ReadOptions, read_examples
from qa_utils.data.splits import held_out_split
from qa_utils.data.text import context_key
from qa_utils.errors import UserError
from qa_utils.files import digest, write_jsonl
from qa_utils.options import require


@dataclass(frozen=True)
class Options:
    input_file: str
    """Labelled training questions, in any format that training reads."""
    output_file: Path
    """The .jsonl file to write."""
    method: tuple[Literal["swap", "synonym", "back_translation"], ...]
    """One or more methods, applied in this order."""
    translation: augmentation.TranslationOptions
    reading: ReadOptions
    copies: int = 1
    """The most new contexts for each question. One that repeats the original or another copy is left out."""
    only_copies: bool = False
    """Leave the original questions out of the output."""
    seed: int = 42
    """The same seed gives the same output."""
    max_changes: int = 10
    """The most swaps, and the most synonyms, in one context."""


def apply_method(method: str, drafts: list[Draft], options: Options) -> list[Draft]:
    from qa_utils.runtime import map_in_parallel

    round_trips = {}
    if method == "back_translation":
        texts = (text for draft in drafts for text in draft.sentences)
        round_trips = augmentation.back_translate(texts, options.translation)

    def rewrite(draft: Draft) -> list[str]:
        # Seed by content, so that the result does not depend on which process gets the draft.
        random.seed(digest([options.seed, method, draft.copy, draft.sentences]))
        if method == "swap":
            return augmentation.swap_words(draft.sentences, options.max_changes)
        if method == "synonym":
            return augmentation.replace_synonyms(draft.sentences, options.max_changes)
        if draft.copy == 1:
            return [round_trips.get(text, text) for text in draft.sentences]
        # Each sentence is translated once, so later copies differ by using a random half of the round trips.
        return [round_trips.get(text, text) if random.random() < 0.5 else text for text in draft.sentences]

    results = map_in_parallel(lambda shard: [rewrite(draft) for draft in shard], drafts, method)
    return [replace(draft, sentences=sentences) for draft, sentences in zip(drafts, list(results), strict=True)]


def make_copies(examples: Sequence[Example], options: Options) -> Iterator[Example]:
    drafts = list(make_drafts(examples, options.copies))
    for method in options.method:
        drafts = apply_method(method, drafts, options)
    ids = {example.id for example in examples}
    seen = {(example.id, context_key(example.context)) for example in examples}
    for draft in drafts:
        for example in assemble(draft):
            key = example.id, context_key(example.context)
            if key not in seen:
                seen.add(key)
                new_id = f"{example.id}{COPY_MARK}{'-'.join(options.method)}-{options.seed}-{draft.copy}"
                while new_id in ids:  # the input may hold copies already
                    new_id += "+"
                ids.add(new_id)
                yield replace(example, id=new_id)


def check_options(options: Options) -> None:
    source, target = Path(options.input_file), options.output_file
    for path in source, target:
        if split := held_out_split(path):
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
        augmentation.require_wordnet()


def augment(options: Options) -> list[Example]:
    """Write the output file, and return the copies."""
    check_options(options)
    examples = read_examples(options.input_file, options.reading, training=True)

    from qa_utils.runtime import start_processes

    state = start_processes()
    if state.num_processes > 1:
        state.print(f"Sharing the work between {state.num_processes} processes")
    copies = list(make_copies(examples, options))
    if not copies and options.only_copies:
        raise UserError(f"{options.input_file}: nothing could be changed outside the sentences that hold answers")
    if state.is_main_process:
        written = copies if options.only_copies else examples + copies
        records = (example.to_record() | ({"domain": example.domain} if example.domain else {}) for example in written)
        write_jsonl(options.output_file, records)
        print(f"{len(copies)} copies of {len(examples)} questions; wrote {len(written)} to {options.output_file}")
    return copies


def main(argv: Sequence[str] | None = None) -> None:
    augment(parse(Options, argv, __doc__))


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
