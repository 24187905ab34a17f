"""Models on disk: ordinary `save_pretrained` folders whose config.json also holds our settings."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file, logging

from qa_utils.data.passages import Profile, Selector
from qa_utils.data.windows import Windower
from qa_utils.errors import UserError
from qa_utils.files import write_json
from qa_utils.options import WindowOptions
from qa_utils.run_dir import SELECTOR_FILE, is_finished_model

# Format 1 lacks answer_lengths, 2 the settings after `prompt`, and 3 has a shorter calibration and another guard.
FORMAT_VERSION = 4
LEAST_ANSWER_LIMIT = 64  # tokens: a hundred short training answers do not prove that no answer is longer
MODEL_CLASSES = {
    "span": "AutoModelForQuestionAnswering",
    "icl": "AutoModelForMaskedLM",
    "head": "AutoModel",
    "mlp": "AutoModel",
    "classifier": "AutoModelForSequenceClassification",
}


@dataclass(frozen=True)
class Settings:
    """What prediction must know about a model. The defaults describe one that was trained elsewhere."""

    format_version: int = FORMAT_VERSION
    kind: str = "span"
    max_seq_length: int = 384
    doc_stride: int = 128
    domains: list[str] = field(default_factory=list)
    max_answer_length: int = 200
    answer_lengths: list[float] | None = None  # mean and spread of the training answers' log tokens; None: no prior
    null_threshold: float | None = None  # None: never taught to abstain
    calibration: list[float] | None = None  # None: scores are softmax probabilities
    gate_threshold: float | None = None
    gate_layers: int | None = None  # how deep in the encoder a gate's head reads
    prompt: dict[str, Any] | None = None
    answer_overlap: int = 64  # of windows in prediction, where it is under doc_stride, unless --exact
    has_selector: bool = False  # trained on a sheet: the folder holds SELECTOR_FILE, and the model can list answers
    learned_contexts: list[str] = field(default_factory=list)  # hashes of held-out contexts that it has since learned
    base_model: str | None = None  # the Hub model that it descends from


@dataclass
class Checkpoint:
    name: str
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    stored: Settings  # as they were saved
    settings: Settings  # as this job uses them
    has_new_head: bool
    is_foreign: bool  # trained elsewhere, so it has no stored settings

    def windower(self) -> Windower:
        return Windower(self.tokenizer, self.settings.max_seq_length, self.settings.doc_stride)

    def load_selector(self) -> Selector:
        if not self.stored.has_selector:
            return Selector()
        try:
            stored = json.loads(Path(cached_file(self.name, SELECTOR_FILE)).read_bytes())
            return Selector({question: Profile(**profile) for question, profile in stored.items()})
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{self.name} is broken: cannot load {SELECTOR_FILE}: {error}") from error

    def save(self, folder: Path, settings: Settings, selector: Selector | None = None) -> None:
        if selector:
            write_json(folder / SELECTOR_FILE, asdict(selector)["profiles"])
        self.model.config.qa_settings = asdict(replace(settings, has_selector=selector is not None))
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """We check what was loaded ourselves. The caller's own logging is restored afterwards."""
    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()


@_quiet_transformers()
def load_checkpoint(
    name: str | Path, windows: WindowOptions, train_as: str | None = None, **config_changes: Any
) -> Checkpoint:
    """Load a folder or a Hub model as the kind that it was saved as or, for training, as another kind."""
    name, folder = str(name), Path(name)
    if folder.is_dir() and not is_finished_model(folder):
        raise UserError(f"{name} holds no finished model (no config.json); if its training stopped, run it again")
    if not folder.is_dir() and (folder.is_absolute() or name.count("/") > 1 or folder.exists()):
        raise UserError(f"{name}: no such model folder")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, **config_changes)
        settings = stored = _read_settings(getattr(config, "qa_settings", {}))
        if train_as:
            settings = Settings(
                kind=train_as,
                max_seq_length=stored.max_seq_length,
                doc_stride=stored.doc_stride,
                learned_contexts=stored.learned_contexts,
                base_model=stored.base_model or (None if folder.is_dir() else name),
            )
        model, loading_info = getattr(transformers, MODEL_CLASSES[settings.kind]).from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=train_as == "classifier",  # ModernBERT's span head has the classifier's name
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # a damaged file surfaces as the error type of whichever library reads it
        cause = str(error).strip().partition("\n")[0]
        if not folder.is_dir():
            cause = f"there is no such folder, and the Hub did not provide it ({cause})"
        raise UserError(f"cannot load the model {name}: {cause}") from error

    # Without its files, a tokenizer silently loads with only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) or not tokenizer.is_fast:
        raise UserError(f"{name} has no fast tokenizer (tokenizer.json), which character offsets need")
    missing = sorted(key for key in loading_info["missing_keys"] if "pooler" not in key)
    lost = [key for key in missing if model.base_model is model or key.startswith(model.base_model_prefix + ".")]
    if lost:
        raise UserError(f"{name} is broken: {len(lost)} of its weights are missing, such as {lost[0]}")
    if missing and not train_as:
        raise UserError(f"{name} is not trained to answer questions (it lacks {missing[0]}); train it with train_qa.py")
    limit = min(getattr(config, "max_position_embeddings", 0) - first_position(config), tokenizer.model_max_length)
    settings = replace(settings, max_answer_length=max(settings.max_answer_length, LEAST_ANSWER_LIMIT))
    return Checkpoint(
        name=name,
        model=model,
        tokenizer=tokenizer,
        stored=stored,
        settings=_fit_windows(settings, windows, limit),
        has_new_head=bool(missing),
        is_foreign=not hasattr(config, "qa_settings"),
    )


def first_position(config: transformers.PretrainedConfig) -> int:
    """RoBERTa and its kin number their positions from after the padding id."""
    return config.pad_token_id + 1 if "roberta" in config.model_type else 0


def _read_settings(stored: dict[str, Any]) -> Settings:
    version = stored.get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ValueError(f"it has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade qa-adapt")
    for name, default in asdict(Settings()).items():
        if default is not None and not isinstance(stored.get(name, default), type(default)):
            raise ValueError(f"its setting {name} is {stored[name]!r}")
    settings = Settings(**stored)
    if settings.calibration and len(settings.calibration) == 6:  # before format 4, an answer's length had no weight
        return replace(settings, calibration=[*settings.calibration, 0.0])
    return settings


def _fit_windows(settings: Settings, windows: WindowOptions, limit: int) -> Settings:
    length = windows.max_seq_length or settings.max_seq_length
    if 0 < limit < length:  # models with relative positions state no limit
        if windows.max_seq_length:
            raise UserError(f"--max_seq_length {length} is more than the model's {limit} positions")
        length = limit
    stride = settings.doc_stride if length == settings.max_seq_length else length // 3
    if windows.doc_stride is None:
        return replace(settings, max_seq_length=length, doc_stride=stride)
    return replace(settings, max_seq_length=length, doc_stride=windows.doc_stride, answer_overlap=windows.doc_stride)
