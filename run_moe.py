"""Answer questions with one model or a mixture, and score the answers where gold ones exist.

    python run_moe.py --run_dir runs/default --predict_file questions.jsonl --output_dir results
    python run_moe.py --run_dir runs/default --data_dir data --split dev --output_dir results
    python run_moe.py --generalist MODEL --experts duorc=PATH race=PATH --gate PATH --predict_file questions.jsonl
    python run_moe.py --run_dir runs/default --question "Who pays for repairs?" --context "The Tenant pays for repairs."

Under `accelerate launch` the processes share the questions.
"""

import csv
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from qa_utils.cli import UserError, parse, report, run
from qa_utils.examples import Example
from qa_utils.files import atomic_path, digest, write_json, write_jsonl
from qa_utils.options import DEFAULT_RUN, AnswerOptions, ExpertOptions, WindowOptions
from qa_utils.reading import read_examples
from qa_utils.scoring import mean_scores, score_answer, score_routes
from qa_utils.splits import DataOptions, domain_of, load_split, pool, subset

if TYPE_CHECKING:
    from qa_utils.mixture import Answer

SCORED_OUTPUTS = ("all_results.json", "mistakes.jsonl", "scores.jsonl")
OUTPUTS = ("predictions.json", "answers.jsonl", "submission.csv", *SCORED_OUTPUTS)
SHOWN_ANSWERS = 5
EXCERPT = 150  # characters on each side of a span


@dataclass(frozen=True)
class Options:
    models: ExpertOptions
    data: DataOptions
    answering: AnswerOptions
    windows: WindowOptions
    run_dir: Path | None = None
    """A run folder with a generalist, experts and a gate. Default: runs/default, unless models are named."""
    gate: str | None = None
    """The folder of a gate."""
    predict_file: tuple[str, ...] = ()
    """Files of questions. Default: a split of --data_dir."""
    split: Literal["train", "dev", "test"] = "dev"
    """The split of --data_dir to answer."""
    question: str | None = None
    """One question to answer about --context."""
    context: str | None = None
    output_dir: Path | None = None
    """Where answers and scores go. Default: `results` in the run folder; nowhere for --question."""
    trunk_cache_gb: float = 0
    """Keep the lower layers' outputs on disk, as training does, to score many models on the same questions."""


def read_questions(options: Options) -> list[Example]:
    if options.question is None and options.context is None:
        data, files = options.data, {}
        if not (options.predict_file or data.domain or data.train_file or data.data_dir.exists()):
            raise UserError(f"there is no folder {data.data_dir}: give --predict_file, --data_dir or --question")
        if not options.predict_file:
            return load_split(data, options.split)
        if len(data.domain) > 1:
            raise UserError("--predict_file takes one --domain, as a name for all its files, or none")
        for file in options.predict_file:
            examples = read_examples(file, data.reading, domain=next(iter(data.domain), domain_of(file)))
            files[file] = subset(examples, data.max_eval_samples)
        return pool(files)
    if options.question is None or options.context is None or options.predict_file:
        raise UserError("--question and --context go together, and without --predict_file")
    return [Example.asked(options.question, [options.context])]


class Graded(NamedTuple):
    example: Example
    answer: "Answer"
    exact: float
    f1: float

    def to_record(self) -> dict[str, Any]:
        """What intervals and paired comparisons need of a question. Stored results pair by the exact context."""
        record = {"id": self.example.id, "domain": self.example.domain, "context": digest([self.example.context])[:16]}
        return record | {"exact_match": self.exact, "f1": self.f1, "score": self.answer.score}


def grade(examples: Sequence[Example], answers: Sequence["Answer"]) -> list[Graded]:
    """The questions that have gold answers."""
    return [
        Graded(example, answer, *score_answer(answer.answer, example.answers))
        for example, answer in zip(examples, answers, strict=True)
        if example.answers is not None
    ]


def score(graded: list[Graded], gate_domains: Sequence[str]) -> dict[str, Any]:
    """Overall, per domain and for the gate."""
    from qa_utils.calibration import score_quality
    from qa_utils.squad_metric import SquadMetric

    examples, answers, exact, _ = zip(*graded, strict=True)
    with TemporaryDirectory() as scratch:  # evaluate insists on a folder, and home may be read-only
        results = SquadMetric(keep_in_memory=True, cache_dir=scratch).compute(
            predictions=[answer.answer for answer in answers], references=[list(e.answers) for e in examples]
        )
    by_domain = defaultdict(list)
    for each in graded:
        by_domain[each.example.domain].append((each.exact, each.f1))
    results["questions"] = len(graded)
    results["per_domain"] = {name: mean_scores(own) | {"questions": len(own)} for name, own in by_domain.items()}
    results["answered_by"] = dict(Counter(answer.expert for answer in answers))
    results["score"] = score_quality([answer.score for answer in answers], exact)
    if known := [(str(e.domain), a) for e, a, *_ in graded if a.nearest_domain and e.domain in gate_domains]:
        true, nearest = [domain for domain, _ in known], [str(answer.nearest_domain) for _, answer in known]
        verdicts = ["unknown" if not a.domain else "own" if a.domain == domain else "wrong" for domain, a in known]
        shares = {kind: 100 * verdicts.count(kind) / len(known) for kind in ("own", "wrong", "unknown")}
        results["gate"] = score_routes(nearest, true, gate_domains) | {"verdicts": shares}
    return results


