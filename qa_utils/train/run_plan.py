"""Which models the main job must train, given what its run folder holds already."""

from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import set_seed

from qa_utils.data.examples import COPY_MARK, Example
from qa_utils.data.splits import DataOptions, held_out_domains, job_files, read_domain, subset
from qa_utils.data.text import context_key
from qa_utils.errors import UserError
from qa_utils.files import digest
from qa_utils.model.checkpoints import load_checkpoint
from qa_utils.model.trunk import fingerprint
from qa_utils.options import (
    DEFAULT_MODEL,
    SQUAD_DISTILBERT,
    LossOptions,
    ModelOptions,
    TrainingOptions,
    WindowOptions,
)
from qa_utils.run_dir import (
    BASE,
    GATE,
    GENERALIST,
    expert_folders,
    expert_part,
    is_finished_model,
    is_whole_model,
    read_record,
    stored_settings,
)
from qa_utils.train.dataset import digest_examples
from qa_utils.train.loop import SHAPING_FLAGS
from qa_utils.train.losses import LOSS_NAMES, LOSSES
from qa_utils.train.resume import OVERWRITE_HINT

LEARNED = "learning the held-out questions"
Splits = dict[str, tuple[list[Example], list[Example]]]  # train and dev, by domain


@dataclass(frozen=True)
class Plan:
    domains_of: dict[str, list[str]]  # each model of the run, by its place in the folder
    new: list[str]  # the places that need training, in order


def chosen_flags(
    model: ModelOptions, windows: WindowOptions, objective: LossOptions, training: TrainingOptions
) -> dict[str, dict[str, Any]]:
    """What the user chose for the generalist, the experts and the gate, under the names of run.json."""
    shared = {name: getattr(training, name) for name in SHAPING_FLAGS} | asdict(windows)
    per_device = training.per_device_train_batch_size
    batch = per_device * PartialState().num_processes if per_device else training.total_train_batch_size
    span = shared | {
        "learning_rate": training.learning_rate,
        "num_train_epochs": training.num_train_epochs,
        "batch": batch and batch * training.gradient_accumulation_steps,
        "freeze_layers": model.freeze_layers,
        "max_train_windows": objective.max_train_windows,
        "loss": LOSS_NAMES[LOSSES[objective.loss]],
        "requested precision": training.mixed_precision,
        "exact_gradients": training.exact_gradients or None,
    }
    shared, span = ({name: value for name, value in flags.items() if value is not None} for flags in (shared, span))
    if training.keep_last_epoch or training.keep_best_epoch:
        span["keep_last_epoch"] = training.keep_last_epoch or None
    if training.trained_share is not None:
        span["trained_share"] = None if training.trained_share == 1 else training.trained_share
    generalist = dict(span)
    if model.freeze_embeddings and not model.freeze_layers:
        generalist["freeze_embeddings"] = True
    if model.model_name_or_path:
        set_seed(training.seed)  # a new head is part of the starting weights
        start = load_checkpoint(model.model_name_or_path, windows, train_as="span")
        generalist["starting weights"] = fingerprint(start.model)
    return {GENERALIST: generalist, "expert": span, GATE: shared}


def starting_model(model: ModelOptions) -> str:
    """The one that is named, else the run's base, else the one that the run started from, else the default."""
    start, generalist = model.locate(GENERALIST, parents=(BASE,))
    if model.model_name_or_path or start != DEFAULT_MODEL or not is_whole_model(generalist):
        return start
    settings = stored_settings(generalist)
    if settings.get("base_model"):
        return settings["base_model"]
    is_distilbert = read_record(generalist, "config.json")["model_type"] == "distilbert"
    if settings.get("format_version") in (1, 2) and is_distilbert:
        return SQUAD_DISTILBERT  # those formats store no name, and this was their default
    raise UserError(f"{generalist} does not say which model it started from; name it with --model_name_or_path")


