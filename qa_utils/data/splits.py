"""Which files a job reads, and which of their questions are train, dev and test."""

import os
import shlex
import shutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from qa_utils.cli import counted, log
from qa_utils.data.examples import Example
from qa_utils.data.hold_out import context_keys, hold_out
from qa_utils.data.hub_names import parse_hub_name
from qa_utils.data.mrqa import BENCHMARK, FEW_SHOT, IN_DOMAIN, sample, write_split
from qa_utils.data.reader import ReadOptions, read_examples
from qa_utils.data.text import canonical
from qa_utils.errors import UserError

DEFAULT_DATA_DIR = Path("data")
FOLDERS = {"train": ("train",), "dev": ("dev", "val", "validation"), "test": ("test",)}
FOLDER_PREFIXES = ("", "indomain_", "oodomain_")
NOT_DATA = (".*", "~$*", "*~", "*.lock", "*.pt", "Thumbs.db", "desktop.ini")  # *.pt: RobustQA's caches
LOCK_FILE = ".prepare.lock"
_remembered: ContextVar[dict[Hashable, Any] | None] = ContextVar("remembered", default=None)


@dataclass(frozen=True)
class DataOptions:
    data_dir: Path = DEFAULT_DATA_DIR
    """A folder of SPLIT/DOMAIN.EXT files, where SPLIT is train, dev or test."""
    domain: tuple[str, ...] = ()
    """Domains of --data_dir; unset, all but the in-domain sets. With --train_file, one name for all the files."""
    train_file: tuple[str, ...] = ()
    """Files to train on instead of --data_dir. Each is a domain, named after the file."""
    validation_file: tuple[str, ...] = ()
    """Dev files. A domain without one has about a fifth of its questions held out, by context."""
    max_train_samples: int | None = None
    """Use at most this many training questions of each domain: the same ones under every seed."""
    max_eval_samples: int | None = None
    """Use at most this many dev or test questions of each domain: the same ones under every seed."""
    reading: ReadOptions = field(default_factory=ReadOptions)


def list_domains(data_dir: Path, split: str = "train") -> list[str]:
    return list(find_files(data_dir, split))


def split_files(data_dir: Path, split: str, domains: Sequence[str] = ()) -> dict[str, Path]:
    """The file of each domain in `split`, or of all that have one. Missing benchmark domains are fetched."""
    files = find_files(data_dir, split)
    # Fetch nothing for a domain that has a train file: it may be the user's own, under a benchmark's name.
    present = {*files, *list_domains(data_dir)}
    known = present.union(*(list_domains(data_dir, other) for other in FOLDERS))
    for domain in domains:
        if domain not in known and domain not in BENCHMARK:
            raise UserError(
                f"unknown domain {domain!r}: {data_dir} has {', '.join(sorted(known)) or 'none'}, "
                f"and the benchmark has {', '.join(BENCHMARK)}"
            )
    if missing := [domain for domain in domains if domain not in present and split in BENCHMARK.get(domain, {})]:
        log(f"{data_dir} lacks {', '.join(missing)}: fetching the benchmark's data")
        try:
            prepare_domains(data_dir, missing)
        except (UserError, OSError) as error:
            raise UserError(f"{error}. To get the data, run: {prepare_command(data_dir, missing)}") from error
    files = find_files(data_dir, split)
    for domain in domains:
        if domain not in files:
            message = f"{data_dir} has no {split} file for {domain}"
            if split in BENCHMARK.get(domain, {}):
                message += f"; for the benchmark's, run: {prepare_command(data_dir, [domain])}"
            raise UserError(message)
    return {domain: files[domain] for domain in domains or files}


def job_domains(options: DataOptions) -> list[str]:
    """The names of the domains that the job reads. Reads and fetches no data."""
    if options.train_file and len(options.domain) > 1:
        raise UserError("--train_file takes one --domain, as a name for all its files, or none")
    if names := options.domain or [domain_of(file) for file in options.train_file]:
        if not options.domain and len(set(names)) < len(set(options.train_file)):
            raise UserError(
                "files of one name would be one domain: rename each --train_file after its domain, "
                "or pool them with --domain NAME"
            )
        for name in names:
            if not name or name.startswith(".") or Path(name).name != name:
                raise UserError(
                    f"{name!r} cannot name a domain, because it cannot name a visible folder; change --domain"
                )
        return list(dict.fromkeys(names))
    data_dir = options.data_dir
    # Take the lock, or this process could list the folder while another is moving fetched files into it.
    with lock(data_dir) if os.access(data_dir / LOCK_FILE, os.W_OK) else nullcontext():
        found = list_domains(data_dir) or list_domains(data_dir, "dev") or list_domains(data_dir, "test")
        if not found and data_dir == DEFAULT_DATA_DIR and not any(map(is_data, data_dir.glob("*"))):
            return list(FEW_SHOT)
    if not found:
        cause = "holds no files such as train/DOMAIN.jsonl" if data_dir.is_dir() else "no such folder"
        raise UserError(f"--data_dir {data_dir}: {cause}")
    return [domain for domain in found if domain not in IN_DOMAIN] or found