def mistakes(graded: list[Graded]) -> Iterator[dict[str, Any]]:
    """Each answer that is not exact, and the gold span nearest to it, as [text before, text, text after]."""
    for example, answer, exact, f1 in graded:
        if exact:
            continue
        record = {key: getattr(answer, key) for key in ("id", "expert", "domain", "gate_confidence", "score")}
        record |= {"question": example.question, "true_domain": example.domain, "answers": example.answers, "f1": f1}
        nearest = sorted(example.spans, key=lambda span: abs(span[0] - answer.start))
        for name, spans in (("predicted", [(answer.start, answer.end)] if answer.answer else []), ("gold", nearest)):
            for start, end in spans[:1]:
                edges = pairwise([max(0, start - EXCERPT), start, end, end + EXCERPT])
                record[name] = {"start": start, "end": end, "excerpt": [example.context[a:b] for a, b in edges]}
        yield record


def check_output_folder(folder: Path, examples: list[Example]) -> None:
    """Before the work: only an earlier prediction may be replaced, and the folder must take files."""
    taken = [folder / name for name in OUTPUTS if (folder / name).exists()]
    inputs = {Path(source).resolve() for source in {example.source for example in examples}}
    for path in taken:
        if path.resolve() in inputs or not (folder / "predictions.json").exists():
            raise UserError(f"{path} is not from an earlier prediction, and would be lost; choose another --output_dir")
    parent = next(path for path in [folder, *folder.parents] if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"cannot write to {folder}: {parent} is not a writable folder")


def write_outputs(folder: Path, answers: list["Answer"], graded: list[Graded], results: dict[str, Any] | None) -> None:
    for name in SCORED_OUTPUTS:  # an earlier run's must not pass for these answers'
        (folder / name).unlink(missing_ok=True)
    write_json(folder / "predictions.json", {answer.id: answer.answer for answer in answers})
    write_jsonl(folder / "answers.jsonl", (answer.to_record() for answer in answers))
    with atomic_path(folder / "submission.csv") as path, path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("Id", "Predicted"), *sorted((answer.id, answer.answer) for answer in answers)])
    if results:
        write_jsonl(folder / "mistakes.jsonl", mistakes(graded))
        write_jsonl(folder / "scores.jsonl", map(Graded.to_record, graded))
        write_json(folder / "all_results.json", results)


def show(examples: list[Example], answers: list["Answer"], results: dict[str, Any] | None) -> None:
    spread = max(1, len(answers) // SHOWN_ANSWERS)
    for example, answer in list(zip(examples, answers, strict=True))[::spread][:SHOWN_ANSWERS]:
        print(
            f"Q: {example.question}\nA: {answer.answer or '(no answer)'}  [{answer.expert}, score {answer.score:.2f}]"
        )
    if results:
        print(f"\n{'domain':24}{'questions':>10}{'EM':>8}{'F1':>8}")
        for name, row in [*results["per_domain"].items(), ("all", results)]:
            print(f"{name:24}{row['questions']:10}{row['exact_match']:8.2f}{row['f1']:8.2f}")
        if "gate" in results:
            print(f"The gate's likeliest domain was right for {results['gate']['accuracy']:.2f}% of the questions")
    if unknown := sum(bool(answer.nearest_domain) and not answer.domain for answer in answers):
        print(f"{unknown:,} of the {len(answers):,} questions resembled none of the gate's domains")


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(Options, argv, __doc__)
    folder = options.output_dir or (options.run_dir or DEFAULT_RUN) / "results"
    examples = read_questions(options)
    if writes := options.output_dir or options.question is None:
        check_output_folder(folder, examples)

    from qa_utils.loading import find_models, load_mixture
    from qa_utils.runtime import map_in_parallel, start_processes

    state = start_processes()
    experts, gate = find_models(options.models.paths(), options.run_dir)
    mixture = load_mixture(
        experts, options.gate or gate, state.device, options.answering, options.windows, options.trunk_cache_gb
    )
    models = ", ".join(f"{name} ({path})" for name, path in experts.items())
    report(f"Answering with {models}" + (f" by {mixture.routing} routing" if len(experts) > 1 else ""))
    answers = list(map_in_parallel(mixture.answer, examples, "answers"))
    if not state.is_main_process:
        return

    graded = grade(examples, answers)
    results = score(graded, mixture.gate.settings.domains if mixture.gate else ()) if graded else None
    if options.question is None:
        show(examples, answers, results)
    else:
        print(json.dumps(answers[0].to_record(), ensure_ascii=False))
    if writes:
        write_outputs(folder, answers, graded, results)
        report(f"Wrote {len(answers):,} answers to {folder}")


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
