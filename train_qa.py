"""Train a span model: the in-domain base, the generalist or one expert.

    accelerate launch train_qa.py --domain squad newsqa nat_questions       # runs/default/base
    accelerate launch train_qa.py --domain duorc race relation_extraction   # runs/default/generalist
    accelerate launch train_qa.py --domain duorc                            # runs/default/experts/duorc
    accelerate launch train_qa.py --train_file train.jsonl --validation_file dev.jsonl --output_dir my_model

Without --output_dir, the model goes to its place in the run folder.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from qa_utils.cli import parse, run
from qa_utils.data.hold_out import learned_key, not_learned
from qa_utils.data.mrqa import IN_DOMAIN
from qa_utils.data.splits import DataOptions, held_out_domains, job_domains, load_splits
from qa_utils.errors import UserError
from qa_utils.options import (
    BARE_ENCODER,
    BARE_MODEL,
    TOP_LAYERS,
    LossOptions,
    ModelOptions,
    Recipe,
    TrainingOptions,
    TrainingResult,
    WindowOptions,
)
from qa_utils.run_dir import BASE, GENERALIST, expert_part, is_whole_model

if TYPE_CHECKING:
    from qa_utils.model.checkpoints import Checkpoint
    from qa_utils.train.dataset import TrainingSet


# Averaging with the starting weights keeps what the model knew, so the last epoch is safe without dev's choice.
ALL_LAYERS = Recipe(learning_rate=3e-5, epochs=3, batch_size=8, trained_share=0.6, keep_best_epoch=False)
FROM_SHEET = Recipe(learning_rate=4e-5, epochs=4, batch_size=4, trained_share=0.8, keep_best_epoch=False)
EXPERT = Recipe(learning_rate=3e-5, epochs=2, batch_size=8, trained_share=0.6, keep_best_epoch=False)
EXPERT_ON_NEW_DOMAIN = Recipe(learning_rate=5e-5, epochs=3, batch_size=8, trained_share=0.8, keep_best_epoch=False)
WINDOW_EXPERT = Recipe(learning_rate=5e-5, epochs=2, batch_size=8)
HELD_OUT_EPOCHS = 2
HELD_OUT_SHARE = 0.2  # a fifth of the labels must not move a model as far as all the others did


@dataclass(frozen=True)
class Options:
    data: DataOptions
    model: ModelOptions
    windows: WindowOptions
    objective: LossOptions
    training: TrainingOptions
    role: Literal["base", "generalist", "expert"] | None = None
    """Chooses the recipe and the place in the run. Default: expert for one --domain, base for the in-domain sets."""
    learn_held_out: bool = False
    """Continue a model that was trained on these files, on the questions that it held out."""


def usual_role(data: DataOptions, domains: list[str]) -> str:
    if len(set(data.domain)) == 1:
        return "expert"
    return BASE if set(domains) == set(IN_DOMAIN) else GENERALIST


def locate(options: Options, role: str, domains: list[str]) -> tuple[str, Path]:
    """The model to start from, and the folder to write."""
    if GENERALIST in domains:
        raise UserError(f"a domain cannot be named {GENERALIST!r}, which is the name of the pooled model")
    if role == BASE:
        return options.model.locate(BASE, parents=(), default_model=BARE_MODEL)
    if role == GENERALIST:
        return options.model.locate(GENERALIST, parents=(BASE,))
    if len(domains) > 1:
        raise UserError(f"an expert has one domain, not {', '.join(domains)}; name it with --domain")
    return options.model.locate(expert_part(domains[0]), parents=(GENERALIST, BASE))


def choose_recipe(options: Options, is_expert: bool, checkpoint: "Checkpoint", data: "TrainingSet") -> Recipe:
    if checkpoint.has_new_head:
        return BARE_ENCODER
    if options.objective.loss == "window":
        return WINDOW_EXPERT if is_expert else TOP_LAYERS
    is_known = set(data.domains) <= set(checkpoint.stored.domains)
    if is_expert and is_known:
        recipe = EXPERT
    elif data.has_cells:
        recipe = FROM_SHEET
    else:
        recipe = EXPERT_ON_NEW_DOMAIN if is_expert else ALL_LAYERS
    if not options.learn_held_out:
        return recipe
    # A sheet teaches a new task, so there each label still adds much.
    return replace(
        recipe, epochs=HELD_OUT_EPOCHS, trained_share=recipe.trained_share if data.has_cells else HELD_OUT_SHARE
    )


def train_span_model(options: Options) -> TrainingResult:
    """Train, resume or skip one span model."""
    from accelerate.utils import set_seed

    from qa_utils.model.checkpoints import load_checkpoint
    from qa_utils.model.encoder import SpanHead, freeze_embeddings, frozen_depth
    from qa_utils.predict.decoding import fit_answer_lengths
    from qa_utils.runtime import make_accelerator
    from qa_utils.train.dataset import TrainingSet
    from qa_utils.train.held_out import held_out_task, with_held_out
    from qa_utils.train.loop import train
    from qa_utils.train.losses import LOSSES
    from qa_utils.train.span_task import span_task

    domains = job_domains(options.data)
    role = options.role or usual_role(options.data, domains)
    start, output_dir = locate(options, role, domains)
    is_expert, by_window = role == "expert", options.objective.loss == "window"
    if options.learn_held_out and (by_window or not is_whole_model(Path(start)) or not held_out_domains(options.data)):
        raise UserError("--learn_held_out continues a model that was trained with --loss question and no dev file")

    accelerator = make_accelerator(options.training, output_dir)
    set_seed(options.training.seed)  # for a new head
    checkpoint = load_checkpoint(start, options.windows, train_as="span")
    model, layers, keeps_embeddings = checkpoint.model, options.model.freeze_layers, options.model.freeze_embeddings
    if layers is None and not (is_expert or by_window or checkpoint.has_new_head):
        layers, keeps_embeddings = 0, True  # most of a generalist's gain lies in its lower layers
    depth = frozen_depth(model, layers, is_bare=checkpoint.has_new_head)
    frozen = f"{depth} layers"
    if keeps_embeddings and not depth:
        freeze_embeddings(model)
        frozen = "only the embeddings"
    accelerator.print(f"Training on {', '.join(domains)}, starting from {start} with {frozen} frozen")

    windower = checkpoint.windower()
    splits = with_held_out(options.data) if options.learn_held_out else load_splits(options.data)
    data = TrainingSet(splits, windower, options.objective.max_train_windows, by_window)
    checkpoint.settings = replace(
        checkpoint.settings,
        domains=domains,
        answer_lengths=None if by_window else fit_answer_lengths(data.answer_tokens),  # the reports have no prior
    )

    learned = checkpoint.stored.learned_contexts
    if options.learn_held_out:
        held_out = held_out_domains(options.data)
        now = {learned_key(example.context) for example in data.dev if example.domain in held_out}
        checkpoint.settings = replace(checkpoint.settings, learned_contexts=sorted(now.union(learned)))
    else:  # if the start has learned all of dev, its fit is still better than none
        data.dev = not_learned(data.dev, learned) or data.dev

    may_drop = is_expert and bool(checkpoint.stored.domains) and not by_window
    may_drop = may_drop and not (options.training.keep_last_epoch or options.learn_held_out)
    loss = LOSSES[options.objective.loss]
    task = span_task(accelerator, checkpoint, windower, SpanHead(model), depth, data, loss, options.training, may_drop)
    task.identity["freeze_embeddings"] = (keeps_embeddings and not depth) or None
    training = options.training
    if options.learn_held_out:
        task = held_out_task(task, data, Path(start), training.seed)
        training = replace(training, keep_best_epoch=False)  # no unseen question is left to pick one
    recipe = choose_recipe(options, is_expert, checkpoint, data)
    return train(accelerator, task, recipe, training, output_dir)


def main(argv: Sequence[str] | None = None) -> None:
    train_span_model(parse(Options, argv, __doc__))


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
