"""The flags that several scripts share."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from qa_utils.errors import UserError
from qa_utils.run_dir import DEFAULT_RUN, GENERALIST, run_of

DEFAULT_MODEL = "deepset/tinyroberta-squad2"
SQUAD_DISTILBERT = "distilbert/distilbert-base-uncased-distilled-squad"
BARE_MODEL = "distilbert/distilbert-base-uncased"
GATE_THRESHOLD = 0.95  # the first report's
Precision = Literal["no", "bf16", "fp16"]
Routing = Literal["guarded", "threshold", "top1", "soft", "uniform", "mlp"]


def require(options: object, names: str, low: float, high: float = math.inf) -> None:
    """Refuse any of the named flags that is set outside a range."""
    for name in names.split():
        value = getattr(options, name)
        if value is not None and not (isinstance(value, int | float) and low <= value <= high):
            allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise UserError(f"--{name} must be {allowed if low > -math.inf else 'a number'}, not {value!r}")


@dataclass(frozen=True)
class WindowOptions:
    max_seq_length: int | None = None
    """Tokens in a window, the question included. Default: the checkpoint's, else 384."""
    doc_stride: int | None = None
    """Tokens by which windows overlap. Default: the checkpoint's, else a third of the window."""

    def __post_init__(self) -> None:
        require(self, "max_seq_length", 8)
        require(self, "doc_stride", 0)


@dataclass(frozen=True)
class ModelOptions:
    model_name_or_path: str | None = None
    """Folder or Hub name to start from. Default: the run's generalist, else its base, else TinyRoBERTa."""
    freeze_layers: int | None = None
    """Freeze the embeddings and this many layers; 0 trains all. Default: the job's own, which is printed."""
    freeze_embeddings: bool = False
    """With --freeze_layers 0, train all but the embeddings, as a generalist does by default."""
    run_dir: Path | None = None
    """The run folder to start from and write to. Default: runs/default."""
    output_dir: Path | None = None
    """Where the model goes. Default: its place in the run folder."""

    def __post_init__(self) -> None:
        require(self, "freeze_layers", 0)

    def run_of(self, part: str) -> Path | None:
        """The run folder: the one named, else the one in which the output takes the place of `part`."""
        if self.run_dir or not self.output_dir:
            return self.run_dir or DEFAULT_RUN
        return run_of(self.output_dir, part)

    def locate(self, part: str, parents: tuple[str, ...], default_model: str = DEFAULT_MODEL) -> tuple[str, Path]:
        """The model that a part of a run (such as `experts/duorc`) starts from, and the folder that it goes to."""
        output_dir = self.output_dir or (self.run_dir or DEFAULT_RUN) / part
        run_dir = self.run_of(part)
        trained = [str(run_dir / name) for name in parents if run_dir and (run_dir / name).is_dir()]
        start = self.model_name_or_path or next(iter(trained), default_model)
        if Path(start).resolve() == output_dir.resolve():
            raise UserError(f"{output_dir} is both the model to start from and the output; choose another --output_dir")
        return start, output_dir


@dataclass(frozen=True)
class ExpertOptions:
    generalist: str | None = None
    """A folder or Hub name. Alone, it is the only model."""
    experts: tuple[str, ...] = ()
    """NAME=PATH for each expert."""

    def paths(self) -> dict[str, str]:
        named = {GENERALIST: self.generalist} if self.generalist else {}
        for expert in self.experts:
            name, _, path = expert.partition("=")
            if not name or not path or name in named:
                raise UserError(f"--experts {expert}: expected NAME=PATH, with each name once")
            named[name] = path
        return named


@dataclass(frozen=True)
class LossOptions:
    loss: Literal["question", "window"] = "question"
    """question: one softmax over all its windows. window: each alone, as in the reports; a batch counts windows."""
    max_train_windows: int = 6
    """Train on at most this many windows of a question: the answer's and those nearest to it."""

    def __post_init__(self) -> None:
        require(self, "max_train_windows", 1)