def plan_run(
    run_dir: Path, data: DataOptions, splits: Splits, flags: dict[str, dict[str, Any]], overwrite: bool
) -> Plan:
    """A finished model stays if it had this data and the chosen flags. Only a damaged one is replaced unasked."""
    domains, experts = list(splits), expert_folders(run_dir)
    fresh = _parts(domains, pooled=domains)

    def refuse(cause: str) -> None:
        if not overwrite:
            raise UserError(cause)

    if unwanted := [name for name in experts if name not in domains]:
        refuse(
            f"{run_dir} has experts for {', '.join(unwanted)}, and the gate needs their training data too. Add it, "
            "or drop them: delete their folders, or train the whole run again with --overwrite_output_dir"
        )
    pooled = stored_settings(run_dir / GENERALIST).get("domains") if is_whole_model(run_dir / GENERALIST) else None
    if not pooled:
        for folder in filter(is_finished_model, [run_dir / GENERALIST, *experts.values(), run_dir / GATE]):
            refuse(f"{run_dir} has no whole generalist, and training one would replace {folder}. {OVERWRITE_HINT}")
        return Plan(fresh, list(fresh))
    if not {*pooled, *experts}.intersection(domains):  # a renamed file, more likely than an added domain
        refuse(f"{run_dir} was trained on {', '.join(pooled)}, not on {', '.join(domains)}. {OVERWRITE_HINT}")
    if overwrite and set(pooled) != set(domains):
        return Plan(fresh, list(fresh))

    parts = _parts(domains, pooled, with_experts=list(experts))
    new: list[str] = []
    for part, own in parts.items():
        folder = run_dir / part
        if not is_whole_model(folder) or (part == GATE and (new or stored_settings(folder)["domains"] != own)):
            new.append(part)
            continue
        changes = _changed_flags(folder, flags[part if part in flags else "expert"])
        # A generalist whose domain was dropped can no longer be compared with its data.
        is_comparable = part != GATE and set(own) <= set(domains)
        if is_comparable and not _had_data(folder, data, {name: splits[name] for name in own}):
            changes.append("its training data or dev data differ")
        if changes:
            refuse(
                f"{folder} holds a finished model with other data or settings ({'; '.join(changes)}). {OVERWRITE_HINT}"
            )
            if part == GENERALIST:
                return Plan(fresh, list(fresh))
            new.append(part)
    return Plan(parts, new)


def _changed_flags(folder: Path, wanted: dict[str, Any]) -> list[str]:
    stored = read_record(folder) | {LEARNED: bool(stored_settings(folder).get("learned_contexts"))}
    return [
        f"{name} was {stored.get(name)} and is now {value}"
        for name, value in wanted.items()
        if stored.get(name) != value
    ]


def _parts(domains: list[str], pooled: list[str], with_experts: list[str] | None = None) -> dict[str, list[str]]:
    """A generalist of one domain is that domain's expert."""
    experts = [domain for domain in domains if [domain] != pooled or domain in (with_experts or ())]
    return {GENERALIST: pooled, **{expert_part(domain): [domain] for domain in experts}, GATE: domains}


def _had_data(folder: Path, data: DataOptions, splits: Splits) -> bool:
    if stored_settings(folder)["format_version"] < 3:
        splits = splits | {name: _format_2_splits(data, name) for name in held_out_domains(data) if name in splits}
    record = read_record(folder)
    train = digest(digest_examples(train) for train, _ in splits.values())
    dev = digest_examples(example for _, dev in splits.values() for example in dev)
    return (record.get("training data"), record.get("dev data")) == (train, dev)


def _format_2_splits(data: DataOptions, domain: str) -> tuple[list[Example], list[Example]]:
    """The split whose digests a run of format 1 or 2 stores for a domain without a dev file."""
    examples = read_domain(data, domain, job_files(data, "train")[domain], training=True)
    keys = {example.id: context_key(example.context) for example in examples if COPY_MARK not in example.id}
    sizes, held, wanted = Counter(keys.values()), set(), 0.2 * len(keys)
    for key in sorted(sizes):
        if sizes[key] < 2 * wanted:
            held.add(key)
            wanted -= sizes[key]
    held = held or {min(sorted(sizes), key=sizes.__getitem__)}
    train = [example for example in examples if keys[example.id.partition(COPY_MARK)[0]] not in held]
    dev = [example for example in examples if keys.get(example.id) in held]
    return subset(train, data.max_train_samples), subset(dev, data.max_eval_samples)
