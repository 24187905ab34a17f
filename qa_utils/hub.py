"""A run on the Hugging Face Hub: the files that answering needs, a model card, and nothing else.

A repository has the layout of a run folder. Only functions import huggingface_hub, since every script imports this.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qa_utils.cli import VERSION
from qa_utils.errors import UserError
from qa_utils.run_dir import (
    EXPERTS,
    GATE,
    GATE_HEAD_FILE,
    GENERALIST,
    POOL_FILE,
    READOUT_FILE,
    RESULTS,
    SCORES,
    SELECTOR_FILE,
    VERDICT_FILE,
    expert_part,
    is_finished_model,
    run_models,
)

if TYPE_CHECKING:
    from huggingface_hub import HfApi

RUN_MARKER = "qa_adapt.json"  # tells a run from an ordinary model
MODEL_FOLDERS = (f"{GENERALIST}/", f"{EXPERTS}/", f"{GATE}/")
# An allow-list, because a model's folder also holds logs and whatever else a user keeps there.
CONFIG_FILES = ("config.json", "tokenizer_config.json")
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*.safetensors",
    "tokenizer.json",
    GATE_HEAD_FILE,
    READOUT_FILE,
)
LABEL_TEXT_FILES = {
    SELECTOR_FILE: "your questions, and lists of words from your labelled documents",
    POOL_FILE: "your training questions and the sentences that answer them",
}


def push_to_hub(run_dir: str | Path, repo_id: str, private: bool = True, include_label_text: bool = False) -> str:
    """Upload a run's models in one commit, in the place of any earlier upload. Returns the repository's address.

    A run that needs text from its labels to answer is refused, unless `include_label_text` allows sending that.
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    from qa_utils.report.model_card import model_card

    run_dir, api = Path(run_dir), HfApi()
    folders = _model_folders(run_dir)
    files = {
        f"{part}/{name}": content
        for part, folder in folders.items()
        for name, content in _files_to_send(folder, include_label_text)
    }
    settings = [_read_json(folder / "config.json").get("qa_settings", {}) for folder in folders.values()]
    base_model = next((each["base_model"] for each in settings if each.get("base_model")), None)
    domains = sorted({domain for each in settings for domain in each.get("domains", [])})
    scores = _read_json(run_dir / RESULTS / SCORES)
    verdict = _read_json(run_dir / RESULTS / VERDICT_FILE)
    try:
        url = api.create_repo(repo_id, private=private, exist_ok=True)
        earlier = _earlier_files(api, url.repo_id, private)
        card = model_card(url.repo_id, base_model, _licence(api, base_model), domains, scores, verdict)
        files |= {"README.md": card.encode(), RUN_MARKER: json.dumps({"version": VERSION}).encode()}
        stale = [CommitOperationDelete(name) for name in earlier if name not in files]
        added = [CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(url.repo_id, [*stale, *added], commit_message=f"Upload a run of qa-adapt {VERSION}")
    except Exception as error:  # a lost connection surfaces as an error of whichever HTTP client the Hub library uses
        raise UserError(f"cannot push {run_dir} to {repo_id}: {error}") from error
    return str(url)


def download_run(repo_id: str) -> Path | None:
    """A pushed run's folder in the Hub's cache, fetched if need be. None if the name is not known to be a run's."""
    from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():
        try:
            if isinstance(try_to_load_from_cache(repo_id, "config.json"), str):
                return None  # an ordinary model, which needs no further request
            commit = Path(hf_hub_download(repo_id, RUN_MARKER)).parent.name
        except (EntryNotFoundError, HfHubHTTPError, HFValidationError):
            return None
        try:
            patterns = [f"{folder}*" for folder in MODEL_FOLDERS]
            return Path(snapshot_download(repo_id, revision=commit, allow_patterns=patterns))
        except Exception as error:
            raise UserError(f"cannot download the run {repo_id}: {error}") from error


def _model_folders(run_dir: Path) -> dict[str, Path]:
    """The models that answer, by their place in the repository."""
    models = run_models(run_dir)
    folders = {name if name == GENERALIST else expert_part(name): Path(path) for name, path in models.experts.items()}
    if models.gate:
        folders[GATE] = Path(models.gate)
    for folder in folders.values():
        if not is_finished_model(folder) or not any(folder.glob("model*.safetensors")):
            raise UserError(f"{folder} holds no finished model; if its training stopped, run it again")
    return folders


def _files_to_send(folder: Path, include_label_text: bool) -> Iterator[tuple[str, Path | bytes]]:
    for name in CONFIG_FILES:
        if (folder / name).is_file():
            # Some releases of transformers note in these keys where a model was loaded from.
            config = {k: v for k, v in _read_json(folder / name).items() if not k.endswith(("name_or_path", "_file"))}
            yield name, json.dumps(config, indent=2).encode()
    for pattern in MODEL_FILES:
        for path in sorted(folder.glob(pattern)):
            yield path.name, path
    for name, contents in LABEL_TEXT_FILES.items():
        path = folder / name
        if path.is_file() and path.stat().st_size:
            if not include_label_text:
                raise UserError(
                    f"{path} holds {contents}, and the model cannot answer without it. "
                    "Nothing was sent; pass include_label_text=True to send it too"
                )
            yield name, path


def _earlier_files(api: "HfApi", repo_id: str, private: bool) -> list[str]:
    """The model files of an earlier upload. Refuses a repository that is not safe to write to."""
    repository = api.model_info(repo_id)
    if private and not repository.private:
        raise UserError("it exists and is public. Choose another name, or pass private=False to publish")
    names = {file.rfilename for file in repository.siblings or []}
    if RUN_MARKER not in names and names - {".gitattributes", "README.md"}:
        raise UserError("it holds files that are not a run's. Choose another name")
    return sorted(name for name in names if name.startswith(MODEL_FOLDERS))


def _licence(api: "HfApi", base_model: str | None) -> dict[str, Any]:
    """The licence fields of the base model's card, if the Hub has them."""
    from huggingface_hub.errors import RepositoryNotFoundError

    with suppress(RepositoryNotFoundError):
        if base_model and (card := api.model_info(base_model).card_data):
            return {key: value for key, value in card.to_dict().items() if key.startswith("license")}
    return {}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error
