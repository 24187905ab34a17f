"""Routing rules: from the gate's prediction for a question to a weight for each model that answers it."""

from qa_utils.errors import UserError
from qa_utils.model.checkpoints import Settings
from qa_utils.model.gate import GatePrediction
from qa_utils.options import AnswerOptions
from qa_utils.run_dir import GENERALIST

BLENDS = ("soft", "uniform", "mlp")


class Router:
    """A new rule needs its name in `options.Routing`, and a branch in `weights` and, if it averages, in `blended`."""

    def __init__(self, experts: dict[str, Settings], gate: Settings | None, options: AnswerOptions) -> None:
        self.experts, self.gate = experts, gate
        self.rule = options.routing or self._default_rule()
        self.threshold = options.threshold
        if self.threshold is None and gate:
            self.threshold = gate.gate_threshold
        if self.rule != "uniform":
            self._check_gate()

    def weights(self, prediction: GatePrediction) -> dict[str, float]:
        if self.rule == "uniform":
            return dict.fromkeys(self.experts, 1 / len(self.experts))
        if self.rule in BLENDS:
            return {self.expert_for(domain): weight for domain, weight in prediction.probabilities.items()}
        domain = prediction.likeliest
        if self.rule == "top1":
            return {self.expert_for(domain): 1.0}
        is_unsure = prediction.probabilities[domain] < (self.threshold or 0) and not self._was_added(domain)
        is_unknown = self.rule == "guarded" and not prediction.is_familiar
        return {GENERALIST if is_unsure or is_unknown else self.expert_for(domain): 1.0}

    def expert_for(self, domain: str) -> str:
        """A generalist that was trained on one domain alone serves as its expert."""
        return domain if domain in self.experts else GENERALIST

    def blended(self) -> list[str]:
        """The models whose logits this rule may average."""
        if self.rule == "soft" and self.gate:
            return [self.expert_for(domain) for domain in self.gate.domains]
        return list(self.experts) if self.rule in BLENDS else []

    def _was_added(self, domain: str) -> bool:
        """A generalist knows neither the answer lengths nor the unanswerable questions of a domain added after it."""
        pooled = self.experts[GENERALIST].domains
        return (
            bool(pooled)
            and domain not in pooled
            and self.gate is not None
            and not set(pooled).isdisjoint(self.gate.domains)
        )

    def _default_rule(self) -> str:
        if self.gate is None:
            return "uniform" if len(self.experts) == 1 else "top1"
        if self.gate.kind == "mlp":
            return "mlp"
        return "guarded" if GENERALIST in self.experts else "top1"

    def _check_gate(self) -> None:
        if self.gate is None:
            raise UserError(
                f"routing between {', '.join(self.experts)} needs a gate: train one with train_gate.py, "
                "or average them with --routing uniform"
            )
        is_mlp = self.gate.kind == "mlp"
        if is_mlp != (self.rule == "mlp"):
            raise UserError(
                f"--routing {self.rule} needs {'a domain' if is_mlp else 'an MLP'} gate, and this is not one"
            )
        names = sorted(name for name in self.experts if is_mlp or name != GENERALIST)
        served = set(names)
        if not is_mlp and GENERALIST in self.experts and len(self.experts[GENERALIST].domains) == 1:
            served |= set(self.experts[GENERALIST].domains) & set(self.gate.domains)
        if served != set(self.gate.domains):
            raise UserError(
                f"the gate chooses between {', '.join(self.gate.domains)}, but the experts are "
                f"{', '.join(names) or 'missing'}; train the missing experts, or the gate again"
            )
        if self.rule in ("guarded", "threshold") and GENERALIST not in self.experts:
            raise UserError(f"--routing {self.rule} needs a generalist; name one, or use --routing top1")
