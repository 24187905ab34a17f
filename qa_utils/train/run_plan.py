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
from qa_utils.options import LossOptions, ModelOptions, Recipe, TrainingOptions, WindowOptions
from qa_utils.run_dir import (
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
from qa_utils.train.losses import LOSS_NAMES, question_loss, window_loss
from qa_utils.train.resume import OVERWRITE_HINT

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
    batch = (
        Recipe(learning_rate=0, epochs=0, batch_size=0).with_flags(training, PartialState().num_processes).batch_size
    )
    span = shared | {
        "learning_rate": training.learning_rate,
        "num_train_epochs": training.num_train_epochs,
        "batch": batch or None,
        "freeze_layers": model.freeze_layers,
        "max_train_windows": objective.max_train_windows,
        "loss": LOSS_NAMES[window_loss if objective.loss == "window" else question_loss],
        "requested precision": training.mixed_precision,
    }
    shared, span = ({name: value for name, value in flags.items() if value is not None} for flags in (shared, span))
    if training.keep_last_epoch or training.keep_best_epoch:
        span["keep_last_epoch"] = training.keep_last_epoch or None
    if training.trained_share is not None:
        span["trained_share"] = None if training.trained_share == 1 else training.trained_share
    generalist = dict(span)
    if model.model_name_or_path:
        set_seed(training.seed)  # a new head is part of the starting weights
        start = load_checkpoint(model.model_name_or_path, windows, train_as="span")
        generalist["starting weights"] = fingerprint(start.model)
    return {GENERALIST: generalist, "expert": span, GATE: shared}


def plan_run(
    run_dir: Path, data: DataOptions, splits: Splits, flags: dict[str, dict[str, Any]], overwrite: bool
) -> Plan:
    """A finished model stays if it had this data and the chosen flags. Whatever was left open stays as it was."""
    domains = list(splits)
    fresh = _parts(domains, pooled=domains)
    unwanted = [name for name in expert_folders(run_dir) if name not in domains]
    if unwanted and not overwrite:
        raise UserError(
            f"{run_dir} has experts for {', '.join(unwanted)}, and the gate needs their training data too. Add it, "
            "or drop them: delete their folders, or train the whole run again with --overwrite_output_dir"
        )
    pooled = stored_settings(run_dir / GENERALIST).get("domains") if is_whole_model(run_dir / GENERALIST) else None
    if not pooled or (overwrite and set(pooled) != set(domains)):
        for part in fresh:
            if is_finished_model(run_dir / part) and not overwrite and not _is_ours(run_dir / part):
                raise UserError(f"{run_dir / part} holds a model that this job did not train. {OVERWRITE_HINT}")
        return Plan(fresh, list(fresh))

    parts = _parts(domains, pooled, with_experts=list(expert_folders(run_dir)))
    new: list[str] = []
    for part, own in parts.items():
        folder = run_dir / part
        if not is_whole_model(folder) or (part == GATE and (new or stored_settings(folder)["domains"] != own)):
            new.append(part)
            continue
        record = read_record(folder)
        wanted = flags[part if part in flags else "expert"]
        changes = [
            f"{name} was {record.get(name)} and is now {value}"
            for name, value in wanted.items()
            if record.get(name) != value
        ]
        # The gate follows the others. A generalist whose domain was dropped cannot be compared with its data.
        if (
            part != GATE
            and set(own) <= set(domains)
            and not _had_data(folder, data, {name: splits[name] for name in own})
        ):
            changes.append("its training data or dev data differ")
        if changes and not overwrite:
            raise UserError(
                f"{folder} holds a finished model with other data or settings ({'; '.join(changes)}). {OVERWRITE_HINT}"
            )
        if changes and part == GENERALIST:
            return Plan(fresh, list(fresh))
        if changes:
            new.append(part)
    return Plan(parts, new)


def _parts(domains: list[str], pooled: list[str], with_experts: list[str] | None = None) -> dict[str, list[str]]:
    """A generalist of one domain is that domain's expert."""
    experts = [domain for domain in domains if [domain] != pooled or domain in (with_experts or ())]
    return {GENERALIST: pooled, **{expert_part(domain): [domain] for domain in experts}, GATE: domains}


def _is_ours(folder: Path) -> bool:
    return (folder / "history.json").exists()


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
