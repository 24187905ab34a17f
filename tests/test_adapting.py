"""The main job as a whole: its recipe, its verdict, and a run that is whole at every moment."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import call, make_data, make_records, read_json, read_jsonl, read_weights, write_records
from launching import before_call

import adapt
import report
import run_moe
import train_qa
from qa_utils import UserError, load
from qa_utils.data.examples import Example
from qa_utils.errors import TrainingStopped
from qa_utils.metrics import score_answer
from qa_utils.predict.grading import Graded
from qa_utils.report.verdict import gain_interval, judge
from qa_utils.train import loop

ASKED = [record for domain in ("fruit", "ships") for record in make_records(domain, 2, "asked")]


def replies(run):
    asked = load(run).ask_many([r["question"] for r in ASKED], [r["context"] for r in ASKED])
    return [(reply.answer, reply.expert, round(reply.score, 4)) for reply in asked]


@pytest.fixture(scope="module")
def single(tmp_path_factory, tiny_model):
    """A run of one domain without a dev file, and its command."""
    folder = tmp_path_factory.mktemp("single")
    job = {"train_file": write_records(folder / "fruit.jsonl", make_records("fruit", 60, 0))}
    job |= {"model_name_or_path": tiny_model, "learning_rate": 1e-2, "mixed_precision": "no"}
    return adapt.adapt(**job, run_dir=folder / "run"), job


def test_the_saved_weights_lie_between_the_start_and_the_trained_ones(tmp_path, tiny_model, tiny_data):
    job = {"data_dir": tiny_data, "model_name_or_path": tiny_model, "num_train_epochs": 1, "learning_rate": 1e-2}
    call(train_qa, **job, output_dir=tmp_path / "default")
    call(train_qa, **job, output_dir=tmp_path / "whole", trained_share=1)
    start, default, whole = map(read_weights, (tiny_model, tmp_path / "default", tmp_path / "whole"))
    for name in start:
        torch.testing.assert_close(default[name], start[name] + 0.6 * (whole[name] - start[name]))
        assert torch.equal(start[name], whole[name]) == ("embeddings" in name)


def test_one_domain_gets_one_model_a_verdict_and_a_report(single):
    result, _ = single
    assert {path.name for path in result.run_dir.iterdir()} == {"generalist", "gate", "results"}
    assert result.verdict == read_json(result.run_dir / "results/verdict.json")
    assert result.verdict["f1"] == pytest.approx(result.scores["f1"])
    assert result.verdict["finding"] == "better" and 0 < result.verdict["interval"][0] < result.verdict["f1_gain"]
    assert "Adapting helped" in result.report.read_text(encoding="utf-8")
    assert load(result.run_dir).ask("what colour is the plum ?", "ripe pear . green juice .").domain == "fruit"


def test_a_run_that_learned_nothing_does_not_claim_a_gain(tmp_path, single, capsys):
    verdict = adapt.adapt(**single[1] | {"learning_rate": 0}, run_dir=tmp_path, num_train_epochs=1).verdict
    assert verdict["finding"] == "unclear"
    assert "cannot tell whether adapting helped" in capsys.readouterr().out


def test_the_interval_holds_the_true_gain_even_for_a_few_documents():
    rng, contexts = np.random.default_rng(0), np.repeat(np.arange(4), 10)
    intervals = [gain_interval(rng.normal(5, 15, 4)[contexts] + rng.normal(0, 30, 40), contexts) for _ in range(400)]
    assert 0.93 < np.mean([low < 5 < high for low, high in intervals]) < 0.99
    assert gain_interval(np.ones(9), ["a", "b", "b"] * 3) is None


def test_held_out_questions_judge_the_run_and_are_then_learned(tmp_path, single):
    result, job = single
    kept = adapt.adapt(**job, run_dir=tmp_path / "kept", keep_held_out=True)
    assert kept.verdict == result.verdict
    final, trial = (read_weights(run / "generalist") for run in (result.run_dir, kept.run_dir))
    assert not any(torch.equal(final[name], trial[name]) for name in final if "lin1.weight" in name)
    second_stage = {"model_name_or_path": kept.run_dir / "generalist", "learn_held_out": True, "trained_share": 1}
    call(train_qa, **job | second_stage, output_dir=tmp_path / "whole")
    for name, whole in read_weights(tmp_path / "whole").items():  # any further, and they undo what the others taught
        torch.testing.assert_close(final[name], trial[name].lerp(whole, 0.2))
    call(run_moe, run_dir=kept.run_dir, train_file=job["train_file"], output_dir=tmp_path / "again")
    with pytest.raises(UserError, match="has learned the questions that were held out"):
        call(run_moe, run_dir=result.run_dir, train_file=job["train_file"], output_dir=tmp_path / "again")
    assert adapt.adapt(**job, run_dir=result.run_dir) == result


def test_learning_the_held_out_questions_keeps_the_fit_and_claims_no_dev_score(tmp_path, single, capsys):
    first_stage, folder = single[0].run_dir / "generalist", tmp_path / "model"
    second_stage = {"model_name_or_path": first_stage, "learn_held_out": True, "keep_best_epoch": True}
    call(train_qa, **single[1] | second_stage, output_dir=folder)
    assert "dev f1" not in capsys.readouterr().out and "f1" not in read_json(folder / "all_results.json")
    before, after = (read_json(each / "config.json")["qa_settings"] for each in (first_stage, folder))
    assert before["calibration"] and after["calibration"] == before["calibration"]
    report.main(["--result_dirs", str(folder), "--output_dir", str(tmp_path)])
    assert "training loss" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_several_domains_still_share_a_trunk_after_learning_what_was_held_out(tmp_path, single):
    files = [write_records(tmp_path / f"{name}.jsonl", make_records(name, 20, 0)) for name in ("fruit", "ships")]
    adapt.adapt(**single[1] | {"train_file": files}, run_dir=tmp_path / "run", num_train_epochs=1)
    mixture = load(tmp_path / "run").mixture
    (trunk,) = {member.network.trunk for member in [*mixture.experts.values(), mixture.gate]}
    assert len(trunk.layers.encoder.transformer.layer) == 2
    assert [bool(expert.settings.learned_contexts) for expert in mixture.experts.values()] == [True] * 3


def test_a_one_domain_run_takes_a_second_and_sends_it_no_gibberish(tmp_path, single):
    result, job = single
    run = shutil.copytree(result.run_dir, tmp_path / "run")
    files = [job["train_file"], write_records(tmp_path / "ships.jsonl", make_records("ships", 60, 0))]
    added = adapt.adapt(**job | {"train_file": files}, run_dir=run)
    assert set(added.scores["per_domain"]) == {"ships"}  # the generalist has learned those of fruit
    assert read_json(run / "results/earlier/all_results.json") == result.scores
    assert adapt.adapt(**job | {"train_file": files}, run_dir=run) == added
    for folder in (result.run_dir, run):
        assert load(folder, routing="soft").ask(ASKED[0]["question"], ASKED[0]["context"]).answer == replies(run)[0][0]
    assert [expert for _, expert, _ in replies(run)] == ["generalist", "generalist", "ships", "ships"]
    unseen = write_records(tmp_path / "tools.jsonl", make_records("tools", 40, 0))
    call(run_moe, run_dir=run, predict_file=unseen, output_dir=tmp_path / "out")
    rows = [row for row in read_jsonl(tmp_path / "out/answers.jsonl") if row["nearest_domain"] == "ships"]
    assert {row["expert"] for row in rows if row["domain"] is None} == {"generalist"}


def test_a_failed_addition_leaves_the_run_working(tmp_path, tiny_run, tiny_data, monkeypatch):
    run, data = shutil.copytree(tiny_run, tmp_path / "run"), shutil.copytree(tiny_data, tmp_path / "data")
    make_data(data, ["digits"], words=list("0123456789"))
    monkeypatch.delattr("qa_utils.train.gate_tasks.window_rows")
    with pytest.raises(NameError):
        call(adapt, data_dir=data, run_dir=run)
    assert replies(run) == replies(tiny_run)


def test_a_retrained_run_is_whole_at_every_moment(tmp_path, tiny_run, tiny_model, monkeypatch):
    run, data = shutil.copytree(tiny_run, tmp_path / "run"), make_data(tmp_path / "data", ["fruit", "ships"], train=8)
    (run / "generalist/notes.txt").write_text("mine")
    moments = []

    def watched(operation):
        def watch(source, target, **kwargs):
            if Path(target).is_relative_to(run) and Path(target).name in ("config.json", ".ready", "assembled"):
                moments.append(shutil.copytree(run, tmp_path / f"moment-{len(moments)}"))
            operation(source, target, **kwargs)

        return watch

    job = {"data_dir": data, "model_name_or_path": tiny_model, "num_train_epochs": 1, "overwrite_output_dir": True}
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", watched(os.replace))
        patch.setattr(os, "rename", watched(os.rename))
        call(adapt, **job, run_dir=run)
    old, new = replies(tiny_run), replies(run)
    seen = [[old, new].index(replies(moment)) for moment in moments]
    assert seen == sorted(seen) and min(seen.count(0), seen.count(1)) > 3
    assert {path.name for path in run.glob("experts/*")} == {"fruit", "ships"}
    for killed in (moments[2], moments[-3]):
        call(adapt, **job, run_dir=killed)
        assert replies(killed) == new and (killed / "generalist/notes.txt").read_text() == "mine"
        assert {path.name for path in killed.iterdir()} == {"generalist", "experts", "gate", "results"}


def test_the_advice_on_removing_a_domain_works(tmp_path, tiny_run, tiny_data):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    job = {"data_dir": tiny_data, "domain": ["fruit", "ships"], "run_dir": run}
    with pytest.raises(UserError, match=r"has experts for tools.*delete their folders"):
        call(adapt, **job)
    shutil.rmtree(run / "experts/tools")
    call(adapt, **job)
    assert load(run).mixture.gate.settings.domains == ["fruit", "ships"]
    assert [reply[0] for reply in replies(run)] == [reply[0] for reply in replies(tiny_run)]


def test_a_read_only_run_is_reported_but_not_changed(tmp_path, tiny_run, tiny_data, monkeypatch):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    access = os.access  # root may write anywhere, so permissions alone would show nothing
    monkeypatch.setattr(
        os, "access", lambda path, mode: access(path, mode) and not (mode & os.W_OK and Path(path).is_relative_to(run))
    )
    before = {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]}
    assert adapt.adapt(data_dir=tiny_data, run_dir=run).verdict == read_json(run / "results/verdict.json")
    with pytest.raises(UserError, match="is read-only, and generalist, "):
        adapt.adapt(data_dir=tiny_data, run_dir=run, seed=1, overwrite_output_dir=True)
    assert {path: path.stat().st_mtime_ns for path in [run, *run.rglob("*")]} == before


def test_an_emptied_record_is_rebuilt(tmp_path, tiny_run, tiny_data):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    (run / "gate/all_results.json").write_text("")
    call(adapt, data_dir=tiny_data, run_dir=run)
    assert read_json(run / "gate/all_results.json")["accuracy"] == 100


def test_a_file_that_is_edited_during_the_job_does_not_change_it(tmp_path, single, monkeypatch):
    result, job = single
    labels = Path(shutil.copy(job["train_file"], tmp_path))
    monkeypatch.setattr(loop, "_step", loop._step)  # so that the next line is undone
    before_call(loop, "_step", 1, lambda: labels.write_text("half saved"))
    assert adapt.adapt(**job | {"train_file": labels}, run_dir=tmp_path / "run").verdict == result.verdict


@pytest.mark.parametrize("keep_held_out", [False, True])
def test_a_job_that_is_stopped_while_it_learns_the_held_out_questions_goes_on(
    tmp_path, single, monkeypatch, keep_held_out
):
    result, job = single
    steps = len(read_json(result.run_dir / "generalist/history.json")["losses"])
    steps += len(read_json(result.run_dir / "gate/history.json")["losses"])
    monkeypatch.setattr(loop, "_step", loop._step)  # so that the next line is undone
    before_call(loop, "_step", steps + 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(TrainingStopped):
        adapt.adapt(**job, run_dir=tmp_path)
    assert (tmp_path / "in_progress/final/generalist").exists()
    assert adapt.adapt(**job, run_dir=tmp_path, keep_held_out=keep_held_out).verdict == result.verdict
    assert (replies(tmp_path) == replies(result.run_dir)) != keep_held_out


def test_no_model_is_replaced_unasked(tmp_path, single, tiny_run):
    result, job = single
    shutil.copytree(tiny_run / "experts/fruit", tmp_path / "run/experts/fruit")
    renamed = shutil.copy(job["train_file"], tmp_path / "fruit_v2.jsonl")
    for changes, message in [
        ({"run_dir": tmp_path / "run"}, "would replace .*experts/fruit"),
        ({"train_file": renamed}, "was trained on fruit, not on fruit_v2"),
        ({"keep_held_out": True}, "learning the held-out questions was True"),
        ({"model_name_or_path": None, "seed": 1, "overwrite_output_dir": True}, "which model it started from"),
    ]:
        with pytest.raises(UserError, match=message):
            adapt.adapt(**job | {"run_dir": result.run_dir} | changes)


def test_a_run_that_goes_on_from_another_is_not_judged_on_what_that_one_learned(tmp_path, single):
    result, job = single
    more = write_records(tmp_path / "fruit.jsonl", make_records("fruit", 100, 0))
    job = job | {"train_file": more, "model_name_or_path": result.run_dir / "generalist", "num_train_epochs": 1}
    adapt.adapt(**job, run_dir=tmp_path / "run")
    first, second = (read_json(run / "results/predictions.json") for run in (result.run_dir, tmp_path / "run"))
    assert second and not first.keys() & second.keys()


def test_a_model_that_only_learned_to_abstain_is_not_recommended():
    examples = [Example(str(at), "?", f"text {at}", ("red",) if at < 8 else ()) for at in range(40)]
    silent, eager = ([Graded(e, None, *score_answer(text, e.answers)) for e in examples] for text in ("", "red"))
    verdict = judge(silent, eager, "start")
    assert (verdict["f1_gain"], verdict["finding"]) == (60, "mixed")
    assert verdict["answerable"] == {"f1": 0, "start_f1": 100}
