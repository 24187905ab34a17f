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

from qa_utils.cli import UserError, parse, run
from qa_utils.mrqa import IN_DOMAIN
from qa_utils.options import (
    BARE_ENCODER,
    BARE_MODEL,
    GENERALIST,
    POOLED,
    LossOptions,
    ModelOptions,
    Recipe,
    TrainingOptions,
    WindowOptions,
)
from qa_utils.splits import DataOptions, job_domains, load_splits

ONE_DOMAIN = Recipe(learning_rate=5e-5, epochs=2, batch_size=8)


@dataclass(frozen=True)
class Options:
    data: DataOptions
    model: ModelOptions
    windows: WindowOptions
    objective: LossOptions
    training: TrainingOptions


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(Options, argv, __doc__)

    from accelerate.utils import set_seed

    from qa_utils.checkpoints import load_checkpoint
    from qa_utils.decoding import fit_answer_lengths
    from qa_utils.losses import question_loss, window_loss
    from qa_utils.network import SpanHead, frozen_depth
    from qa_utils.runtime import make_accelerator
    from qa_utils.span_task import span_task
    from qa_utils.training import train
    from qa_utils.training_set import TrainingSet
    from qa_utils.windows import Windower

    domains = job_domains(options.data)
    named_folder = options.model.output_dir and options.model.output_dir.name
    is_expert = len(set(options.data.domain)) == 1 and named_folder not in (GENERALIST, "base")
    if GENERALIST in domains:
        raise UserError(f"a domain cannot be named {GENERALIST!r}, which is the name of the pooled model")
    if is_expert:
        start, output_dir = options.model.locate(f"experts/{domains[0]}", parents=(GENERALIST, "base"))
    elif set(domains) == set(IN_DOMAIN):
        start, output_dir = options.model.locate("base", parents=(), default_model=BARE_MODEL)
    else:
        start, output_dir = options.model.locate(GENERALIST, parents=("base",))

    accelerator = make_accelerator(options.training, output_dir)
    set_seed(options.training.seed)  # for a new head
    checkpoint = load_checkpoint(start, options.windows, train_as="span")
    model = checkpoint.model
    depth = frozen_depth(model, options.model.freeze_layers, is_bare=checkpoint.has_new_head)
    accelerator.print(f"Training on {', '.join(domains)}, starting from {start} with {depth} layers frozen")

    by_window = options.objective.loss == "window"
    windower = Windower(checkpoint.tokenizer, checkpoint.settings)
    data = TrainingSet(load_splits(options.data), windower, options.objective.max_train_windows, by_window)
    answer_lengths = None if by_window else fit_answer_lengths(data.answer_tokens)  # the reports' way has no prior
    checkpoint.settings = replace(checkpoint.settings, domains=domains, answer_lengths=answer_lengths)

    head, loss = SpanHead(model), window_loss if by_window else question_loss
    may_drop = is_expert and Path(start).name == GENERALIST and not options.training.keep_last_epoch
    task = span_task(accelerator, checkpoint, windower, head, depth, data, loss, options.training, may_drop)
    recipe = BARE_ENCODER if checkpoint.has_new_head else ONE_DOMAIN if is_expert else POOLED
    train(accelerator, task, recipe, options.training, output_dir)


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
