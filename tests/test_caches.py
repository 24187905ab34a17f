"""Caches are private, belong to one model, and are rebuilt when damaged."""

import json
import resource
import shutil
import stat

import pytest
import torch
from conftest import call, make_model, read_json

import train_qa
from qa_utils.files import cache_dir, write_json
from qa_utils.model.checkpoints import load_checkpoint
from qa_utils.model.encoder import SpanHead, make_top, make_trunk, prefix_fingerprints
from qa_utils.options import WindowOptions


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("QA_ADAPT_CACHE", "~/cache")
    return tmp_path / "cache"


def test_the_cache_lies_at_home_and_only_its_owner_can_look_in(cache):
    (cache / "trunk").mkdir(parents=True, mode=0o755)
    assert cache_dir("windows") == cache / "windows"
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in cache.iterdir()} == {0o700}


@pytest.mark.parametrize("damage", [lambda _: b"", lambda content: content[: len(content) // 2], lambda _: b"x" * 999])
def test_damaged_files_are_rebuilt(cache, tmp_path, tiny_model, tiny_data, damage):
    job = {"data_dir": tiny_data, "domain": "fruit", "model_name_or_path": tiny_model, "num_train_epochs": 1}
    call(train_qa, **job, output_dir=tmp_path / "first")
    files = [*cache.glob("windows/*.arrow"), *cache.glob("trunk/*")]
    assert len(files) > 20
    for path in files:
        path.write_bytes(damage(path.read_bytes()))
    call(train_qa, **job, output_dir=tmp_path / "second")
    assert read_json(tmp_path / "second/history.json") == read_json(tmp_path / "first/history.json")


@pytest.mark.parametrize("change", [{"activation": "relu"}, {"n_heads": 4}])
def test_equal_weights_under_another_config_share_nothing(tmp_path, tiny_model, change):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    (other / "config.json").write_text(json.dumps(read_json(other / "config.json") | change))
    first, second = (load_checkpoint(folder, WindowOptions()).model for folder in (tiny_model, other))
    assert len({make_trunk(model, 2, torch.device("cpu"), torch.float32).key for model in (first, second)}) == 2
    assert prefix_fingerprints(first)[1] != prefix_fingerprints(second)[1]


def test_frozen_layers_off_the_fast_path_do_not_train(tmp_path):
    model = load_checkpoint(make_model(tmp_path, "electra", dropout=0.1), WindowOptions()).model
    make_top(model, SpanHead(model), 2).train()
    assert [layer.attention.self.training for layer in model.electra.encoder.layer] == [False, False, True]
    assert not model.electra.embeddings.dropout.training


def test_a_failed_write_names_its_file(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{tmp_path}/big.json"):
            write_json(tmp_path / "big.json", "x" * 10**7)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
