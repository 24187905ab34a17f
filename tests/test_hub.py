"""A run goes to the Hub and comes back. The Hub is a server on loopback."""

import json
import shutil
from pathlib import Path

import pytest
from conftest import DOMAINS, call, make_model, make_records, read_json
from huggingface_hub import ModelCard, constants
from local_hub import Repository, local_hub

import train_icl
from qa_utils import UserError, load, push_to_hub
from qa_utils.model.storage import share_weights

RECORDS = [record for domain in DOMAINS for record in make_records(domain, 3, "new")]


@pytest.fixture
def hub(tmp_path):
    with local_hub(tmp_path / "hf") as server:
        yield server


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


def replies(path):
    return load(path).ask_many([each["question"] for each in RECORDS], [each["context"] for each in RECORDS])


def edit(path, change):
    value = read_json(path)
    change(value)
    path.write_text(json.dumps(value))


def test_a_run_comes_back_whole_and_then_needs_no_network(hub, run, monkeypatch):
    share_weights([run / "generalist", run / "gate", *run.glob("experts/*")])
    assert push_to_hub(run, "me/qa") == f"{hub.url}/me/qa"
    assert hub.repositories["me/qa"].private
    expected = replies(run)
    assert {reply.nearest_domain for reply in expected} == set(DOMAINS)
    assert replies("me/qa") == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert replies("me/qa") == expected and not hub.requests


def test_a_cached_run_loads_while_the_hub_is_down(hub, run):
    push_to_hub(run, "me/qa")
    expected = replies("me/qa")
    hub.shutdown()
    hub.server_close()
    assert replies("me/qa") == expected


def test_an_ordinary_model_still_loads_by_name_and_from_the_cache(hub, tiny_model, monkeypatch):
    hub.repositories["them/qa"] = Repository(files={p.name: p.read_bytes() for p in Path(tiny_model).iterdir()})
    expected = replies(tiny_model)
    assert replies("them/qa") == expected
    with pytest.raises(UserError, match="cannot load the model me/missing"):
        load("me/missing")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert replies("them/qa") == expected


def test_no_text_or_path_of_the_user_is_sent(hub, run, tmp_path):
    for name in ("notes.txt", "results/report.html", "generalist/labels.json", "gate/logs/events"):
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("confidential")
    edit(run / "generalist/config.json", lambda config: config.update(_name_or_path=str(run)))
    edit(run / "gate/tokenizer_config.json", lambda config: config.update(name_or_path=str(run), vocab_file=str(run)))
    edit(run / "results/all_results.json", lambda s: s["per_domain"].update(confidential=s["per_domain"]["fruit"]))
    edit(run / "results/verdict.json", lambda gain: gain.update(start=str(run), per_question={"confidential": {}}))
    push_to_hub(run, "me/qa")
    files = hub.repositories["me/qa"].files
    assert {Path(name).name for name in files if not Path(name).name.startswith("model")} == {
        *(".gitattributes", "README.md", "qa_adapt.json"),
        *("config.json", "tokenizer.json", "tokenizer_config.json", "gate_head.safetensors"),
    }
    for private in ("confidential", "what colour", str(tmp_path.parent)):
        assert not [name for name, content in files.items() if private.encode() in content]


def test_the_card_gives_the_base_model_its_licence_and_the_scores(hub, run):
    hub.repositories["them/base"] = Repository(card={"license": "cc-by-4.0"})
    edit(run / "generalist/config.json", lambda config: config["qa_settings"].update(base_model="them/base"))
    edit(run / "results/all_results.json", lambda scores: scores.update(exact_match=61.5, f1=72.25))
    edit(run / "results/verdict.json", lambda gain: gain.update(start_f1=60, f1=72, f1_gain=12, interval=[3, 21]))
    push_to_hub(run, "me/qa")
    card = ModelCard(hub.repositories["me/qa"].files["README.md"].decode())
    assert (card.data.base_model, card.data.license) == ("them/base", "cc-by-4.0")
    assert "Base model: them/base" in card.text and "licence: cc-by-4.0" in card.text
    assert "| all | 24 | 61.50 | 72.25 |" in card.text and "| fruit | 8 |" in card.text
    assert "from 60.0 to 72.0, a change of +12.0 (95% interval: +3.0 to +21.0)" in card.text


def test_a_lone_model_without_a_record_of_its_base_gets_a_card_that_says_so(hub, tiny_model):
    push_to_hub(tiny_model, "me/qa")
    card = hub.repositories["me/qa"].files["README.md"].decode()
    assert "Base model: not recorded" in card and "licence: unknown" in card and "not been scored" in card
    assert replies("me/qa") == replies(tiny_model)


def test_a_selector_is_sent_only_when_allowed(hub, run):
    (run / "generalist/selector.json").write_text('{"Who pays?": ["tenant"]}')
    with pytest.raises(UserError, match=r"selector\.json holds your questions.*include_label_text=True"):
        push_to_hub(run, "me/qa")
    assert not hub.requests
    push_to_hub(run, "me/qa", include_label_text=True)
    assert b"tenant" in hub.repositories["me/qa"].files["generalist/selector.json"]


def test_demonstrations_are_sent_only_when_allowed(hub, tiny_data, tmp_path):
    start, model = make_model(tmp_path / "masked", head="MaskedLM"), tmp_path / "icl"
    job = {"data_dir": tiny_data, "domain": "fruit", "num_train_epochs": 1, "demonstrations": 1}
    call(train_icl, model_name_or_path=start, output_dir=model, **job)
    with pytest.raises(UserError, match=r"demonstrations\.jsonl holds your training questions"):
        push_to_hub(model, "me/qa")
    push_to_hub(model, "me/qa", include_label_text=True)
    assert replies("me/qa") == replies(model)


def test_a_second_push_replaces_the_first(hub, run):
    push_to_hub(run, "me/qa")
    load("me/qa")
    hub.repositories["me/qa"].files["LICENSE"] = b"added by the owner"
    shutil.rmtree(run / "experts")
    shutil.rmtree(run / "gate")
    push_to_hub(run, "me/qa")
    kept = {name.split("/")[0] for name in hub.repositories["me/qa"].files}
    assert kept == {"generalist", "LICENSE", "README.md", "qa_adapt.json", ".gitattributes"}
    assert replies("me/qa") == replies(run)


def test_a_public_repository_is_written_only_when_asked_for(hub, run):
    hub.repositories["me/open"] = Repository(private=False)
    with pytest.raises(UserError, match="is public"):
        push_to_hub(run, "me/open")
    assert not hub.repositories["me/open"].files
    for name in ("me/open", "me/new"):
        push_to_hub(run, name, private=False)
        assert not hub.repositories[name].private and "gate/config.json" in hub.repositories[name].files


def test_another_model_or_an_unfinished_run_is_refused(hub, run):
    hub.repositories["me/other"] = Repository(private=True, files={"config.json": b"{}"})
    with pytest.raises(UserError, match="not a run's"):
        push_to_hub(run, "me/other")
    assert hub.repositories["me/other"].files == {"config.json": b"{}"}
    (run / "gate/config.json").unlink()
    with pytest.raises(UserError, match="gate holds no finished model"):
        push_to_hub(run, "me/qa")
    assert "me/qa" not in hub.repositories
