"""The contenders of the speed benchmark do the same job."""

from pathlib import Path

import pytest
from conftest import call, flags, make_data, make_model, make_records, read_json, read_jsonl, write_records
from safetensors.numpy import load_file

import run_moe
import train_qa
from benchmarks import domains, growth, harness, long_documents, speed, stock, stock_job
from qa_utils import load
from qa_utils.errors import UserError


def stock_answers(folder, data, job, model, **options):
    where = {"model_name_or_path": model, "data_dir": data, "output_dir": folder}
    stock_job.main(flags(job=job, **where, max_seq_length=64, **options))
    return read_json(folder / "predictions.json")


@pytest.mark.parametrize("engine", ["plain", "tuned"])
def test_stock_transformers_gives_our_answers(tmp_path, tiny_run, tiny_data, engine):
    model = tiny_run / "generalist"
    call(run_moe, generalist=model, exact=True, **harness.STOCK_DECODING, data_dir=tiny_data, output_dir=tmp_path / "a")
    ours = read_json(tmp_path / "a/predictions.json")
    assert stock_answers(tmp_path, tiny_data, "answer", model, engine=engine) == ours


def test_stock_adaptation_to_one_domain_trains_all_of_one_roberta_but_its_embeddings(tmp_path):
    start = make_model(tmp_path / "start", "roberta", max_position_embeddings=66)
    answers = stock_answers(tmp_path / "run", make_data(tmp_path / "data", ["fruit"], train=8), "adapt", start)
    (trained,) = (tmp_path / "run").rglob("model.safetensors")
    before, after = load_file(f"{start}/model.safetensors"), load_file(trained)
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert len(answers) == 8 and not any("embeddings" in name for name in changed)
    assert {f"roberta.encoder.layer.{at}.output.dense.weight" for at in range(3)} <= changed


@pytest.mark.parametrize("engine", ["plain", "tuned"])
def test_stock_adaptation_trains_every_model(tmp_path, tiny_run, tiny_data, engine):
    answers = stock_answers(tmp_path, tiny_data, "adapt", tiny_run / "generalist", engine=engine)
    trained = {path.parent.name: path.read_bytes() for path in tmp_path.rglob("model.safetensors")}
    assert set(trained) == {"generalist", "fruit", "ships", "tools", "gate"}
    assert len(set(trained.values())) == 5
    ours = read_json(tiny_run / "results/predictions.json")
    assert sum(answers[key] == text for key, text in ours.items()) >= 18


def test_stock_transformers_abstains_where_we_do(tmp_path, tiny_model):
    data, model = make_data(tmp_path / "data", ["fruit"], train=60, dev=30, unanswerable=0.4), tmp_path / "model"
    call(train_qa, data_dir=data, model_name_or_path=tiny_model, output_dir=model, learning_rate=1e-2)
    ours = load(
        model, exact=True, null_score_diff_threshold=0, max_answer_length=30, length_prior=0, mixed_precision="no"
    )
    records = read_jsonl(tmp_path / "data/dev/fruit.jsonl")
    texts = [ours.ask(record["question"], record["context"]).answer for record in records]
    assert 0 < texts.count("") < len(texts)
    theirs = stock.Stock(str(model), stock.Settings(engine="plain", max_seq_length=64, abstains=True))
    assert theirs.answer(records) == texts


def table(capsys, **options):
    speed.main(flags(**options, repeats=1, max_seq_length=64))
    lines = capsys.readouterr().out.splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith(f"| {options['work']} ")]
    return {row[1]: dict(zip(speed.COLUMNS, row, strict=True)) for row in rows}


def test_the_table_has_a_row_for_each_contender(tiny_model, tiny_data, capsys):
    rows = table(capsys, work="pipeline", data_dir=tiny_data, model_name_or_path=tiny_model, pipeline_questions=60)
    assert list(rows) == ["plain", "ours"]
    assert float(rows["ours"]["same"].rstrip("%")) > 90  # every window gets the same logits, so a few answers tie


def test_an_existing_run_answers_with_f1_beside_its_speed(tiny_run, tiny_data, capsys):
    contenders = ["routed", "ask"]
    rows = table(
        capsys, work="answer", data_dir=tiny_data, run_dir=tiny_run, contenders=contenders, predict_questions=8
    )
    assert list(rows) == contenders and all(float(row["F1"]) > 70 for row in rows.values())


def test_speeds_come_from_medians():
    def runs(*pairs):
        return [(harness.Timing(start, 1, {}), harness.Timing(whole, 2, {"a": str(start)})) for start, whole in pairs]

    timings = {"compile": runs((35, 36)), "tuned": runs((2, 18), (2, 99), (2, 14)), "ours": runs((4, 6), (4, 6))}
    compiled, tuned, ours = speed.rows("answer", timings, {"a": ["4"]})
    assert tuned == ["answer", "tuned", "18.0", "2.0", "16.0", "1.00x", "1.00x", "2.00", "0.0", "100%"]
    assert ours[5:] == ["3.00x", "8.00x", "2.00", "100.0", "0%"]
    assert compiled[2:7] == ["36.0", "–", "–", "0.50x", "–"]


def test_data_folders_hold_every_domain_and_never_fewer_questions_than_asked(tmp_path):
    make_data(tmp_path / "source", ["newsqa", "reviews"], words=["pear"])
    folders = harness.DataFolders(tmp_path / "source", tmp_path)
    assert [len(read_jsonl(path)) for path in folders(1, 50, repeat=True).glob("dev/*")] == [50, 50]
    with pytest.raises(UserError, match="newsqa has 8 usable dev questions, not 9"):
        folders(1, 9)


def test_growth_answers_as_many_questions_as_it_names(tmp_path, tiny_model, tiny_data):
    timing = growth.measure("answer", 9, tiny_model, harness.DataFolders(Path(tiny_data), tmp_path))
    assert len(timing.answers) == 9 and timing.gigabytes > 0.1


def test_a_domains_gain_is_scored_on_other_contexts_than_its_labels(tmp_path, tiny_model, capsys):
    write_records(tmp_path / "fruit.jsonl", make_records("fruit", 70, 0))
    job = {
        "data_dir": tmp_path,
        "files": "fruit.jsonl",
        "model_name_or_path": tiny_model,
        "output_dir": tmp_path / "out",
    }
    domains.main([*flags(**job, labels=40, questions=25), "--recipe=--learning_rate 1e-2"])
    row = dict(zip(domains.HEADER, capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | "), strict=True))
    untuned, adapted = (float(row[name].split()[-1]) for name in ("untuned", "adapted"))
    assert row["questions"] == "25" and adapted > untuned + 30
    assert float(row["F1 gain (95%)"].split()[0]) == pytest.approx(adapted - untuned, abs=0.11)
    train, scored = (read_jsonl(tmp_path / "out/fruit" / split / "fruit.jsonl") for split in ("train", "scored"))
    assert {record["context"] for record in train}.isdisjoint(record["context"] for record in scored)


def test_long_documents_scores_both_sides_on_the_same_questions(tmp_path, tiny_run, capsys):
    write_records(tmp_path / "long.jsonl", [r for r in make_records("fruit", 30, 0) if len(r["context"]) < 120][:12])
    long_documents.main(flags(data_dir=tmp_path, labels="long.jsonl", model=tiny_run, stock_every=2))
    ours, theirs = capsys.readouterr().out.splitlines()
    assert ours.startswith("ours: 6 questions") and theirs.startswith("stock: 6 questions")
    assert ours.endswith("F1 100.0") and theirs.endswith("F1 100.0")
