"""The names of Hub data sets: hf://datasets/NAME[:CONFIG]:SPLIT."""

import re
from dataclasses import dataclass
from pathlib import Path

from qa_utils.errors import UserError


@dataclass(frozen=True)
class HubName:
    dataset: str
    config: str | None
    split: str  # which may be sliced, as in train[:500]

    @property
    def domain(self) -> str:
        return "_".join(filter(None, [Path(self.dataset).name, self.config]))


def parse_hub_name(source: str | Path) -> HubName | None:
    """None for an ordinary path."""
    if not str(source).startswith("hf:/"):  # pathlib turns "//" into "/"
        return None
    match = re.fullmatch(r"hf://?datasets/([^:]+)(?::([^:\[]+))?:([^:\[]+(?:\[.*\])?)", str(source))
    if not match:
        raise UserError(f"{source}: name a Hub data set as hf://datasets/NAME:SPLIT or hf://datasets/NAME:CONFIG:SPLIT")
    return HubName(dataset=match[1], config=match[2], split=match[3])
