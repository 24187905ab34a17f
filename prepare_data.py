"""Download the MRQA 2019 files and cut the benchmark's train, dev and test splits.

    python prepare_data.py                                       # the three few-shot domains
    python prepare_data.py --domain squad newsqa nat_questions   # 50,000 training questions each
    python prepare_data.py --source ~/mrqa --data_dir data       # from files that are already here

Splits go to DATA_DIR/{train,dev,test}/DOMAIN.jsonl.gz. One that already has a file is left as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qa_utils.cli import parse, run
from qa_utils.data.mrqa import BENCHMARK, FEW_SHOT
from qa_utils.data.splits import DEFAULT_DATA_DIR, prepare_domains
from qa_utils.errors import UserError


@dataclass(frozen=True)
class Options:
    domain: tuple[str, ...] = FEW_SHOT
    """Any of duorc, race, relation_extraction (few-shot) and squad, newsqa, nat_questions (in-domain)."""
    data_dir: Path = DEFAULT_DATA_DIR
    """Where the splits are written."""
    source: str | None = None
    """A base URL or a folder with MRQA's train/ and dev/ files. Unset: $QA_ADAPT_MRQA_SOURCE, else MRQA's own URL."""
    skip_md5: bool = False
    """Accept files that are not MRQA's byte for byte, such as unpacked copies."""


def prepare_data(options: Options) -> list[str]:
    """Write the missing splits, and return a line about each split."""
    for domain in options.domain:
        if domain not in BENCHMARK:
            raise UserError(f"unknown domain {domain!r}; the benchmark has {', '.join(BENCHMARK)}")
    return prepare_domains(options.data_dir, options.domain or FEW_SHOT, options.source, options.skip_md5)


def main(argv: Sequence[str] | None = None) -> None:
    print("\n".join(prepare_data(parse(Options, argv, __doc__))))


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
