"""The Python API. Every script imports this module, so PyTorch is imported only by `load`."""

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
    from qa_utils.predict.mixture import Answer, Mixture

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
            raise UserError(f"{len(questions)} questions need as many entries in contexts, not {len(contexts)}")
        examples = []
        for number, (question, context) in enumerate(zip(questions, contexts, strict=True)):
            texts = [context] if isinstance(context, str) else _listed(context, f"context {number} must be text, or it")
            if not all(isinstance(text, str) for text in (question, *texts)):
                raise UserError(f"question {number}: the question and each context must be text")
            examples.append(Example.asked(question, texts, str(number)))
        return [_reply(*pair) for pair in zip(examples, self.mixture.answer(examples), strict=True)]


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
