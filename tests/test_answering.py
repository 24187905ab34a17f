"""The Python API, unanswerable questions, and what prediction does with bad input."""

import json
import shutil
import subprocess
import sys

import pytest
from conftest import (
    REPO,
    call,
    make_data,
    make_model,
    make_records,
    make_tokenizer,
    read_json,
    read_jsonl,
    read_weights,
    write_records,
)
from safetensors.torch import save_file

import adapt
import run_moe
import train_gate
import train_qa
from qa_utils import UserError, load
from qa_utils.cli import parse

QUESTION = "what colour is the plum ?"


@pytest.fixture(scope="module")
def model(tiny_run):
    return load(tiny_run, mixed_precision="no")


def test_one_question_or_many(model):
    contexts = ["ripe pear . green sweet .", "", "mast deck . blue " + "rope " * 200]
    replies = model.ask_many([QUESTION] * 3, contexts)
    assert [reply.answer for reply in replies] == ["green", "", "blue"]
    assert model.ask(QUESTION, contexts[0]).score == pytest.approx(replies[0].score, abs=1e-5)
    assert [reply.answer for reply in model.ask_many([QUESTION] * 2, contexts[0])] == ["green"] * 2
    for reply, context in zip(replies, contexts, strict=True):
        assert len({span.answer for span in reply.n_best}) == (5 if context else 0)
        assert all(context[span.start : span.end] == span.answer for span in [reply, *reply.n_best])


@pytest.mark.parametrize("words", [1, 4])
def test_answers_lean_to_the_length_of_the_training_answers(tmp_path, tiny_model, words):
    answer = " ".join(["dark"] * words)
    records = make_records("fruit", 20, 0)
    label = {"text": [answer], "answer_start": [0]}
    labelled = [r | {"context": f"{answer} {r['context']}", "answers": label} for r in records]
    job = {"train_file": write_records(tmp_path / "train.jsonl", labelled), "model_name_or_path": tiny_model}
    for loss in ("question", "window"):
        call(train_qa, **job, learning_rate=0, num_train_epochs=1, loss=loss, output_dir=tmp_path / loss)

    def lengths(loss, **options):
        replies = load(tmp_path / loss, **options).ask_many([QUESTION] * 20, [r["context"] for r in records])
        return [len(reply.answer.split()) for reply in replies]

    assert set(lengths("question", length_prior=10)) == {words}
    assert lengths("question", length_prior=0) == lengths("window", length_prior=10)
    assert lengths("question").count(words) > lengths("window").count(words)


def test_several_contexts_compete_and_no_answer_crosses_two(tiny_run):
    contexts = ["pear seed", "", "apple " * 90 + ". white peel", "plum"]
    reply = load(tiny_run, n_best_size=500).ask(QUESTION, contexts)
    assert (reply.answer, reply.context_index) == ("white", 2)
    assert {span.context_index for span in reply.n_best} == {0, 2, 3}
    assert all(contexts[span.context_index][span.start : span.end] == span.answer for span in reply.n_best)


@pytest.mark.parametrize(
    ("questions", "contexts", "message"),
    [
        ([" "], ["red"], "question 0 is empty"),
        ([QUESTION], [None], "must be text"),
        ([QUESTION], ["red", "blue"], "an entry for each question: 1, not 2"),
        ([QUESTION], ["x" * 2_000_001], "the limit is 2,000,000"),
        ([QUESTION], [{"key": "red"}], "must be a list, not dict"),
        ([QUESTION], ["red \ud800"], "half of a surrogate pair"),
        (["red " * 70], ["blue"], "leaves none for the context"),
    ],
)
def test_bad_questions_are_named(model, questions, contexts, message):
    with pytest.raises(UserError, match=message):
        model.ask_many(questions, contexts)