@contextmanager
def reading_once() -> Iterator[None]:
    """Give all the steps of a job the same questions, even if the user edits a file while the job runs."""
    token = _remembered.set({})
    try:
        yield
    finally:
        _remembered.reset(token)


def _once(key: Hashable, compute: Callable[[], Any]) -> Any:
    remembered = _remembered.get()
    if remembered is None:
        return compute()
    if key not in remembered:
        remembered[key] = compute()
    return remembered[key]


def _read_and_hold_out(options: DataOptions, domain: str, files: Sequence[str]) -> tuple[list[Example], list[Example]]:
    key = "held out", options.reading, domain, *files
    return _once(key, lambda: hold_out(read_domain(options, domain, files, training=True)))


def load_splits(options: DataOptions) -> Iterator[tuple[list[Example], list[Example]]]:
    """Yield the train and dev questions of one domain at a time."""
    train_files = job_files(options, "train")
    dev_files = job_files(options, "dev")
    train_contexts: set[str] = set()
    dev_contexts: set[str] = set()
    train_questions: set[str] = set()
    dev_questions: set[str] = set()
    for done, (domain, files) in enumerate(train_files.items(), start=1):
        if dev_files[domain]:
            train = read_domain(options, domain, files, training=True)
            dev = read_domain(options, domain, dev_files[domain], training=False)
        else:
            train, dev = _read_and_hold_out(options, domain, files)
        if unlabelled := next((example for example in dev if example.answers is None), None):
            raise UserError(f"{unlabelled.where}: has no answer, and dev questions need one")
        train, dev = subset(train, options.max_train_samples), subset(dev, options.max_eval_samples)
        keys = context_keys(train + dev)
        train_contexts.update(keys[: len(train)])
        dev_contexts.update(keys[len(train) :])
        train_questions.update(canonical(example.question) for example in train)
        dev_questions.update(canonical(example.question) for example in dev if not example.is_cell)
        if done == len(train_files):  # warn before the last yield, since the caller may stop there
            contexts, questions = len(train_contexts & dev_contexts), len(train_questions & dev_questions)
            if contexts or questions:
                warning = f"warning: train and dev share {contexts} context(s) and {questions} question text(s)"
                _once(warning, partial(log, warning))
        yield train, dev


def load_split(options: DataOptions, split: str) -> list[Example]:
    """The train, dev or test questions of all the job's domains, for prediction."""
    limit = options.max_train_samples if split == "train" else options.max_eval_samples
    dev_files = {} if split == "test" else job_files(options, "dev")
    domains = {}
    for domain, files in job_files(options, split).items():
        if split != "test" and not dev_files[domain]:
            train, dev = _read_and_hold_out(options, domain, job_files(options, "train", [domain])[domain])
            examples = train if split == "train" else dev
        else:
            examples = read_domain(options, domain, files, training=split == "train")
        domains[domain] = subset(examples, limit)
    return pool(domains)


def job_files(options: DataOptions, split: str, only: Sequence[str] = ()) -> dict[str, list[str]]:
    """The files in `split` of each of the job's domains, or `only` of some. In dev a domain may have none."""
    if options.train_file and split == "test":
        raise UserError("a test split comes from --data_dir, not from --train_file")
    named = {"train": options.train_file, "dev": options.validation_file, "test": ()}[split]
    files = assign_files(named, job_domains(options))
    if options.train_file:
        return files
    wanted = [domain for domain in only or files if not files[domain]]
    if split == "dev":
        held_out = set(list_domains(options.data_dir)) - set(list_domains(options.data_dir, "dev"))
        wanted = [domain for domain in wanted if domain not in held_out]
    if wanted:
        files |= {domain: [str(path)] for domain, path in split_files(options.data_dir, split, wanted).items()}
    return files


def assign_files(files: Sequence[str], domains: Sequence[str]) -> dict[str, list[str]]:
    assigned: dict[str, list[str]] = {domain: [] for domain in domains}
    for file in dict.fromkeys(files):
        domain = domains[0] if len(domains) == 1 else domain_of(file)
        if domain not in assigned:
            raise UserError(
                f"{file}: cannot tell which of {', '.join(domains)} it belongs to; name it after one, "
                "or make the --train_file files one domain with --domain NAME"
            )
        assigned[domain].append(file)
    return assigned


