"""The README of a run on the Hub. It takes only figures from the results, so that no user's text gets into it."""

from collections.abc import Sequence
from typing import Any

from huggingface_hub import ModelCardData

from qa_utils.cli import counted
from qa_utils.report.pages import escape_markdown

Record = dict[str, Any]
CARD = """\
---
{metadata}
---

# {repo_id}

Extractive question answering, adapted with qa-adapt. Each answer is a span of the text that it is given.

- Domains: {domains}
- Base model: {base_model}
- The base model's licence: {licence}

```python
from qa_utils import load

model = load("{repo_id}")
print(model.ask("Who pays for repairs?", "The Tenant pays for repairs.").answer)
```

## Scores

{scores}
{gain}"""


def model_card(
    repo_id: str, base_model: str | None, licence: Record, domains: Sequence[str], scores: Record, verdict: Record
) -> str:
    """`licence` holds the base model's `license` fields, `scores` is all_results.json and `verdict` is verdict.json."""
    metadata = ModelCardData(base_model=base_model, pipeline_tag="question-answering", tags=["qa-adapt"], **licence)
    return CARD.format(
        metadata=metadata.to_yaml(),
        repo_id=repo_id,
        domains=escape_markdown(", ".join(domains)) or "not recorded",
        base_model=escape_markdown(base_model or "not recorded"),
        licence=escape_markdown(str(licence.get("license_name") or licence.get("license") or "unknown")),
        scores=_score_table(scores, domains) if scores else "This run has not been scored.",
        gain=_gain(verdict) if verdict else "",
    )


def _score_table(scores: Record, domains: Sequence[str]) -> str:
    # Any other name comes from a file that was answered later, and may be private.
    rows = [(name, row) for name, row in scores["per_domain"].items() if name in domains]
    lines = ["| Domain | Questions | Exact match | F1 |", "|---|---:|---:|---:|"]
    for name, row in [*rows, ("all", scores)]:
        lines.append(f"| {escape_markdown(name)} | {row['questions']:,} | {row['exact_match']:.2f} | {row['f1']:.2f} |")
    return "\n".join([*lines, "", "These are the questions that the run last scored, usually its dev questions."])


def _gain(verdict: Record) -> str:
    interval = ""
    if verdict["interval"]:
        low, high = verdict["interval"]
        interval = f" (95% interval: {low:+.1f} to {high:+.1f})"
    return (
        f"\nOn {counted(verdict['questions'], 'held-out question')}, the run's last training took F1 from "
        f"{verdict['start_f1']:.1f} to {verdict['f1']:.1f}, a change of {verdict['f1_gain']:+.1f}{interval}.\n"
    )
