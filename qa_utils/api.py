"""The Python API. Every script imports this module, so PyTorch is imported only by `load`."""

import warnings
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qa_utils.cli import from_keywords
from qa_utils.data.examples import Example
from qa_utils.errors import UserError
from qa_utils.hub import download_run
from qa_utils.options import AnswerOptions, WindowOptions
from qa_utils.run_dir import GENERALIST, RunModels, run_models

if TYPE_CHECKING:
    from qa_utils.predict.answers import Answer
    from qa_utils.predict.mixture import Mixture

Context = str | Sequence[str]


@dataclass(frozen=True)
class Candidate:
    """`context[start:end]` is the answer; among several contexts, `contexts[context_index][start:end]`."""

    answer: str
    start: int
    end: int
    score: float
    context_index: int


@dataclass(frozen=True)
class Reply(Candidate):
    expert: str
    domain: str | None
    nearest_domain: str | None
    gate_confidence: float | None
    n_best: list[Candidate]


@dataclass(frozen=True)
class Finding:
    """An answer and its source. The fields are those of a sheet's row."""

    answer: str
    value: str
    score: float
    document: Path
    page: str
    evidence: str
    start: int
    end: int


class Answerer:
    def __init__(self, mixture: "Mixture") -> None:
        self.mixture = mixture

    def ask(self, question: str, context: Context) -> Reply:
        """The best answer in one context, or in any of a list of them."""
        return self.ask_many([question], [context])[0]

    def ask_many(self, questions: Sequence[str], contexts: str | Sequence[Context]) -> list[Reply]:
        """Answer each question: all from one context, or each from its own entry of `contexts`."""
        questions = _listed(questions, "the questions of ask_many")
        contexts = [contexts] * len(questions) if isinstance(contexts, str) else _listed(contexts, "contexts")
        if len(contexts) != len(questions):
            raise UserError(f"contexts needs an entry for each question: {len(questions)}, not {len(contexts)}")
        examples = []
        for number, (question, context) in enumerate(zip(questions, contexts, strict=True)):
            texts = [context] if isinstance(context, str) else _listed(context, f"context {number} must be text, or it")
            if not all(isinstance(text, str) for text in (question, *texts)):
                raise UserError(f"question {number}: the question and each context must be text")
            examples.append(Example.asked(question, texts, str(number)))
        return [_reply(*pair) for pair in zip(examples, self.mixture.answer(examples), strict=True)]

    def ask_documents(
        self, question: str, documents: str | Path | Sequence[str | Path], top_k: int = 5, encoding: str = "utf-8"
    ) -> list[Finding]:
        """The best answers in files and folders, best first. Warns of each file that could not be read in full."""
        from qa_utils.data.document_files import find_documents
        from qa_utils.data.values import value_of
        from qa_utils.predict.extraction import answer_documents

        if not isinstance(question, str) or not isinstance(top_k, int) or top_k < 1:
            raise UserError("the question must be text, and top_k a whole number of at least 1")
        given = [documents] if isinstance(documents, str | Path) else _listed(documents, "documents")
        paths = find_documents([Path(path) for path in given])
        best: list[Finding] = []
        for answered in answer_documents(self.mixture, paths, [Example.asked(question, []).question], encoding):
            document = answered.document
            if document.status:
                warnings.warn(f"{answered.path}: {document.status}", stacklevel=2)
            for start, end, score in answered.cells[0].answers:
                answer = document.text[start:end]
                finding = Finding(
                    answer=answer,
                    value=value_of(answer),
                    score=score,
                    document=answered.path,
                    page=document.page_at(start),
                    evidence=document.evidence_for((start, end)),
                    start=start,
                    end=end,
                )
                best.append(finding)
            best = sorted(best, key=lambda finding: -finding.score)[:top_k]
        return best


def _listed(values: Any, what: str) -> list[Any]:
    if isinstance(values, str | Mapping | Set) or not isinstance(values, Iterable):
        raise UserError(f"{what} must be a list, not {type(values).__name__}")
    return list(values)


def _reply(example: Example, answer: "Answer") -> Reply:
    def locate(span: Any) -> tuple[str, int, int, float, int]:
        index = bisect_right(example.breaks, span.start)
        origin = (0, *example.breaks)[index]
        return span.answer, span.start - origin, span.end - origin, span.score, index

    n_best = [Candidate(*locate(span)) for span in answer.n_best]
    return Reply(*locate(answer), answer.expert, answer.domain, answer.nearest_domain, answer.gate_confidence, n_best)


@dataclass(frozen=True)
class LoadOptions:
    answering: AnswerOptions
    windows: WindowOptions


def load(path: str | Path, device: str | None = None, **options: Any) -> Answerer:
    """Load a run folder, a model folder, or a run or model on the Hub. `options` are run_moe.py's answering flags."""
    import torch

    from qa_utils.predict.loading import load_mixture

    flags = from_keywords(LoadOptions, options)
    folder = Path(path) if Path(path).is_dir() else download_run(str(path))
    models = run_models(folder) if folder else RunModels({GENERALIST: str(path)})
    try:
        chosen = torch.empty(0, device=device or torch.accelerator.current_accelerator(check_available=True)).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"cannot use the device {device!r}: {error}") from error
    return Answerer(load_mixture(models, chosen, flags.answering, flags.windows))
