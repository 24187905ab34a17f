"""Training and answering through the scripts, on a tiny model."""

import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import (
    DOMAINS,
    REPO,
    call,
    make_data,
    make_model,
    make_records,
    read_json,
    read_jsonl,
    read_weights,
    write_records,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForQuestionAnswering, AutoModelForSequenceClassification, AutoTokenizer

import adapt
import report
import run_moe
import train_gate
import train_qa
from qa_utils import UserError, load
from qa_utils.data.examples import Example
from qa_utils.data.mrqa import IN_DOMAIN
from qa_utils.options import TrainingOptions
from qa_utils.predict.mixture import expert_logits
from qa_utils.train.loop import rate_factor

QUESTION, CONTEXT = "what colour is the plum ?", "ripe pear . green sweet juice ."


def answers(tmp_path, **options):
    call(run_moe, output_dir=tmp_path / "answers", **options)
    return read_jsonl(tmp_path / "answers/answers.jsonl")


def changed_layers(before, after):
    old, new = read_weights(before), read_weights(after)
    names = [name for name in new if name not in old or not torch.equal(old[name], new[name])]
    return {name.split(".")[3] if ".layer." in name else "embeddings" if "embed" in name else "head" for name in names}


def stock_logits(folder):
    inputs = AutoTokenizer.from_pretrained(folder)(QUESTION, CONTEXT, return_tensors="pt")
    output = AutoModelForQuestionAnswering.from_pretrained(folder)(inputs.input_ids)
    return torch.stack([output.start_logits[0], output.end_logits[0]], -1).detach().numpy()


def test_the_run_learns_routes_and_writes_every_output(tiny_run, tiny_data):
    folder = tiny_run / "results"
    results, rows = read_json(folder / "all_results.json"), read_jsonl(folder / "answers.jsonl")
    records = {r["id"]: r for domain in DOMAINS for r in read_jsonl(f"{tiny_data}/dev/{domain}.jsonl")}
    right = [row["answer"] == records[row["id"]]["answers"]["text"][0] for row in rows]
    assert [row["id"] for row in rows] == list(records)
    assert results["exact_match"] == pytest.approx(100 * np.mean(right))
    assert results["exact_match"] > 80
    assert results["gate"]["accuracy"] == 100
    assert {name: row["questions"] for name, row in results["per_domain"].items()} == dict.fromkeys(DOMAINS, 8)
    assert len(read_jsonl(folder / "mistakes.jsonl")) == right.count(False)
    assert read_json(folder / "predictions.json") == {row["id"]: row["answer"] for row in rows}
    with (folder / "submission.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["Id", "Predicted"], *sorted([row["id"], row["answer"]] for row in rows)]
    for row in rows:
        assert records[row["id"]]["context"][row["start"] : row["end"]] == row["answer"] == row["n_best"][0]["answer"]
        assert row["expert"] == ((row["gate_confidence"] >= 0.95 and row["domain"]) or "generalist")


def test_every_checkpoint_gives_the_same_logits_in_plain_transformers(tiny_run):
    for name, expert in load(tiny_run, mixed_precision="no").mixture.experts.items():
        (window,) = expert.windower([Example("0", QUESTION, CONTEXT)])[0].windows
        folder = tiny_run / (name if name == "generalist" else f"experts/{name}")
        np.testing.assert_allclose(
            expert_logits([expert.network], [window])[window][0], stock_logits(folder), atol=1e-4
        )


def test_the_trunk_is_shared_and_runs_once_per_window(tiny_run, tiny_model):
    assert changed_layers(tiny_model, tiny_run / "generalist") == {"0", "1", "2", "head"}
    assert changed_layers(tiny_run / "generalist", tiny_run / "experts/fruit") == {"2", "head"}
    mixture = load(tiny_run, routing="soft").mixture
    (trunk,) = {member.network.trunk for member in [*mixture.experts.values(), mixture.gate]}
    tokens = []
    trunk.layers.register_forward_hook(lambda module, inputs, output: tokens.append(len(output)))
    examples = [Example(r["id"], r["question"], r["context"]) for r in make_records("ships", 20, 1)]
    mixture.answer(examples)
    assert sum(tokens) == sum(len(w) for question in mixture.gate.windower(examples) for w in question.windows)


def test_top1_and_threshold_give_the_chosen_models_own_answers(tmp_path, tiny_run, tiny_data):
    run = {"run_dir": tiny_run, "data_dir": tiny_data, "domain": "ships"}
    for options, name, part in [
        ({"routing": "top1"}, "ships", "experts/ships"),
        ({"threshold": 1}, "generalist", "generalist"),
    ]:
        routed = answers(tmp_path, **run, **options)
        alone = answers(tmp_path, generalist=tiny_run / part, data_dir=tiny_data, domain="ships")
        assert {(row["expert"], row["nearest_domain"]) for row in routed} == {(name, "ships")}
        assert [row["score"] for row in routed] == pytest.approx([row["score"] for row in alone], abs=1e-4)


@pytest.mark.parametrize("routing", ["soft", "uniform"])
def test_blends_decode_the_weighted_average_of_logits(tiny_run, routing):
    model = load(tiny_run, routing=routing, mixed_precision="no", max_answer_length=1)
    (question,) = model.mixture.gate.windower([Example("0", QUESTION, CONTEXT)])
    weights = {f"experts/{name}": p for name, p in model.mixture.gate.predict([question])[0].probabilities.items()}
    if routing == "uniform":
        weights = dict.fromkeys([*weights, "generalist"], 0.25)
    blended = sum(weight * stock_logits(tiny_run / part) for part, weight in weights.items())
    is_word = [token != "." for token in CONTEXT.split()]
    first, second, third = np.sort(blended[question.windows[0].context][is_word].sum(1))[::-1][:3]
    (answer,) = model.mixture.answer([question.example])
    assert answer.logit == pytest.approx(first, abs=1e-3)
    assert np.log(answer.n_best[1].score / answer.n_best[2].score) == pytest.approx(second - third, abs=1e-3)


def test_experts_that_share_nothing_still_route(tmp_path, tiny_run, tiny_data):
    stranger = make_model(tmp_path / "stranger", "bert", seed=5)
    rows = answers(tmp_path, run_dir=tiny_run, experts=f"ships={stranger}", routing="top1", data_dir=tiny_data)
    alone = answers(tmp_path, generalist=stranger, data_dir=tiny_data, domain="ships")
    assert [row["answer"] for row in rows if row["expert"] == "ships"] == [row["answer"] for row in alone]


def test_the_reports_classifier_gate(tmp_path, tiny_run, tiny_data):
    gate = tmp_path / "gate"
    job = {"gate_type": "classifier", "learning_rate": 1e-2, "num_train_epochs": 6, "data_dir": tiny_data}
    call(train_gate, **job, run_dir=tiny_run, output_dir=gate)
    kept = read_json(gate / "all_results.json")
    assert kept["precision"] == max(epoch["precision"] for epoch in read_json(gate / "history.json")["epochs"]) > 80
    rows = answers(tmp_path, run_dir=tiny_run, gate=gate, data_dir=tiny_data)
    assert read_json(tmp_path / "answers/all_results.json")["gate"]["confusion_matrix"] == kept["confusion_matrix"]
    model, record = (
        AutoModelForSequenceClassification.from_pretrained(gate),
        read_jsonl(f"{tiny_data}/dev/fruit.jsonl")[0],
    )
    inputs = AutoTokenizer.from_pretrained(gate)(record["question"], record["context"], truncation=True, max_length=64)
    confidence, label = model(torch.tensor([inputs.input_ids])).logits[0].softmax(0).max(0)
    assert (rows[0]["domain"], rows[0]["gate_confidence"]) == (
        model.config.id2label[label.item()],
        pytest.approx(confidence.item(), abs=1e-4),
    )


def test_commands_chain_through_the_default_run_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_data(tmp_path / "data", IN_DOMAIN, words=DOMAINS["tools"], train=4, dev=2)
    make_data(tmp_path / "data", ["fruit", "ships"], train=4, dev=2)
    bare = make_model(tmp_path / "bare", head="MaskedLM")
    call(train_qa, domain=list(IN_DOMAIN), model_name_or_path=bare, loss="window", report_to="tensorboard")
    call(train_qa, domain=["fruit", "ships"])
    call(train_qa, domain="fruit")
    printed = capsys.readouterr().out
    assert "fruit, ships, starting from runs/default/base with only the embeddings" in printed
    assert "on fruit, starting from runs/default/generalist with 2 layers" in printed
    assert changed_layers(bare, "runs/default/base") == {"embeddings", "0", "1", "2", "head"}
    assert changed_layers("runs/default/generalist", "runs/default/experts/fruit") == {"2", "head"}
    logged = EventAccumulator("runs/default/base/logs").Reload().Scalars("train/loss")
    assert [event.value for event in logged] == pytest.approx(read_json("runs/default/base/history.json")["losses"])


def test_the_best_epoch_is_kept_with_its_windows_and_answer_length(tmp_path, tiny_model):
    records = make_records("fruit", 16, 0)
    long_answer = " ".join(["dark"] * 60)
    records[0] |= {"context": long_answer, "answers": {"text": [long_answer], "answer_start": [0]}}
    # Dev rewards a wrong answer, so learning makes it worse and an early epoch must win.
    dev = [
        r | {"answers": {"text": [r["context"].split()[0]], "answer_start": [0]}} for r in make_records("fruit", 30, 1)
    ]
    files = {
        "train_file": write_records(tmp_path / "t.jsonl", records),
        "validation_file": write_records(tmp_path / "d.jsonl", dev),
    }
    job = {
        "learning_rate": 3e-3,
        "num_train_epochs": 8,
        "max_seq_length": 48,
        "doc_stride": 7,
        "freeze_layers": 2,
        "trained_share": 1,
    }
    call(train_qa, **files, **job, model_name_or_path=tiny_model, output_dir=tmp_path / "model", keep_best_epoch=True)
    scores = [epoch["f1"] for epoch in read_json(tmp_path / "model/history.json")["epochs"]]
    answers(tmp_path, generalist=tmp_path / "model", predict_file=files["validation_file"])
    assert read_json(tmp_path / "answers/all_results.json")["f1"] == pytest.approx(max(scores))
    assert max(scores) > scores[-1]
    settings = read_json(tmp_path / "model/config.json")["qa_settings"]
    assert (settings["max_seq_length"], settings["doc_stride"], settings["max_answer_length"]) == (48, 7, 77)
    call(train_qa, **files, **job, model_name_or_path=tiny_model, output_dir=tmp_path / "last")
    answers(tmp_path, generalist=tmp_path / "last", predict_file=files["validation_file"])
    assert read_json(tmp_path / "answers/all_results.json")["f1"] == pytest.approx(scores[-1])


@pytest.mark.parametrize(
    ("dev_questions", "options", "is_dropped"), [(20, {}, True), (7, {}, False), (20, {"keep_last_epoch": True}, False)]
)
def test_an_expert_is_dropped_only_on_evidence(tmp_path, tiny_run, dev_questions, options, is_dropped):
    generalist = shutil.copytree(tiny_run / "generalist", tmp_path / "run/generalist")
    data, expert = make_data(tmp_path / "data", ["fruit"], dev=dev_questions), tmp_path / "run/experts/fruit"
    wrong = {"text": [" ".join(["dark"] * 12)], "answer_start": [0]}
    mislabelled = [
        r | {"context": f"{wrong['text'][0]} {r['context']}", "answers": wrong} for r in make_records("fruit", 80, 1)
    ]
    write_records(tmp_path / "data/train/fruit.jsonl", mislabelled)
    call(
        train_qa,
        data_dir=data,
        domain="fruit",
        run_dir=tmp_path / "run",
        learning_rate=1e-2,
        trained_share=1,
        **options,
    )
    kept = read_json(expert / "all_results.json")
    assert read_json(expert / "history.json")["epochs"][-1]["f1"] < 50
    assert (kept["epoch"] == 0, kept["f1"] > 80, not changed_layers(generalist, expert)) == (is_dropped,) * 3
    answers(tmp_path, generalist=expert, data_dir=data)
    assert read_json(tmp_path / "answers/all_results.json")["f1"] == pytest.approx(kept["f1"])
    report.main(["--result_dirs", str(tmp_path / "run"), "--output_dir", str(tmp_path / "report")])
    assert ("starting model kept" in (tmp_path / "report/report.html").read_text(encoding="utf-8")) == is_dropped
    ours, theirs = (read_json(folder / "config.json")["qa_settings"] for folder in (expert, generalist))
    assert (ours["answer_lengths"] == theirs["answer_lengths"]) == is_dropped


def test_accumulation_and_packs_do_not_change_the_losses(tmp_path, tiny_model, tiny_data):
    def losses(name, **options):
        call(
            train_qa,
            data_dir=tiny_data,
            domain="fruit",
            model_name_or_path=tiny_model,
            output_dir=tmp_path / name,
            learning_rate=1e-2,
            **options,
        )
        return read_json(tmp_path / name / "history.json")["losses"]

    cut = losses("cut", per_device_train_batch_size=2, gradient_accumulation_steps=4, max_pack_tokens=64)
    assert cut == pytest.approx(losses("whole", per_device_train_batch_size=8), abs=1e-3)


def test_the_rate_warms_up_and_decays():
    factors = [rate_factor(step, 6, TrainingOptions(warmup_ratio=0.3)) for step in range(6)]
    assert factors == pytest.approx([0.5, 1, 1, 0.75, 0.5, 0.25])


def test_adding_a_domain_trains_only_its_expert_and_the_gate(tmp_path, tiny_run, tiny_model, tiny_data):
    run, data = shutil.copytree(tiny_run, tmp_path / "run"), shutil.copytree(tiny_data, tmp_path / "data")
    make_data(data, ["digits"], words=list("0123456789"))
    before = {path: path.stat().st_mtime_ns for path in run.rglob("config.json")}
    call(adapt, data_dir=data, run_dir=run, model_name_or_path=tiny_model, learning_rate=1e-2)
    written = {path.parent.name for path in run.rglob("config.json") if path.stat().st_mtime_ns != before.get(path)}
    assert written == {"digits", "gate"}
    assert read_json(run / "results/all_results.json")["gate"]["confusion_matrix"]["digits"]["digits"] == 8
    assert len({path.stat().st_mode for path in (run / "gate").iterdir()}) == 1
    unsure = answers(tmp_path, run_dir=run, data_dir=data, threshold=1)
    assert {row["expert"] for row in unsure if row["domain"] == "digits"} == {"digits"}
    assert {row["expert"] for row in unsure if row["nearest_domain"] != "digits"} == {"generalist"}
    with pytest.raises(UserError, match="starting weights was"):
        call(
            adapt, data_dir=data, run_dir=run, model_name_or_path=make_model(tmp_path / "m", seed=1), learning_rate=1e-2
        )


@pytest.mark.parametrize("family", ["modernbert", "electra"])
def test_other_encoders_adapt_from_spreadsheets_without_a_dev_file(tmp_path, family):
    files = [tmp_path / "fruit.csv", tmp_path / "ships.csv"]
    for path in files:
        rows = [f"{r['question']},{r['context']},{r['answers']['text'][0]}\n" for r in make_records(path.stem, 40, 0)]
        path.write_text("question,context,answer\n" + "".join(rows))
    model = make_model(tmp_path / "model", family)
    call(adapt, train_file=files, run_dir=tmp_path / "run", model_name_or_path=model, learning_rate=1e-2)
    results = read_json(tmp_path / "run/results/all_results.json")
    assert 10 <= results["questions"] <= 24
    assert min(results["f1"], results["gate"]["accuracy"]) > 70


def test_memory_does_not_grow_with_the_shapes_of_packs(tiny_model):
    program = f"""
import psutil, torch, qa_utils
qa_utils.load({tiny_model!r}, "cpu", mixed_precision="no")
before = psutil.Process().memory_info().rss
for tokens in torch.randint(1300, 2048, [150], generator=torch.manual_seed(0)).tolist():
    states = [torch.ones(tokens, 768) for _ in range(4)], torch.nn.functional.gelu(torch.ones(tokens, 3072))
    del states
print((psutil.Process().memory_info().rss - before) / 1e6)
"""
    clean = {name: value for name, value in os.environ.items() if name != "ONEDNN_PRIMITIVE_CACHE_CAPACITY"}
    assert float(subprocess.check_output([sys.executable, "-c", program], cwd=REPO, env=clean)) < 300


def test_one_question_from_the_command_line(tmp_path, tiny_run):
    command = [sys.executable, REPO / "run_moe.py", "--run_dir", tiny_run, "--question", QUESTION, "--context", CONTEXT]
    answer = json.loads(subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path).stdout)
    assert (answer["answer"], answer["domain"]) == ("green", "fruit")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("script", sorted(path.name for path in REPO.glob("*.py")))
def test_help_imports_nothing_heavy(script):
    done = subprocess.run([sys.executable, "-X", "importtime", REPO / script, "--help"], capture_output=True, text=True)
    assert "usage" in done.stdout
    assert not {"torch", "transformers", "datasets"} & set(done.stderr.split())


def test_a_folders_name_does_not_choose_the_recipe(tmp_path, tiny_model, tiny_data):
    for name in ("base", "mine"):
        call(train_qa, data_dir=tiny_data, domain="fruit", model_name_or_path=tiny_model, output_dir=tmp_path / name)
    assert read_json(tmp_path / "base/run.json") == read_json(tmp_path / "mine/run.json")


@pytest.mark.parametrize(("frozen", "trained"), [(0, {"embeddings", "0", "1", "2"}), (1, {"1", "2"}), (3, set())])
def test_freeze_layers(tmp_path, tiny_model, tiny_data, frozen, trained):
    job = {"data_dir": tiny_data, "model_name_or_path": tiny_model, "num_train_epochs": 1, "max_train_samples": 4}
    call(train_qa, **job, freeze_layers=frozen, output_dir=tmp_path)
    assert changed_layers(tiny_model, tmp_path) == {*trained, "head"}


def test_a_run_folder_does_not_hide_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner/run1/generalist").mkdir(parents=True)
    with pytest.raises(UserError, match="the Hub did not provide it"):  # the tests are offline
        load("owner/model")


def test_the_sample_never_replaces_the_users_data(tmp_path, tiny_data):
    with pytest.raises(UserError, match="--sample brings its own data"):
        call(adapt, sample=True, data_dir=tiny_data, run_dir=tmp_path)


def test_a_finished_gate_encodes_nothing(tmp_path, tiny_model, tiny_data, monkeypatch, capsys):
    job = {"data_dir": tiny_data, "model_name_or_path": tiny_model, "output_dir": tmp_path}
    call(train_gate, **job)
    monkeypatch.delattr("qa_utils.train.gate_tasks.window_rows")
    call(train_gate, **job)
    assert "already trained" in capsys.readouterr().out


@pytest.mark.parametrize("option", [{"epochs": 3}, {"routing": "best"}, {"learning_rate": -1}])
def test_the_python_call_names_a_bad_option(option):
    with pytest.raises(UserError, match=next(iter(option))):
        adapt.adapt(sample=True, **option)
