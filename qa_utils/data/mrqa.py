"""The benchmark: which MRQA 2019 files it comes from, how to get them, and where its splits lie in them."""

import gzip
import hashlib
import json
import os
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from qa_utils.errors import UserError
from qa_utils.files import cache_dir, checksum, digest

MRQA_URL = "https://s3.us-east-2.amazonaws.com/mrqa/release/v2"
FEW_SHOT = ("duorc", "race", "relation_extraction")
IN_DOMAIN = ("squad", "newsqa", "nat_questions")


@dataclass(frozen=True)
class SplitSource:
    """The questions from `start` to `stop` of one MRQA file, in file order, or a fixed sample of `size`."""

    file: str
    md5: str
    start: int
    stop: int
    size: int | None = None


def sample(positions: range, size: int | None) -> set[int]:
    """A fixed sample, ranked by a hash because random.sample may change between Python versions."""
    return set(sorted(positions, key=lambda position: digest([position]))[:size])


def few_shot_splits(name: str, md5: str, train: int, dev: int, test: int) -> dict[str, SplitSource]:
    file = f"dev/{name}.jsonl.gz"
    return {
        "train": SplitSource(file, md5, 0, train),
        "dev": SplitSource(file, md5, train, train + dev),
        "test": SplitSource(file, md5, train + dev, train + dev + test),
    }


def in_domain_splits(name: str, train_md5: str, train: int, dev_md5: str, dev: int) -> dict[str, SplitSource]:
    return {
        "train": SplitSource(f"train/{name}.jsonl.gz", train_md5, 0, train, size=50_000),
        "dev": SplitSource(f"dev/{name}.jsonl.gz", dev_md5, 0, dev),
    }


BENCHMARK = {
    "duorc": few_shot_splits("DuoRC.ParaphraseRC", "b325c0ad2fa10e699136561ee70c5ddd", 127, 126, 1_248),
    "race": few_shot_splits("RACE", "ba8063647955bbb3ba63e9b17d82e815", 127, 128, 419),
    "relation_extraction": few_shot_splits("RelationExtraction", "266be75954fcb31b9dbfa9be7a61f088", 127, 128, 2_693),
    "squad": in_domain_splits(
        "SQuAD", "efd6a551d2697c20a694e933210489f8", 86_588, "05f3f16c5c31ba8e46ff5fa80647ac46", 10_507
    ),
    "newsqa": in_domain_splits(
        "NewsQA", "182f4e977b849cb1dbfb796030b91444", 74_160, "5c188c92a84ddffe2ab590ac7598bde2", 4_212
    ),
    "nat_questions": in_domain_splits(
        "NaturalQuestionsShort", "e27d27bf7c49eb5ead43cef3f41de6be", 104_071, "c0347eebbca02d10d1b07b9a64efe61d", 12_836
    ),
}


def write_split(domain: str, split: str, target: Path, source: str | None, skip_md5: bool) -> int:
    """Write one split in MRQA's format, without its token lists, and count its questions.

    Only a test split may be missing from the source. It then counts 0, and `target` is of no use.
    """
    origin = BENCHMARK[domain][split]
    source = source or os.environ.get("QA_ADAPT_MRQA_SOURCE") or MRQA_URL
    md5 = None if skip_md5 else origin.md5
    if source.startswith(("http://", "https://")):
        path = download(f"{source.rstrip('/')}/{origin.file}", md5)
    else:
        path = find_in_folder(Path(source), origin.file, md5, flat=domain in FEW_SHOT)
    positions, written = sample(range(origin.start, origin.stop), origin.size), 0
    with gzip.open(target, "wt", encoding="utf-8", compresslevel=4) as file:
        print(json.dumps({"header": {"dataset": domain, "split": split}}), file=file)
        for record in select_questions(path, positions):
            print(json.dumps(record), file=file)
            written += len(record["qas"])
    if written == len(positions):
        return written
    if split == "test":
        return 0
    raise UserError(f"{path}: holds only {written:,} of the {len(positions):,} {split} questions of {domain}")


def select_questions(path: Path, positions: Collection[int]) -> Iterator[dict[str, Any]]:
    """Yield each context with those of its questions whose place in the file is among `positions`."""
    position, lines_read = count(), 0
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            for line in file:
                if line.strip() and "header" not in (record := json.loads(line)):
                    qas = [without_tokens(qa) for qa in record["qas"] if next(position) in positions]
                    if qas:
                        yield {"context": record["context"], "qas": qas}
                lines_read += 1
    except (EOFError, gzip.BadGzipFile, zlib.error, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path}: line {lines_read + 1}: cut off or not in MRQA's format ({error})") from error


def without_tokens(qa: dict[str, Any]) -> dict[str, Any]:
    detected = [{"text": answer["text"], "char_spans": answer["char_spans"]} for answer in qa["detected_answers"]]
    return {"qid": qa["qid"], "question": qa["question"], "answers": qa["answers"], "detected_answers": detected}


def find_in_folder(folder: Path, file: str, md5: str | None, *, flat: bool) -> Path:
    """`flat` also looks outside the split's subfolder, which is safe only if train and dev files cannot be confused."""
    places = [folder / file, folder / Path(file).name] if flat else [folder / file]
    for path in [*places, *(place.with_suffix("") for place in places)]:
        if path.is_file():
            if md5 and md5_of(path) != md5:
                raise UserError(f"{path}: not MRQA's file, whose md5 is {md5}; --skip_md5 accepts an altered copy")
            return path
    raise UserError(f"{' or '.join(map(str, places))}: no such file")


def download(url: str, md5: str | None) -> Path:
    from filelock import FileLock

    path = cache_dir("mrqa") / digest([url])[:12] / url.rpartition("/")[2]
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            partial = Path(f"{path}.part")
            resume_download(url, partial)
            partial.replace(path)
        if md5 and md5_of(path) != md5:
            path.unlink()
            raise UserError(f"{url}: the download does not have MRQA's md5, {md5}, and was deleted")
    return path


def resume_download(url: str, partial: Path) -> None:
    import requests
    import urllib3
    from tqdm import tqdm

    done = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
    try:
        with requests.get(url, headers=headers, stream=True, timeout=(10, 60)) as response:
            if done and response.status_code == requests.codes.range_not_satisfiable:
                return  # nothing was left to fetch
            response.raise_for_status()
            if response.status_code != requests.codes.partial_content:
                done = 0  # the server sends the whole file
            size = response.raw.length_remaining
            progress = tqdm(desc=partial.stem, initial=done, total=size and done + size, unit="B", unit_scale=True)
            with progress, partial.open("ab" if done else "wb") as file:
                # Raw bytes: some servers label a .gz as an encoding, which requests would unpack.
                for chunk in response.raw.stream(1 << 16, decode_content=False):
                    progress.update(file.write(chunk))
    except requests.HTTPError as error:
        raise UserError(f"{url}: the server answered {response.status_code} {response.reason}") from error
    except requests.RequestException as error:
        raise UserError(f"{url}: cannot be reached ({type(error).__name__})") from error
    except urllib3.exceptions.HTTPError as error:
        raise UserError(f"{url}: the download broke off; the next attempt resumes it") from error


def md5_of(path: Path) -> str:
    return checksum(path, lambda: hashlib.md5(usedforsecurity=False))
