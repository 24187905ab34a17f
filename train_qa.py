"""Train a span model: the in-domain base, the generalist or one expert.

    accelerate launch train_qa.py --domain squad newsqa nat_questions       # runs/default/base
    accelerate launch train_qa.py --domain duorc race relation_extraction   # runs/default/generalist
    accelerate launch train_qa.py --domain duorc                            # runs/default/experts/duorc
    accelerate launch train_qa.py --train_file train.jsonl --validation_file dev.jsonl --output_dir my_model

Without --output_dir, the model goes to its place in the run folder.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from qa_utils.cli import parse, run
from qa_utils.data.mrqa import IN_DOMAIN
from qa_utils.data.splits import DataOptions, job_domains, load_splits
from qa_utils.errors import UserError
from qa_utils.options import (
    BARE_ENCODER,
    BARE_MODEL,
    POOLED,
    LossOptions,
    ModelOptions,
    Recipe,
    TrainingOptions,
    TrainingResult,
    WindowOptions,
)
from qa_utils.run_dir import BASE, GENERALIST, expert_part

ONE_DOMAIN = Recipe(learning_rate=5e-5, epochs=2, batch_size=8)


@dataclass(frozen=True)
class Options:
    data: DataOptions
    model: ModelOptions
    windows: WindowOptions
    objective: LossOptions
    training: TrainingOptions
    role: Literal["base", "generalist", "expert"] | None = None
    """Chooses the recipe and the place in the run. Default: expert for one --domain, base for the in-domain sets."""


def usual_role(data: DataOptions, domains: list[str]) -> str:
    if len(set(data.domain)) == 1:
        return "expert"
    return BASE if set(domains) == set(IN_DOMAIN) else GENERALIST


def train_span_model(options: Options) -> TrainingResult:
    """Train, resume or skip one span model."""

    from accelerate.utils import set_seed

    from qa_utils.model.checkpoints import load_checkpoint
    from qa_utils.model.encoder import SpanHead, frozen_depth
    from qa_utils.predict.decoding import fit_answer_lengths
    from qa_utils.runtime import make_accelerator
    from qa_utils.train.dataset import TrainingSet
    from qa_utils.train.loop import train
    from qa_utils.train.losses import question_loss, window_loss
    from qa_utils.train.span_task import span_task

    domains = job_domains(options.data)
    role = options.role or usual_role(options.data, domains)
    is_expert = role == "expert"
    if is_expert and len(domains) > 1:
        raise UserError(f"an expert has one domain, not {', '.join(domains)}; name it with --domain")
    if GENERALIST in domains:
        raise UserError(f"a domain cannot be named {GENERALIST!r}, which is the name of the pooled model")
    if is_expert:
        start, output_dir = options.model.locate(expert_part(domains[0]), parents=(GENERALIST, BASE))
    elif role == BASE:
        start, output_dir = options.model.locate(BASE, parents=(), default_model=BARE_MODEL)
    else:
        start, output_dir = options.model.locate(GENERALIST, parents=(BASE,))

    accelerator = make_accelerator(options.training, output_dir)
    set_seed(options.training.seed)  # for a new head
    checkpoint = load_checkpoint(start, options.windows, train_as="span")
    model = checkpoint.model
    depth = frozen_depth(model, options.model.freeze_layers, is_bare=checkpoint.has_new_head)
    accelerator.print(f"Training on {', '.join(domains)}, starting from {start} with {depth} layers frozen")

    by_window = options.objective.loss == "window"
    windower = checkpoint.windower()
    data = TrainingSet(load_splits(options.data), windower, options.objective.max_train_windows, by_window)
    answer_lengths = None if by_window else fit_answer_lengths(data.answer_tokens)  # the reports' way has no prior
    checkpoint.settings = replace(checkpoint.settings, domains=domains, answer_lengths=answer_lengths)

    head, loss = SpanHead(model), window_loss if by_window else question_loss
    may_drop = is_expert and bool(checkpoint.stored.domains) and not by_window and not options.training.keep_last_epoch
    task = span_task(accelerator, checkpoint, windower, head, depth, data, loss, options.training, may_drop)
    recipe = BARE_ENCODER if checkpoint.has_new_head else ONE_DOMAIN if is_expert else POOLED
    return train(accelerator, task, recipe, options.training, output_dir)


def main(argv: Sequence[str] | None = None) -> None:
    train_span_model(parse(Options, argv, __doc__))


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
