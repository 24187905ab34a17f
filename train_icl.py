"""Train prompt-based QA: two masks between question and context say where the answer starts and ends.

    accelerate launch train_icl.py --domain duorc race relation_extraction        # runs/default/icl
    accelerate launch train_icl.py --domain duorc --readout positions --loss window   # the first report's method
    accelerate launch train_icl.py --demonstrations 2 --max_seq_length 512 --doc_stride 128
    python run_moe.py --generalist runs/default/icl --predict_file dev.jsonl --output_dir answers

Without --output_dir, the model goes to `icl` in the run folder.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from qa_utils.cli import parse, run
from qa_utils.data.splits import DataOptions, job_domains, load_splits
from qa_utils.errors import UserError
from qa_utils.options import (
    BARE_ENCODER,
    BARE_MODEL,
    SQUAD_DISTILBERT,
    TOP_LAYERS,
    LossOptions,
    ModelOptions,
    TrainingOptions,
    TrainingResult,
    WindowOptions,
    require,
)
from qa_utils.run_dir import BASE, GENERALIST, ICL

if TYPE_CHECKING:
    from qa_utils.model.checkpoints import Checkpoint
    from qa_utils.model.readouts import Readout

MLM_HEADS = {"distilbert": BARE_MODEL, "roberta": "FacebookAI/roberta-base"}


@dataclass(frozen=True)
class PromptOptions:
    readout: Literal["positions", "pointer"] | None = None
    """What a mask scores: words for positions, or the context's tokens. Default: the checkpoint's, else pointer."""
    template: str | None = None
    """The text after the question. Default: the checkpoint's, else: The answer is from [MASK] to [MASK]."""
    demonstrations: int | None = None
    """Show this many similar training examples, which the model's folder keeps. Default: the checkpoint's, else 0."""

    def __post_init__(self) -> None:
        require(self, "demonstrations", 0, 64)


@dataclass(frozen=True)
class Options:
    data: DataOptions
    model: ModelOptions
    prompt: PromptOptions
    windows: WindowOptions
    objective: LossOptions
    training: TrainingOptions
    mlm_head: str | None = None
    """The folder or Hub name whose masked-LM head is used when the starting model has none. Default: its family's."""
    ignore_qa_head: bool = False
    """Do not start the pointer from the starting model's QA head, to see what the masks learn without it."""


def choose_prompt(checkpoint: "Checkpoint", options: PromptOptions) -> dict[str, Any]:
    from qa_utils.model.prompts import Prompt

    stored = checkpoint.stored.prompt or {}
    if stored and options.readout not in (None, stored["readout"]):
        raise UserError(f"{checkpoint.name} was trained with --readout {stored['readout']}, which cannot be changed")
    return asdict(Prompt(**stored | {name: value for name, value in asdict(options).items() if value is not None}))


def borrow_mlm_head(checkpoint: "Checkpoint", name: str | None) -> None:
    from qa_utils.model.checkpoints import load_checkpoint

    name = name or MLM_HEADS.get(checkpoint.model.config.model_type, BARE_MODEL)

    def build(each: "Checkpoint") -> tuple[Any, ...]:
        config = each.model.config
        return config.model_type, config.hidden_size, config.vocab_size, each.tokenizer.get_vocab()

    lender = load_checkpoint(name, WindowOptions(), train_as="icl")
    if lender.has_new_head or build(lender) != build(checkpoint):
        fault = "has none either" if lender.has_new_head else "has another architecture or vocabulary"
        raise UserError(
            f"{checkpoint.name} has no masked-LM head, and {name} {fault}; "
            "name the model that it was fine-tuned from with --mlm_head"
        )
    # Tied embeddings are listed once, under the encoder, so they stay the starting model's.
    for key, weights in checkpoint.model.named_parameters():
        if not key.startswith(checkpoint.model.base_model_prefix + "."):
            weights.data.copy_(lender.model.get_parameter(key))


def starting_readout(checkpoint: "Checkpoint", options: Options) -> tuple["Readout", bool]:
    """The read-out to train, and whether the encoder is bare: not yet trained to answer."""
    from qa_utils.model.checkpoints import load_checkpoint
    from qa_utils.model.readouts import Readout

    if checkpoint.stored.kind == "icl":
        return Readout.load(checkpoint), False
    if checkpoint.has_new_head:
        borrow_mlm_head(checkpoint, options.mlm_head)
    readout = Readout(checkpoint)
    as_qa = load_checkpoint(checkpoint.name, WindowOptions(), train_as="span")
    # A QA head is a pointer whose two queries never change. ModernBERT's is not, and has another name.
    qa_head = None if as_qa.has_new_head or options.ignore_qa_head else getattr(as_qa.model, "qa_outputs", None)
    if readout.points and qa_head:
        readout.query.data.copy_(qa_head.weight)
    return readout, as_qa.has_new_head


def train_prompted_model(options: Options) -> TrainingResult:
    """Train, resume or skip a prompted model."""

    from accelerate.utils import set_seed

    from qa_utils.model.checkpoints import load_checkpoint
    from qa_utils.model.demonstrations import make_pool, save_pool
    from qa_utils.model.encoder import freeze_embeddings, frozen_depth
    from qa_utils.model.prompts import PromptWindower
    from qa_utils.model.trunk import fingerprint
    from qa_utils.runtime import make_accelerator
    from qa_utils.train.dataset import TrainingSet
    from qa_utils.train.loop import train
    from qa_utils.train.losses import LOSSES, label_word_loss
    from qa_utils.train.span_task import span_task

    domains = job_domains(options.data)
    start, output_dir = options.model.locate(ICL, parents=(GENERALIST, BASE), default_model=SQUAD_DISTILBERT)
    accelerator = make_accelerator(options.training, output_dir)
    set_seed(options.training.seed)
    checkpoint = load_checkpoint(start, options.windows, train_as="icl")
    prompt = choose_prompt(checkpoint, options.prompt)
    checkpoint.settings = replace(checkpoint.settings, domains=domains, prompt=prompt)
    readout, is_bare = starting_readout(checkpoint, options)
    depth = frozen_depth(checkpoint.model, options.model.freeze_layers, is_bare)
    if options.model.freeze_embeddings:
        freeze_embeddings(checkpoint.model)
    accelerator.print(
        f"Training the {prompt['readout']} read-out on {', '.join(domains)}, "
        f"starting from {start} with {depth} layers frozen"
    )

    splits, pool = load_splits(options.data), []
    if prompt["demonstrations"]:  # any domain may serve any question, so all are read before the first window is cut
        loaded = list(splits)
        splits, pool = iter(loaded), make_pool(example for examples, _ in loaded for example in examples)
        accelerator.print(f"The model's folder will hold {len(pool):,} training questions and their answers' sentences")
    by_window = options.objective.loss == "window"
    windower = PromptWindower(checkpoint, pool)
    data = TrainingSet(splits, windower, options.objective.max_train_windows, by_window)

    loss = label_word_loss if by_window and not readout.points else LOSSES[options.objective.loss]
    task = span_task(accelerator, checkpoint, windower, readout, depth, data, loss, options.training)
    task.identity |= prompt | {"starting read-out": fingerprint(readout)}

    def save(folder: Path, results: dict[str, Any]) -> None:
        task.save(folder, results)
        readout.save(folder)
        save_pool(folder, pool)  # even when empty, so that no text of a run that this one replaces stays behind

    return train(
        accelerator, replace(task, save=save), BARE_ENCODER if is_bare else TOP_LAYERS, options.training, output_dir
    )


def main(argv: Sequence[str] | None = None) -> None:
    train_prompted_model(parse(Options, argv, __doc__))


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