@pytest.fixture(scope="module")
def abstaining(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("abstaining")
    data = make_data(folder / "data", ["fruit", "ships"], train=60, dev=20, unanswerable=0.4)
    call(adapt, data_dir=data, run_dir=folder / "run", model_name_or_path=tiny_model, learning_rate=1e-2)
    call(train_gate, gate_type="mlp", data_dir=data, run_dir=folder / "run", output_dir=folder / "mlp")
    return folder


@pytest.mark.parametrize("routing", ["threshold", "top1", "soft", "uniform", "mlp"])
def test_every_routing_abstains_when_taught_to(tmp_path, abstaining, routing):
    gate = {"gate": abstaining / "mlp"} if routing == "mlp" else {}
    call(
        run_moe, run_dir=abstaining / "run", data_dir=abstaining / "data", routing=routing, output_dir=tmp_path, **gate
    )
    assert read_json(tmp_path / "all_results.json")["exact_match"] >= 85
    assert 10 <= list(read_json(tmp_path / "predictions.json").values()).count("") <= 22


def test_the_stored_threshold_repeats_the_dev_score_of_training(tmp_path, abstaining):
    generalist = abstaining / "run/generalist"
    call(run_moe, generalist=generalist, data_dir=abstaining / "data", output_dir=tmp_path)
    trained = read_json(generalist / "all_results.json")
    assert read_json(generalist / "config.json")["qa_settings"]["null_threshold"] == trained["null_threshold"]
    assert read_json(tmp_path / "all_results.json")["f1"] == pytest.approx(trained["f1"])


def test_a_model_that_was_never_taught_abstains_only_on_request(tiny_run, model):
    assert model.ask(QUESTION, "pear seed .").answer
    assert not load(tiny_run, null_score_diff_threshold=-99).ask(QUESTION, "pear seed .").answer


def cut(path):
    path.write_bytes(path.read_bytes()[:200])


def cut_a_shard(folder):
    cut(next(folder.glob("model*.safetensors")))


def drop_a_weight(folder):
    kept = {name: value for name, value in read_weights(folder).items() if "0.ffn.lin1.bias" not in name}
    save_file(kept, folder / "model.safetensors")


def blank_a_setting(path):
    path.write_text(path.read_text().replace('"max_seq_length": 64', '"max_seq_length": null'))


def set_version(path):
    config = read_json(path)
    config["qa_settings"] |= {"format_version": 99, "a_later_setting": 1}
    path.write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("experts/fruit", cut_a_shard, "cannot load the model .*experts/fruit"),
        ("experts/fruit", drop_a_weight, "experts/fruit is broken: 1 of its weights"),
        ("experts/fruit/config.json", cut, "cannot load the model .*experts/fruit"),
        ("experts/fruit/config.json", set_version, "experts/fruit: it has format 99"),
        ("experts/fruit/config.json", blank_a_setting, "experts/fruit: its setting max_seq_length is None"),
        ("generalist/config.json", lambda path: path.unlink(), "generalist holds no finished model"),
        ("generalist/tokenizer.json", lambda path: path.unlink(), "generalist has no fast tokenizer"),
        ("gate/gate_head.safetensors", cut, "gate is broken"),
        ("gate", shutil.rmtree, "needs a gate"),
        ("experts/tools", shutil.rmtree, "between fruit, ships, tools, but the experts are fruit, ships"),
    ],
)
def test_a_broken_run_is_named_and_nothing_is_written(tmp_path, tiny_run, tiny_data, part, damage, message):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    damage(run / part)
    with pytest.raises(UserError, match=message):
        call(run_moe, run_dir=run, data_dir=tiny_data, output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_models_that_cannot_do_the_job_are_refused(tmp_path, tiny_run, tiny_model):
    ask = {"question": QUESTION, "context": "red"}
    other = make_model(tmp_path / "other", tokenizer=make_tokenizer(["extra"]))
    for options, message in [
        ({"generalist": make_model(tmp_path / "bare", head="MaskedLM")}, "not trained to answer"),
        ({"generalist": tiny_run / "gate"}, "is a gate, not a QA model"),
        ({"run_dir": tiny_run, "gate": tiny_model}, "is not a gate"),
        ({"run_dir": tiny_run, "routing": "mlp"}, "needs an MLP gate"),
        ({"generalist": tiny_model, "experts": f"x={other}", "routing": "uniform"}, "tokenizers differ"),
        ({"generalist": tiny_model, "max_seq_length": 65}, "more than the model's 64 positions"),
        ({"run_dir": tiny_run, "output_dir": tiny_run / "generalist"}, "not from an earlier prediction"),
    ]:
        with pytest.raises(UserError, match=message):
            call(run_moe, **ask, **options)


def test_loading_runs_no_code_from_a_model(tmp_path):
    folder = tmp_path / "model"
    make_model(folder)
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    custom = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | custom))
    with pytest.raises(UserError, match="custom code"):
        load(folder)
    assert not (tmp_path / "ran").exists()


def test_unlabelled_questions_and_an_empty_context(tmp_path, tiny_run):
    records = [{key: r[key] for key in ("id", "question", "context")} for r in make_records("fruit", 3, 0)]
    records[1]["context"] = ""
    out = shutil.copytree(tiny_run / "results", tmp_path / "out")
    call(run_moe, run_dir=tiny_run, predict_file=write_records(tmp_path / "q.jsonl", records), output_dir=out)
    assert [bool(text) for text in read_json(out / "predictions.json").values()] == [True, False, True]
    assert not (out / "all_results.json").exists()


def test_a_trainer_names_the_known_domains_and_writes_nothing(tmp_path, tiny_model, tiny_data):
    with pytest.raises(UserError, match=r"unknown domain 'friut'.*fruit, ships, tools"):
        call(train_qa, data_dir=tiny_data, domain="friut", model_name_or_path=tiny_model, run_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_script_prints_an_error_without_a_traceback(tmp_path):
    command = [sys.executable, REPO / "run_moe.py", "--predict_file", "absent.jsonl"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("error: cannot read absent.jsonl")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize("option", [{"n_best": 3}, {"threshold": "0.5"}, {"max_answer_length": 2.0}, {"device": "gpu"}])
def test_load_names_a_bad_option(tiny_run, option):
    with pytest.raises(UserError, match=next(iter(option))):
        load(tiny_run, **option)


def test_prediction_never_replaces_its_input(tmp_path, tiny_run):
    records = make_records("fruit", 3, 0)
    out = shutil.copytree(tiny_run / "results", tmp_path / "out")
    with pytest.raises(UserError, match="would be lost"):
        call(run_moe, run_dir=tiny_run, predict_file=write_records(out / "answers.jsonl", records), output_dir=out)
    assert read_jsonl(out / "answers.jsonl") == records


def test_flags_lose_no_file_and_take_none_as_text():
    with pytest.raises(UserError, match="--predict_file is given more than once"):
        run_moe.main(["--predict_file", "a.csv", "--predict_file", "b.csv"])
    assert parse(run_moe.Options, ["--no_answer_marker", "None"], None).data.reading.no_answer_marker == "None"


def test_an_overlong_dev_question_is_refused_before_training(tmp_path, tiny_model):
    data = make_data(tmp_path / "data", ["fruit"])
    write_records(tmp_path / "data/dev/fruit.jsonl", [make_records("fruit", 1, 0)[0] | {"question": "red " * 70}])
    with pytest.raises(UserError, match="it begins 'red red"):
        call(train_qa, data_dir=data, model_name_or_path=tiny_model, output_dir=tmp_path / "out", checkpointing_steps=1)
    assert not (tmp_path / "out").exists()
