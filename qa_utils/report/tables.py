"""Result folders as tables: beside the reports' figures, by domain, with intervals, and over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

from qa_utils.errors import UserError
from qa_utils.report import published
from qa_utils.report.published import ABSENT
from qa_utils.report.question_scores import QuestionScores, mean_of_seeds
from qa_utils.report.results import Folder, Result, Score

NOT_RUN = "not run"
UNTUNED = {"untuned": ("Untuned model, our decoder", ABSENT, ABSENT)}
COMPARISON_NOTES = [
    "Scores are EM / F1. A dash marks a figure that the report does not give.",
    "Measure a method against our untuned and baseline rows, not against the report's figure. The reports appear to "
    "use the course's decoder, which cannot return a one-token answer or a window's last token. Ours can, and that "
    "alone raises the scores, with no training.",
    "Each model that was tuned on these domains is its best epoch on dev, so dev scores are a little optimistic.",
    "The untuned model is DistilBERT trained on SQuAD, unless MODEL named another. With --reduced a chain also starts "
    "from it, and sees far less data than the reports' models did.",
]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()
    label_columns: int = 1  # the others hold figures


Section = tuple[Folder, Sequence[str], list[Table]]  # with its notes and tables


def paired_columns(*columns: str) -> list[str]:
    return [f"{column}, {whose}" for column in columns for whose in ("ours", "report")]


def score_cell(result: Result | None, domain: str = "") -> str:
    if result is None:
        return NOT_RUN
    score = result.per_domain.get(domain) if domain else result.overall
    return f"{score.exact_match:.2f} / {score.f1:.2f}" if score else "no gold answers"


def duration(seconds: int) -> str:
    minutes = seconds // 60
    return f"{minutes // 60}h {minutes % 60:02}m" if minutes >= 60 else f"{minutes}m {seconds % 60:02}s"


def comparison_tables(folder: Folder) -> tuple[list[Table], set[str]]:
    """The reports' tables for which the folder has results, and the names of the results in them."""
    on_benchmark = {name for name, each in folder.results.items() if each.per_domain.keys() <= published.DOMAINS.keys()}
    tables, used = [], set()

    def find(row: str, split: str = "dev") -> Result | None:
        used.add(name := f"results/{split}/{row}")
        return folder.results[name] if name in on_benchmark else None

    def overall(rows: dict[str, tuple[str, str, str]]) -> list[list[str]]:
        return [
            [label, score_cell(find(row)), dev, score_cell(find(row, "test")), test]
            for row, (label, dev, test) in (UNTUNED | rows).items()
        ]

    def by_domain(label: str, row: str, reported: dict[str, str]) -> list[str]:
        pairs = {column: (score_cell(find(row), column), figure) for column, figure in reported.items()}
        return [label, *(cell for column in ("", *published.DOMAINS) for cell in pairs.get(column, ("", "")))]

    def has_any(rows: Sequence[str]) -> bool:
        return any(f"results/{split}/{row}" in on_benchmark for row in rows for split in ("dev", "test"))

    if has_any(list(published.ROUTED)):
        tables.append(
            Table("First report, Table 2", ["Model", *paired_columns("Dev", "Test")], overall(published.ROUTED))
        )
    if has_any([name.removeprefix("results/dev/") for name in on_benchmark if name.startswith("results/dev/expert_")]):
        rows = [by_domain(UNTUNED["untuned"][0], "untuned", dict.fromkeys(["", *published.DOMAINS], ABSENT))]
        for row, (generalist, experts) in published.BY_DOMAIN.items():
            tag, suffix = ("", "") if row == "baseline" else (f" ({row.upper()})", f"_{row}")
            reported = {"": published.ROUTED[row][1], **dict(zip(published.DOMAINS, generalist, strict=True))}
            rows.append(by_domain(f"Generalist{tag}", row, reported))
            for (domain, label), figure in zip(published.DOMAINS.items(), experts, strict=True):
                rows.append(by_domain(f"{label} expert{tag}", f"expert_{domain}{suffix}", {domain: figure}))
        header = ["Model", *paired_columns("All", *published.DOMAINS.values())]
        tables.append(Table("First report, Table 3: dev scores by domain", header, rows))
    if gated := [row for row in published.ROUTED if row.startswith("moe") and has_any([row])]:
        cells = ["Domain classifier"]
        for split, figure in published.GATE_ACCURACY.items():
            result = find(gated[0], split)  # all mixtures have the same gate
            accuracy = result.gate_accuracy if result else None
            cells += [NOT_RUN if accuracy is None else f"{accuracy:.2f}", figure]
        note = "The percentage of questions whose domain the gate names, which the report calls its precision."
        tables.append(
            Table("First report, Table 4: the gate", ["Model", *paired_columns("Dev", "Test")], [cells], [note])
        )
    if has_any(list(published.BLENDED)):
        rows = overall(published.BLENDED)
        rows[0] += ["none", ABSENT]
        for cells, (row, (figure, models)) in zip(rows[1:], published.BLENDED_TIMES.items(), strict=True):
            times = [folder.seconds.get(name) for name in folder.trainings if name.startswith(models)]
            took = duration(sum(filter(None, times))) if times and None not in times else "not timed"
            cells += [took if has_any([row]) else NOT_RUN, figure]
        note = "Our time is the sum over the row's models, and the grid for the last, on other hardware than theirs."
        tables.append(Table("Second report", ["System", *paired_columns("Dev", "Test", "Training time")], rows, [note]))
    return tables, used & on_benchmark


