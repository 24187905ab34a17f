"""What adapting gained over the model that it started from, with its uncertainty, in plain words."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qa_utils.cli import counted
from qa_utils.data.hold_out import context_keys

if TYPE_CHECKING:
    from qa_utils.predict.grading import Graded

Pairs = list[tuple["Graded", "Graded"]]  # adapted and starting model
Record = dict[str, Any]


def judge(adapted: Sequence["Graded"], untuned: Sequence["Graded"], start: str) -> Record:
    """Compare two models' answers to the same questions: in all, by domain and, for a sheet, by question."""
    pairs = list(zip(adapted, untuned, strict=True))

    def compare_by(key: Callable[["Graded"], str], pairs: Pairs) -> Record:
        groups = defaultdict(list)
        for pair in pairs:
            groups[key(pair[0])].append(pair)
        return {name: _compare(own) for name, own in groups.items()}

    return {
        "start": start,
        **_compare(pairs),
        "per_domain": compare_by(lambda each: str(each.example.domain), pairs),
        "per_question": compare_by(
            lambda each: each.example.question, [pair for pair in pairs if pair[0].example.is_cell]
        ),
    }


def _compare(pairs: Pairs) -> Record:
    after, before = 100 * np.array([(ours.f1, theirs.f1) for ours, theirs in pairs]).T
    contexts = context_keys(ours.example for ours, _ in pairs)
    interval = gain_interval(after - before, contexts)
    finding = "unclear"
    if interval and (interval[0] > 0 or interval[1] < 0):
        finding = "better" if interval[0] > 0 else "worse"
    apart, is_answerable = {}, np.array([bool(ours.example.answers) for ours, _ in pairs])
    if is_answerable.any() and not is_answerable.all():
        for name, chosen in (("answerable", is_answerable), ("unanswerable", ~is_answerable)):
            apart[name] = {"f1": float(after[chosen].mean()), "start_f1": float(before[chosen].mean())}
    # Where most questions have no answer, a model can gain F1 just by giving none.
    if finding == "better" and is_answerable.any() and (after - before)[is_answerable].sum() < 0:
        finding = "mixed"
    return {
        **apart,
        "questions": len(pairs),
        "contexts": len(set(contexts)),
        "f1": float(after.mean()),
        "start_f1": float(before.mean()),
        "f1_gain": float((after - before).mean()),
        "interval": interval,
        "finding": finding,
    }


def gain_interval(gains: np.ndarray, contexts: Sequence[str]) -> list[float] | None:
    """Student's 95% interval over contexts, since a bootstrap over a handful is too narrow. None for under three."""
    groups = np.unique(contexts, return_inverse=True)[1]
    freedom = int(groups.max())
    if freedom < 2:
        return None
    # One imaginary question that changed by 100 points: a few equal gains do not show that all would be equal.
    spread = np.square(np.bincount(groups, gains - gains.mean())).sum() + 100**2
    quantile = 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3 + 1.6 / freedom**4
    margin = quantile * math.sqrt(spread * (freedom + 1) / freedom) / len(gains)
    return [max(-100.0, float(gains.mean() - margin)), min(100.0, float(gains.mean() + margin))]


def explain(verdict: Record) -> Iterator[str]:
    """A line at a time."""
    yield (
        f"On {counted(verdict['questions'], 'question')} that it had not been trained on, the adapted model scored "
        f"{verdict['f1']:.1f} F1 out of 100. The starting model, {verdict['start']}, scored {verdict['start_f1']:.1f}."
    )
    yield f"That is a change of {_change(verdict)}."
    if "answerable" in verdict:
        some, none = verdict["answerable"], verdict["unanswerable"]
        yield (
            f"Where there is an answer, F1 went from {some['start_f1']:.0f} to {some['f1']:.0f}; "
            f"where there is none, from {none['start_f1']:.0f} to {none['f1']:.0f}."
        )
    if verdict["dev_picked_epochs"]:
        yield "These questions also picked the epochs, so new ones will do a little worse."
    yield {
        "mixed": "It gained only by answering less often, and finds fewer answers. Label more texts that have one.",
        "better": "Adapting helped, by more than chance explains. Use this run.",
        "worse": "Adapting did harm, by more than chance explains. Check your labels, and use the starting model.",
        "unclear": "These questions cannot tell whether adapting helped. More labels, on other texts, would show more.",
    }[verdict["finding"]]
    groups = verdict["per_question"] | (verdict["per_domain"] if len(verdict["per_domain"]) > 1 else {})
    if groups:
        yield "F1 before and after adapting, and the number of answers that it rests on:"
    for name, own in groups.items():
        yield f"{own['start_f1']:5.0f} to {own['f1']:3.0f}  on {own['questions']:3}, {own['finding']:7}  {name}"


def _change(comparison: Record) -> str:
    gain = f"{comparison['f1_gain']:+.1f}"
    if comparison["interval"] is None:
        return f"{gain} (too few texts to give a range)"
    low, high = comparison["interval"]
    return f"{gain} (with 95% confidence, between {low:+.1f} and {high:+.1f})"
