"""Count how many questions a gate gives their own domain, and how many of other domains it calls unknown.

    python benchmarks/unseen_domains.py --run_dir RUN --data_dir DIR --files dev/race leases=dev.csv covid.json
    python benchmarks/unseen_domains.py --run_dir RUN --data_dir DIR --far_files DROP.jsonl reviews.json nq.jsonl \\
        --new_gates DROP.jsonl DROP.jsonl,reviews.json

A file's domain is its name, or the NAME of NAME=FILE. It is unseen for a gate that lacks that domain.
A gate reads only first windows, so long documents cost little.
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean

sys.path.insert(0, str(Path(__file__).parent.parent))

import train_gate
from qa_utils import load
from qa_utils.cli import from_keywords, parse, run
from qa_utils.data.examples import Example
from qa_utils.data.reader import ReadOptions, read_examples
from qa_utils.data.splits import domain_of, subset
from qa_utils.errors import UserError
from qa_utils.files import write_jsonl
from qa_utils.model.checkpoints import load_checkpoint
from qa_utils.model.gate import Gate, GateHead
from qa_utils.options import WindowOptions

Verdicts = Counter[str | None]  # questions by the domain that they were given; None is unknown


@dataclass(frozen=True)
class Options:
    run_dir: Path
    data_dir: Path
    files: tuple[str, ...] = ()
    """Files in --data_dir, with questions from all over each."""
    far_files: tuple[str, ...] = ()
    """Files in --data_dir, with questions from the last third of each."""
    questions: int = 300
    """Of each file."""
    new_gates: tuple[str, ...] = ()
    """More gates to train on the run's trunk and measure. Each is a list of labelled files, joined by commas."""
    labels: int = 127
    """A new gate learns this many questions from the start of each of its files."""
    exact: bool = False
    """Answer without shortcuts."""
    reading: ReadOptions = field(default_factory=ReadOptions)


def new_gate(own: Gate, files: Sequence[str], options: Options) -> Gate:
    """The run's gate with a new head, so that all gates share one pass through the trunk."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        train_files = [Path(folder, f"{domain_of(file)}.jsonl") for file in files]
        for file, train_file in zip(files, train_files, strict=True):
            examples = read_examples(options.data_dir / file, ReadOptions(skip_bad_records=True), training=True)
            write_jsonl(train_file, [example.to_record() for example in examples[: options.labels]])
        output_dir = Path(folder, "gate")
        job = {"run_dir": options.run_dir, "train_file": train_files, "output_dir": output_dir}
        train_gate.train_gate(from_keywords(train_gate.Options, job | {"learn_held_out": True}))
        checkpoint = load_checkpoint(str(output_dir), WindowOptions())
        if checkpoint.settings.gate_layers != own.settings.gate_layers:
            raise UserError(
                f"--new_gates needs a run whose gate has the default kind and depth, unlike {options.run_dir}"
            )
        return replace(own, head=GateHead.load(checkpoint), settings=checkpoint.settings)


def asked(options: Options) -> Iterator[tuple[str, list[Example]]]:
    """Each file's domain and questions."""
    for file in (*options.files, *options.far_files):
        name, _, path = file.rpartition("=")
        examples = read_examples(options.data_dir / path, options.reading)
        if file in options.far_files:
            examples = examples[2 * len(examples) // 3 :]
        yield name or domain_of(path), subset(examples, options.questions)


def print_verdicts(domains: Sequence[str], files: Sequence[tuple[str, Verdicts]]) -> None:
    print(f"\nA gate for {', '.join(domains)}")
    right: dict[str, list[float]] = {"known, given their own domain": [], "unseen, called unknown": []}
    known, unseen = right.values()
    for domain, counts in files:
        shares = ", ".join(f"{name or 'unknown'} {count / counts.total():.1%}" for name, count in counts.most_common())
        print(f"  {domain} ({'known' if domain in domains else 'unseen'}, {counts.total()} questions): {shares}")
        if domain in domains:
            known.append(counts[domain] / counts.total())
        else:
            unseen.append(counts[None] / counts.total())
    for title, values in right.items():
        if values:
            print(f"  {title}: {mean(values):.1%} (mean of {len(values)} files)")


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(Options, argv, __doc__)
    if not options.files and not options.far_files:
        raise UserError("name some --files or --far_files")
    mixture = load(options.run_dir, exact=options.exact).mixture
    if mixture.gate is None:
        raise UserError(f"{options.run_dir} has no gate")
    gates = [mixture.gate, *(new_gate(mixture.gate, files.split(","), options) for files in options.new_gates)]
    results: list[list[tuple[str, Verdicts]]] = [[] for _ in gates]
    for domain, examples in asked(options):
        questions = mixture.gate.windower([mixture.selector.select(example) for example in examples])
        for gate, files in zip(gates, results, strict=True):
            verdicts = Counter(each.likeliest if each.is_familiar else None for each in gate.predict(questions))
            files.append((domain, verdicts))
    for gate, files in zip(gates, results, strict=True):
        print_verdicts(gate.settings.domains, files)


if __name__ == "__main__":
    run(main)