def plain_table(results: dict[str, Result]) -> Table:
    def figures(score: Score | None) -> list[str]:
        return [f"{score.questions:,}", f"{score.exact_match:.2f}", f"{score.f1:.2f}"] if score else [ABSENT] * 3

    rows = []
    notes = ["Dev figures can be a little optimistic: training fits the score on dev, and may choose an epoch by it."]
    for name, result in results.items():
        rows += [[name, domain, *figures(score)] for domain, score in result.per_domain.items()]
        if len(result.per_domain) != 1:
            rows.append([name, "all" if result.overall else "no gold answers", *figures(result.overall)])
        if result.gate_accuracy is not None:
            notes.append(f"The gate names the right domain for {result.gate_accuracy:.2f}% of the questions ({name}).")
    return Table("Scores by domain", ["Results", "Domain", "Questions", "EM", "F1"], rows, notes, label_columns=2)


def interval_table(title: str, results: dict[str, QuestionScores], sign: str = "") -> list[Table]:
    rows = []
    for name, overall in results.items():
        groups = list(overall.by_domain().items())
        if len(groups) > 1:
            groups.append(("all", overall))
        for domain, scores in groups:
            cells = [f"{mean:{sign}.2f}" for mean in scores.values.mean(0)]
            if (interval := scores.interval()) is not None:
                for column, (low, high) in enumerate(interval):
                    cells[column] += f" ({low:{sign}.1f} to {high:{sign}.1f})"
            rows.append([name, domain, f"{len(scores.questions):,}", *cells])
    note = "In brackets, 95% bootstrap intervals over contexts. They are too narrow for a domain with few contexts."
    return [Table(title, ["Results", "Domain", "Questions", "EM", "F1"], rows, [note], label_columns=2)] if rows else []


def uncertainty_tables(results: dict[str, QuestionScores], baseline: QuestionScores | None) -> list[Table]:
    gains = {name: scores.gain_over(baseline) for name, scores in results.items() if baseline}
    paired = {name: gain for name, gain in gains.items() if gain.questions}
    return interval_table("Intervals", results) + interval_table("Paired gains over the baseline", paired, "+")


def scores_of(folder: Folder) -> dict[str, QuestionScores]:
    return {name: result.question_scores for name, result in folder.results.items() if result.question_scores}


def section(folder: Folder, baseline: QuestionScores | None) -> Section:
    tables, used = comparison_tables(folder)
    others = {name: result for name, result in folder.results.items() if name not in used}
    notes = COMPARISON_NOTES if tables else []
    if others:
        tables.append(plain_table(others))
    return folder, notes, tables + uncertainty_tables(scores_of(folder), baseline)


def seeds_section(folders: list[Folder], baseline: QuestionScores | None) -> Section:
    seeds = [scores_of(folder) for folder in folders]
    if len(seeds) < 2 or not all(seeds):
        raise UserError("--seeds needs at least two --result_dirs, each with scores for labelled questions")
    if all(len(seed) == 1 for seed in seeds):  # output folders of run_moe.py, whose results are named after the folders
        seeds = [{"results": scores} for seed in seeds for scores in seed.values()]
    means, rows = {}, []
    for name in dict.fromkeys(name for seed in seeds for name in seed):
        summary = mean_of_seeds([seed[name] for seed in seeds]) if all(name in seed for seed in seeds) else None
        if summary is None:
            raise UserError(f"--seeds: the folders do not all have {name}, with scores for the same questions")
        means[name], deviations = summary
        pairs = zip(means[name].values.mean(0), deviations, strict=True)
        rows.append([name, *(f"{mean:.2f} ± {deviation:.2f}" for mean, deviation in pairs)])
    table = Table("Mean and standard deviation", ["Results", "EM", "F1"], rows)
    return (
        Folder(f"Mean of {len(folders)} seeds", results={}, trainings={}, seconds={}),
        (),
        [table, *uncertainty_tables(means, baseline)],
    )
