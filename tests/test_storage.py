"""Shared weights are stored once, and each folder stays a checkpoint of plain transformers."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from conftest import make_model, make_records, read_json
from transformers import AutoModel, AutoModelForQuestionAnswering

from qa_utils import UserError, load
from qa_utils.model.encoder import layers_of
from qa_utils.model.storage import INDEX_FILE, share_weights

CLASSES = {"generalist": AutoModelForQuestionAnswering, "expert": AutoModelForQuestionAnswering, "gate": AutoModel}


def make_models(root, family="roberta"):
    """A generalist, an expert with another top layer and head, and a gate's bare encoder."""
    make_model(root / "generalist", family)
    AutoModel.from_pretrained(root / "generalist").save_pretrained(root / "gate")
    expert = AutoModelForQuestionAnswering.from_pretrained(root / "generalist")
    for parameter in list(expert.parameters())[-2:] + list(layers_of(expert)[-1].parameters()):
        parameter.data = parameter.data + 1
    expert.save_pretrained(root / "expert")
    return [root / name for name in CLASSES]


def weights(folder):
    model, loading = CLASSES[folder.name].from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def assert_weights(folders, expected):
    torch.testing.assert_close([weights(folder) for folder in folders], expected, rtol=0, atol=0)


def inodes(folder):
    return {path.name: path.stat().st_ino for path in folder.glob("model*.safetensors")}


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("family", ["roberta", "distilbert", "bert", "modernbert"])
def test_equal_layers_are_one_file_and_each_folder_loads_alone(tmp_path, family):
    folders = make_models(tmp_path / "run", family)
    before = [weights(folder) for folder in folders]
    share_weights(folders)
    generalist, expert, gate = (set(inodes(folder).values()) for folder in folders)
    assert len(generalist) == 5  # the embeddings, three layers and the head
    assert len(generalist & expert) == 3 and len(generalist & gate) == 4
    copies = [shutil.copytree(folder, tmp_path / "copy" / folder.name, symlinks=True) for folder in folders]
    shutil.rmtree(tmp_path / "run")
    assert_weights(copies, before)


def test_a_second_call_changes_nothing_and_a_copy_is_linked_again(tmp_path):
    folders = make_models(tmp_path / "run")
    share_weights(folders)
    before = contents(tmp_path / "run"), [inodes(folder) for folder in folders]
    share_weights(folders)
    assert (contents(tmp_path / "run"), [inodes(folder) for folder in folders]) == before
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    share_weights(sorted(copy.iterdir()))
    assert contents(copy) == before[0]
    assert len(inodes(copy / "gate").items() & inodes(copy / "generalist").items()) == 4


def test_new_weights_replace_stale_shards_and_spare_a_run_that_links_to_them(tmp_path):
    folders = make_models(tmp_path / "run")
    share_weights(folders)
    other = shutil.copytree(tmp_path / "run", tmp_path / "other", copy_function=os.link)
    before = contents(other)
    new = Path(make_model(tmp_path / "new" / "expert", "roberta", seed=1))
    shutil.copy(new / "model.safetensors", folders[1])
    share_weights(folders)
    assert_weights([folders[1]], [weights(new)])
    assert inodes(folders[1]).keys() == set(read_json(folders[1] / INDEX_FILE)["weight_map"].values())
    assert contents(other) == before


def test_shards_of_transformers_are_taken(tmp_path):
    generalist, expert, _ = make_models(tmp_path)
    before = weights(expert)
    model = AutoModelForQuestionAnswering.from_pretrained(expert)
    sharded = tmp_path / "sharded" / "expert"
    model.save_pretrained(sharded, max_shard_size="20KB")
    share_weights([generalist, sharded])
    assert_weights([sharded], [before])
    assert len(inodes(sharded)) == 5 and len(inodes(sharded).items() & inodes(generalist).items()) == 3


def test_without_hard_links_shards_are_copies(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    folders = make_models(tmp_path)
    before = [weights(folder) for folder in folders]
    monkeypatch.setattr(os, "link", refuse)
    share_weights(folders)
    assert_weights(folders, before)
    assert {path.stat().st_nlink for path in tmp_path.glob("*/model-*")} == {1}


def test_unfinished_and_damaged_models_are_left_as_they_are(tmp_path):
    generalist, expert, _ = make_models(tmp_path)
    (expert / "config.json").unlink()
    (generalist / "model.safetensors").write_bytes(b"cut short")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="generalist is broken"):
        share_weights([expert, generalist])
    assert contents(tmp_path) == before


def test_a_trained_run_keeps_its_answers_and_one_trunk(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    folders = [run / "generalist", run / "gate", *run.glob("experts/*")]
    share_weights(folders)
    assert len(set.intersection(*(set(inodes(folder).values()) for folder in folders))) >= 3
    records = make_records("fruit", 4, "new")
    asked = [record["question"] for record in records], [record["context"] for record in records]
    for shared, original in zip(load(run).ask_many(*asked), load(tiny_run).ask_many(*asked), strict=True):
        assert (shared.start, shared.end, shared.expert) == (original.start, original.end, original.expert)
        assert shared.score == pytest.approx(original.score, abs=1e-4)
