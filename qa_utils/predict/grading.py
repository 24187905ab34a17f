"""Answers against their gold answers: each question's scores, the totals, and the mistakes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from qa_utils.data.examples import Example
from qa_utils.files import digest
from qa_utils.metrics import score_answer, score_quality, score_routes, summarize_scores
from qa_utils.predict.answers import Answer

EXCERPT = 150  # characters on each side of a span


class Graded(NamedTuple):
    example: Example
    answer: Answer
    exact: float
    f1: float

    def to_record(self) -> dict[str, Any]:
        """What intervals and paired comparisons need of a question. Stored results pair by the exact context."""
        record = {"id": self.example.id, "domain": self.example.domain, "context": digest([self.example.context])[:16]}
        return record | {"exact_match": self.exact, "f1": self.f1, "score": self.answer.score}


def grade(examples: Sequence[Example], answers: Sequence[Answer]) -> list[Graded]:
    """The questions that have gold answers."""
    return [
        Graded(example, answer, *score_answer(answer.answer, example.answers))
        for example, answer in zip(examples, answers, strict=True)
        if example.answers is not None
    ]


def totals(graded: Sequence[Graded]) -> dict[str, Any]:
    golds = [each.example.answers or () for each in graded]
    return summarize_scores([(each.exact, each.f1) for each in graded], golds) | {"questions": len(graded)}


def summarize(graded: list[Graded], gate_domains: Sequence[str]) -> dict[str, Any]:
    """Overall, per domain and for the gate."""
    _, answers, exact, _ = zip(*graded, strict=True)
    results = totals(graded)
    by_domain = defaultdict(list)
    for each in graded:
        by_domain[each.example.domain].append(each)
    results["per_domain"] = {name: totals(own) for name, own in by_domain.items()}
    results["answered_by"] = dict(Counter(answer.expert for answer in answers))
    results["score"] = score_quality([answer.score for answer in answers], exact)
    if known := [(str(e.domain), a) for e, a, *_ in graded if a.nearest_domain and e.domain in gate_domains]:
        true, nearest = [domain for domain, _ in known], [str(answer.nearest_domain) for _, answer in known]
        outcomes = ["unknown" if not a.domain else "own" if a.domain == domain else "wrong" for domain, a in known]
        shares = {kind: 100 * outcomes.count(kind) / len(known) for kind in ("own", "wrong", "unknown")}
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