@dataclass(frozen=True)
class TrainingOptions:
    learning_rate: float | None = None
    """The peak rate. Default: the job's own, which is printed at the start."""
    num_train_epochs: int | None = None
    """Default: the job's own, which is printed at the start."""
    total_train_batch_size: int | None = None
    """A step's batch over all processes, so that their number does not change the result. Default: the job's own."""
    per_device_train_batch_size: int | None = None
    """Sets the batch to this times the number of processes instead."""
    gradient_accumulation_steps: int = 1
    """Multiplies the batch. Memory does not need it: a batch is always cut into packs."""
    max_pack_tokens: int | None = None
    """Tokens in a forward pass, to be lowered if memory runs out. Default: 2,048 on a CPU, 16,384 on a GPU."""
    warmup_ratio: float = 0.1
    """The share of the steps over which the rate rises."""
    lr_scheduler_type: Literal["linear", "constant"] = "linear"
    """What the rate does after the warm-up."""
    weight_decay: float = 0.01
    """AdamW's, on matrices only."""
    max_grad_norm: float = 1.0
    """Clip gradients to this norm; 0 turns clipping off."""
    trained_share: float | None = None
    """Keep this share of what training changed, and the rest of the starting weights. Default: the job's own."""
    keep_best_epoch: bool = False
    """Score dev after each epoch and keep the best. It is the default for gates, --loss window and a bare encoder."""
    keep_last_epoch: bool = False
    """Let dev pick no weights, in any job. It still fits the score and the threshold for "no answer"."""
    seed: int = 0
    mixed_precision: Precision | None = None
    """Default: the launcher's bf16 or fp16, else what the hardware does fast. If one is chosen, dev is answered in it
    and not in int8, so answer with the same one later."""
    exact_gradients: bool = False
    """Do not sample the tokens with small gradients, as a CPU in fp32 may do to save time."""
    checkpointing_steps: int | None = None
    """Save the state for a resume this often, and after each epoch. Default: every two minutes."""
    trunk_cache_gb: float = 8.0
    """Disk space for the frozen layers' outputs in CPU runs; what does not fit is recomputed."""
    report_to: tuple[str, ...] = ()
    """Trackers that Accelerate knows, such as tensorboard."""
    overwrite_output_dir: bool = False
    """Replace a run that had other data or settings. The same command always resumes, or skips a finished run."""

    def __post_init__(self) -> None:
        require(self, "num_train_epochs per_device_train_batch_size gradient_accumulation_steps", 1)
        require(self, "total_train_batch_size max_pack_tokens checkpointing_steps", 1)
        require(self, "learning_rate weight_decay max_grad_norm trunk_cache_gb", 0)
        require(self, "warmup_ratio trained_share", 0, 1)
        if self.keep_best_epoch and self.keep_last_epoch:
            raise UserError("--keep_best_epoch and --keep_last_epoch contradict each other; give one")
        require(self, "seed", 0, 2**32 - 1)


@dataclass(frozen=True)
class Recipe:
    """A job's defaults for the flags that the user left open."""

    learning_rate: float
    epochs: int
    batch_size: int
    trained_share: float = 1.0
    keep_best_epoch: bool = True

    def with_flags(self, options: TrainingOptions, processes: int) -> "Recipe":
        per_device = options.per_device_train_batch_size
        batch_size = per_device * processes if per_device else options.total_train_batch_size or self.batch_size
        return Recipe(
            learning_rate=self.learning_rate if options.learning_rate is None else options.learning_rate,
            epochs=options.num_train_epochs or self.epochs,
            batch_size=batch_size * options.gradient_accumulation_steps,
            trained_share=self.trained_share if options.trained_share is None else options.trained_share,
            keep_best_epoch=(self.keep_best_epoch or options.keep_best_epoch) and not options.keep_last_epoch,
        )


BARE_ENCODER = Recipe(learning_rate=3e-5, epochs=3, batch_size=16)
TOP_LAYERS = Recipe(learning_rate=5e-5, epochs=3, batch_size=8)


@dataclass(frozen=True)
class AnswerOptions:
    routing: Routing | None = None
    """Who answers. Default: guarded (top1 without a generalist), or mlp with an MLP gate."""
    threshold: float | None = None
    """The gate's confidence under which the generalist answers. Default: the gate's own, 0.95."""
    max_answer_length: int | None = None
    """The longest answer in tokens. Default: the checkpoint's, which is at least 64, else 200."""
    max_answer_words: int | None = None
    """Also limit answers to this many words; the first report's reduced output length is 9."""
    length_prior: float = 0.25
    """How far to favour the training answers' length, which train_qa.py stores under --loss question; 0: never."""
    n_best_size: int = 5
    """How many distinct answers to list."""
    exact: bool = False
    """Take no shortcuts: read every passage, with the model's whole overlap and without int8 or skimming."""
    null_score_diff_threshold: float | None = None
    """Abstain when "no answer" leads the best span by more. Default: the checkpoint's, or 0 for a SQuAD 2.0 model."""
    mixed_precision: Precision | None = None
    """Default: the launcher's bf16 or fp16, else what the hardware does fast. Choosing one turns int8 off."""

    def __post_init__(self) -> None:
        require(self, "threshold", 0, 1)
        require(self, "length_prior", 0, 10)
        require(self, "null_score_diff_threshold", -math.inf)
        require(self, "max_answer_length max_answer_words n_best_size", 1)
        counts = (self.n_best_size, self.max_answer_length or 1, self.max_answer_words or 1)
        if not all(isinstance(count, int) for count in counts):
            raise UserError("n_best_size, max_answer_length and max_answer_words must be whole numbers")
        if self.length_prior is None:
            raise UserError("length_prior must be a number; 0 turns it off")
        if self.routing not in (None, *get_args(Routing)):
            raise UserError(f"unknown routing {self.routing!r}; choose from {', '.join(get_args(Routing))}")


@dataclass(frozen=True)
class TrainingResult:
    """What a trainer returns."""

    output_dir: Path
    dev_results: dict[str, Any]
