"""Our scorer as a local `evaluate` metric: `evaluate.load("qa_utils/squad_metric.py")` needs no network."""

import datasets
import evaluate

from qa_utils.metrics import score_answers


class SquadMetric(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="Exact match and F1 by the SQuAD rules, in percent.",
            citation="",
            inputs_description="predictions: answer texts. references: lists of gold texts, empty if unanswerable.",
            features=datasets.Features({"predictions": text, "references": datasets.Sequence(text)}),
        )

    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, float]:
        return score_answers(predictions, references)