def read_domain(options: DataOptions, domain: str, files: Sequence[str], *, training: bool) -> list[Example]:
    return _once(
        (training, options.reading, domain, *files), lambda: _read_files(files, options.reading, domain, training)
    )


def _read_files(files: Sequence[str], reading: ReadOptions, domain: str, training: bool) -> list[Example]:
    examples = pool({file: read_examples(file, reading, domain=domain, training=training) for file in files})
    if len({example.domain for example in examples}) > 1:
        log(f"{', '.join(files)}: all read as {domain}; to keep its domains apart, give each a file of its own")
    return [example if example.domain == domain else replace(example, domain=domain) for example in examples]


def pool(groups: dict[str, list[Example]]) -> list[Example]:
    """Join files or domains. If their ids collide, each id gets its group's name as a prefix."""
    pooled = [example for examples in groups.values() for example in examples]
    if len(groups) == 1 or len({example.id for example in pooled}) == len(pooled):
        return pooled
    log(f"{', '.join(groups)} use the same ids, so each id is prefixed with its origin")
    return [replace(example, id=f"{name}/{example.id}") for name, examples in groups.items() for example in examples]


def subset(examples: list[Example], limit: int | None) -> list[Example]:
    """At most `limit` questions, spread over the file, in its order. A larger limit keeps those of a smaller one."""
    if limit is not None and limit < 1:
        raise UserError("--max_train_samples and --max_eval_samples must be at least 1")
    if limit is None or limit >= len(examples):
        return examples
    return [examples[position] for position in sorted(sample(range(len(examples)), limit))]


def find_files(data_dir: Path, split: str) -> dict[str, Path]:
    folders = [data_dir / (prefix + name) for prefix in FOLDER_PREFIXES for name in FOLDERS[split]]
    files: dict[str, Path] = {}
    for path in sorted(path for folder in folders for path in folder.glob("*") if is_data(path) and not path.is_dir()):
        if (first := files.setdefault(domain_of(path), path)) != path:
            raise UserError(f"{first} and {path} are both the {split} file of {domain_of(path)}; keep one")
    return dict(sorted(files.items()))


def is_data(path: Path) -> bool:
    return not any(path.match(pattern) for pattern in NOT_DATA)


def domain_of(file: str | Path) -> str:
    if hub_name := parse_hub_name(file):
        return hub_name.domain
    return Path(Path(file).name.removesuffix(".gz")).stem


def held_out_split(path: Path) -> str | None:
    """The dev or test split that a file is named after, or in whose folder it lies."""
    if hub_name := parse_hub_name(path):
        names = [hub_name.split.partition("[")[0]]
    else:
        folders = path.absolute().parent.name, path.resolve().parent.name
        names = [domain_of(path), *(folder.removeprefix(prefix) for folder in folders for prefix in FOLDER_PREFIXES)]
    return next((name for name in names if name.lower() in FOLDERS["dev"] + FOLDERS["test"]), None)


def prepare_domains(
    data_dir: Path, domains: Sequence[str], source: str | None = None, skip_md5: bool = False
) -> list[str]:
    """Write the benchmark splits that have no file yet, all or none, and return a line about each split."""
    lines, moves = [], {}
    data_dir.mkdir(parents=True, exist_ok=True)
    with lock(data_dir), TemporaryDirectory(prefix=".prepare-", dir=data_dir) as staging:
        for domain in dict.fromkeys(domains):
            for split in BENCHMARK[domain]:
                target = find_files(data_dir, split).get(domain, data_dir / split / f"{domain}.jsonl.gz")
                staged = Path(staging, f"{domain}.{split}")
                if os.path.lexists(target):
                    lines.append(f"{target}: already there, left as it is")
                elif questions := write_split(domain, split, staged, source, skip_md5):
                    lines.append(f"{target}: {counted(questions, 'question')}")
                    moves[staged] = target
                else:
                    lines.append(f"{target}: not written, because the source lacks some or all of this split")
        # Move train last: a process that saw it without the dev file would hold questions out.
        for staged, target in reversed(moves.items()):
            target.parent.mkdir(exist_ok=True)
            staged.replace(target)
    return lines


def prepare_command(data_dir: Path, domains: Sequence[str]) -> str:
    program = ["qa-prepare-data"] if shutil.which("qa-prepare-data") else ["python", "prepare_data.py"]
    return shlex.join([*program, "--domain", *domains, "--data_dir", str(data_dir)])


def lock(data_dir: Path) -> AbstractContextManager[object]:
    from filelock import FileLock

    return FileLock(data_dir / LOCK_FILE)


def held_out_domains(data: DataOptions) -> list[str]:
    """The domains without a dev file. A dev file is the user's own measure, and is never learned."""
    return [domain for domain, files in job_files(data, "dev").items() if not files]
