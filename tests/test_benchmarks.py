"""The contenders of the speed benchmark do the same job."""

from pathlib import Path

import pytest
from conftest import call, flags, make_data, read_json, read_jsonl

import run_moe
import train_qa
from benchmarks import growth, harness, speed, stock
from qa_utils import load
from qa_utils.errors import UserError


def stock_answers(folder, data, job, models, **options):
    stock.main(flags(job=job, models=models, data_dir=data, output_dir=folder, max_seq_length=64, **options))
    return read_json(folder / "predictions.json")


@pytest.mark.parametrize("options", [{}, {"tuned": True}])
def test_stock_transformers_gives_our_answers(tmp_path, tiny_run, tiny_data, options):
    models = [tiny_run / "generalist", tiny_run / "experts/fruit"]
    blend = {"generalist": models[0], "experts": f"fruit={models[1]}", "routing": "uniform", "max_answer_length": 30}
    call(run_moe, **blend, length_prior=0, data_dir=tiny_data, output_dir=tmp_path / "ours")
    ours = read_json(tmp_path / "ours/predictions.json")
    assert stock_answers(tmp_path, tiny_data, "blend", models, **options) == ours


@pytest.mark.parametrize("options", [{}, {"tuned": True}])
def test_stock_adaptation_trains_every_model(tmp_path, tiny_run, tiny_data, options):
    answers = stock_answers(tmp_path, tiny_data, "adapt", tiny_run / "generalist", **options)
    trained = {path.parent.name: path.read_bytes() for path in tmp_path.rglob("model.safetensors")}
    assert set(trained) == {"generalist", "fruit", "ships", "tools", "gate"}
    assert len(set(trained.values())) == 5
    ours = read_json(tiny_run / "results/predictions.json")
    assert sum(answers[key] == text for key, text in ours.items()) >= 18


def test_stock_transformers_abstains_where_we_do(tmp_path, tiny_model):
    data, model = make_data(tmp_path / "data", ["fruit"], train=60, dev=30, unanswerable=0.4), tmp_path / "model"
    call(train_qa, data_dir=data, model_name_or_path=tiny_model, output_dir=model, learning_rate=1e-2)
    ours = load(model, null_score_diff_threshold=0, max_answer_length=30, length_prior=0, mixed_precision="no")
    records = read_jsonl(tmp_path / "data/dev/fruit.jsonl")
    texts = [ours.ask(record["question"], record["context"]).answer for record in records]
    assert 0 < texts.count("") < len(texts)
    assert list(stock_answers(tmp_path, data, "blend", model, abstains=True).values()) == texts


def test_the_table_has_a_row_for_each_contender(tiny_model, tiny_data, capsys):
    job = {"work": "pipeline", "pipeline_questions": 60, "repeats": 1, "batch_tokens": 512, "max_seq_length": 64}
    speed.main(flags(data_dir=tiny_data, model_name_or_path=tiny_model, **job))
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if "pipeline" in line]
    assert [row[1] for row in rows] == ["plain", "ours"]
    assert float(rows[1][-1].rstrip("%")) > 90  # every window gets the same logits, so a few answers tie


def test_ratios_come_from_medians():
    def runs(*pairs):
        return [(harness.Timing(start, 1, {}), harness.Timing(whole, 2, {"a": str(start)})) for start, whole in pairs]

    plain, ours = speed.rows("single", {"plain": runs((2, 18), (2, 99), (2, 14)), "ours": runs((4, 6), (4, 6), (4, 6))})
    assert plain == ["single", "plain", "18.0", "2.0", "16.0", "3.00x", "8.00x", "2.00", "100.0%"]
    assert ours[-1] == "0.0%"
    _, compiled, _ = speed.rows(
        "single", {"plain": runs((2, 18)), "tuned compile": runs((35, 36)), "ours": runs((4, 6))}
    )
    assert compiled[2:7] == ["36.0", "–", "–", "6.00x", "–"]


def test_data_folders_hold_every_domain_and_never_fewer_questions_than_asked(tmp_path):
    make_data(tmp_path / "source", ["newsqa", "reviews"], words=["pear"])
    folders = harness.DataFolders(tmp_path / "source", tmp_path)
    assert [len(read_jsonl(path)) for path in folders(1, 50, repeat=True).glob("dev/*")] == [50, 50]
    with pytest.raises(UserError, match="newsqa has 8 usable dev questions, not 9"):
        folders(1, 9)


def test_growth_answers_as_many_questions_as_it_names(tmp_path, tiny_model, tiny_data):
    timing = growth.measure("answer", 9, tiny_model, harness.DataFolders(Path(tiny_data), tmp_path))
    assert len(timing.answers) == 9 and timing.gigabytes > 0.1
