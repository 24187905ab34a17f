"""Both reproduction chains, at the reduced setting on a tiny model. The tests of a chain share its output folder."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from conftest import DOMAINS, REPO, make_model, make_records, read_json, read_jsonl, write_records
from test_augment import nltk_data  # noqa: F401 (a fixture)

from qa_utils.report import published

FEW_SHOT = ["duorc", "race", "relation_extraction"]
IN_DOMAIN = ["squad", "newsqa", "nat_questions"]
WORDS = dict(zip(FEW_SHOT + IN_DOMAIN, [*DOMAINS.values()] * 2, strict=True))
SPARE_SENTENCE = " A big car took the long road."  # holds no answer, and each augmentation can change it


@pytest.fixture(scope="module")
def environment(tmp_path_factory, nltk_data):  # noqa: F811
    """The chains' variables. Their scripts start in a warm server, since a hundred imports of PyTorch take minutes."""
    root = tmp_path_factory.mktemp("chains")
    own = ("SEED", "STAGE", "TASK", "LIST", "TRAIN_FLAGS", "AUGMENT_FLAGS")
    variables = {name: value for name, value in os.environ.items() if name not in own} | {
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "NLTK_DATA": str(nltk_data),
        "PYTHONPATH": str(REPO),
        "PYTHON": sys.executable,
        "LAUNCH": str(root / "launch"),
    }
    with tempfile.TemporaryDirectory() as short:  # a socket's path has a low limit
        command = [str(REPO / "tests/warm_python.py"), f"{short}/socket"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, *command], env=variables, **pipes) as server:
            (root / "launch").write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", *command])} "$@"\n')
            (root / "launch").chmod(0o755)
            models = {"MODEL": make_model(root / "qa"), "ICL_FLAGS": f"--mlm_head {root / 'mlm'}"}
            make_model(root / "mlm", head="MaskedLM")
            assert server.stdout.readline() == b"ready\n"
            yield variables | models


class Chain:
    def __init__(self, name, root, environment):
        self.script, self.environment = REPO / f"scripts/reproduce_{name}.sh", environment
        self.data, self.out = root / "the data", root / "the output"
        for domain in WORDS:
            self.write("train", domain, 8)
            self.write("dev", domain, 4)

    def write(self, split, domain, count):
        records = make_records(domain, count, split, WORDS[domain])
        records = [record | {"context": record["context"] + SPARE_SENTENCE} for record in records]
        write_records(self.data / split / f"{domain}.jsonl", records)

    def start(self, cwd=REPO, **variables):
        command = ["bash", self.script, self.data, self.out, "--reduced"]
        return subprocess.run(command, env=self.environment | variables, cwd=cwd, capture_output=True, text=True)

    def run(self, **variables):
        """The tasks that ran, in order."""
        self.last = self.start(**variables)
        assert self.last.returncode == 0, self.last.stdout[-1000:] + self.last.stderr[-3000:]
        return re.findall(r"^== (\S+)$", self.last.stdout, re.MULTILINE)

    def answers(self, row):
        return read_jsonl(self.out / "results/dev" / row / "answers.jsonl")

    def settings(self, model):
        return read_json(self.out / "models" / model / "run.json")

    def scores(self, split, row):
        return "{exact_match:.2f} / {f1:.2f}".format(
            **read_json(self.out / "results" / split / row / "all_results.json")
        )

    def table(self, title):
        text = (self.out / "report.md").read_text(encoding="utf-8").split(f"### {title}")[1].split("\n\n")[1]
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:]]
        return {label: cells for label, *cells in rows}

    def change_times(self):
        return {path: path.stat().st_mtime_ns for path in self.out.glob("*/**/*") if path.is_file()}


@pytest.fixture(scope="module")
def routed(tmp_path_factory, environment):
    """At a rate at which a tiny model learns, and without test files."""
    chain = Chain("routed", tmp_path_factory.mktemp("routed"), environment | {"TRAIN_FLAGS": "--learning_rate 1e-2"})
    chain.first_tasks, chain.first = chain.run(), chain.last
    return chain


@pytest.fixture(scope="module")
def blended(tmp_path_factory, environment):
    chain = Chain("blended", tmp_path_factory.mktemp("blended"), environment)
    chain.first_tasks = chain.run()
    return chain


def test_routed_chain_fills_the_three_tables(routed):
    overall = routed.table("First report, Table 2")
    assert overall.pop("Untuned model, our decoder")[0] == routed.scores("dev", "untuned")
    assert overall == {
        label: [routed.scores("dev", row), dev, "not run", test] for row, (label, dev, test) in published.ROUTED.items()
    }
    by_domain = routed.table("First report, Table 3")
    assert len(by_domain) == 17 and not any("not run" in cells for cells in by_domain.values())
    assert by_domain["RACE expert (SR)"][4:6] == [routed.scores("dev", "expert_race_sr"), "18.75 / 37.55"]
    accuracy = read_json(routed.out / "results/dev/moe/all_results.json")["gate"]["accuracy"]
    assert routed.table("First report, Table 4") == {
        "Domain classifier": [f"{accuracy:.2f}", "98.43", "not run", "99.45"]
    }
    assert "Scores by domain" not in (routed.out / "report.md").read_text(encoding="utf-8")  # no result is left over
    assert "Confusion matrix" in (routed.out / "report.html").read_text(encoding="utf-8")


def test_routed_rows_route_and_shorten_as_named(routed):
    for row in ("moe", "moe_rol", "moe_rs_rol", "moe_sr_rol"):
        assert all(answer["expert"] == answer["domain"] in FEW_SHOT for answer in routed.answers(row))
    for answer in routed.answers("moe_generalist_rol"):
        assert answer["expert"] == (answer["domain"] if answer["gate_confidence"] >= 0.95 else "generalist")
    assert {answer["expert"] for answer in routed.answers("baseline")} == {"generalist"}
    assert [answer["id"] for answer in routed.answers("expert_race")] == [f"race-dev-{n}" for n in range(4)]

    def longest(row):
        return max(len(span["answer"].split()) for answer in routed.answers(row) for span in answer["n_best"])

    assert max(map(longest, ["rol", "moe_rol", "expert_duorc_rol"])) <= 9 < longest("untuned")


def test_routed_rows_use_their_own_models(routed):
    rows = [task.removeprefix("results/dev/") for task in routed.first_tasks if task.startswith("results/")]
    lines = re.findall("^Answering with .*", routed.first.stderr, re.MULTILINE)
    models = {row: re.findall(r"/models/([\w/]+)\)", line) for row, line in zip(rows, lines, strict=True)}
    assert models["bt"] == ["back_translation/generalist"] and models["icl_sr"] == ["synonym/icl"]
    assert models["moe_rs_rol"] == [f"swap/experts/{domain}" for domain in FEW_SHOT]
    assert models["moe_generalist_rol"] == ["plain/generalist", *models["moe"]]
    assert read_json(routed.out / "models/plain/icl/config.json")["qa_settings"]["prompt"]["readout"] == "positions"
    assert routed.settings("gate")["gate_type"] == "classifier"


@pytest.mark.parametrize("name", ["routed", "blended"])
def test_every_model_has_the_reports_recipe(name, request):
    chain = request.getfixturevalue(name)
    records = [read_json(path) for path in chain.out.glob("models/**/run.json")]
    assert len(records) == sum(task.startswith("models/") for task in chain.first_tasks)
    for record in records:
        assert record["freeze_layers"] == 2 and record.get("loss") in (None, "window_loss", "label_word_loss")
        assert record["trained_share"] is None and record["keep_last_epoch"] is None  # no averaging; the best epoch


@pytest.mark.parametrize("name", ["routed", "blended"])
def test_the_full_setting_spells_out_distilbert_and_exact_answers(name, tmp_path, environment):
    chain = Chain(name, tmp_path, environment)
    commands = []
    for stage in ("in_domain", "experts", "dev"):
        variables = environment | {"MODEL": "", "LAUNCH": "echo", "STAGE": stage}
        printed = subprocess.check_output(["bash", chain.script, chain.data, chain.out], env=variables, text=True)
        commands += [f"{line} " for line in printed.splitlines() if not line.startswith("==")]
    answering = [command for command in commands if "run_moe.py" in command]
    training = [command for command in commands if command not in answering]
    assert answering and all(" --exact " in command for command in answering)
    assert training
    for command in training:
        assert " --model_name_or_path distilbert/distilbert-base-uncased " in command
        assert " --trained_share 1 --keep_best_epoch " in command
        assert re.findall(r"--freeze_layers (\d+)", command)[-1] == "0"


def test_augmentation_changes_the_training_data_alone(routed):
    variants = [routed.settings(f"{name}/generalist") for name in ("plain", "swap", "synonym", "back_translation")]
    assert len({settings["training data"] for settings in variants}) == 4
    assert len({(settings["dev data"], settings["starting weights"]) for settings in variants}) == 1
    files = sorted(routed.out.glob("augmented/*/*.jsonl"))
    assert [len(read_jsonl(file)) > 8 for file in files] == [True] * 9


def test_blended_chain_fills_its_table(blended):
    table = blended.table("Second report")
    assert table["Untuned model, our decoder"][0] == blended.scores("dev", "untuned")
    for row, (label, dev, _) in published.BLENDED.items():
        assert table[label][:2] == [blended.scores("dev", row), dev]
        assert re.fullmatch(r"\d+m \d\ds", table[label][4])
    assert "First report" not in (blended.out / "report.md").read_text(encoding="utf-8")


def test_mlp_gate_weighs_four_experts_and_is_tuned_from_the_pretrained_one(blended):
    assert blended.settings("default/gate")["domains"] == sorted(["generalist", *IN_DOMAIN])
    assert f"starting from {blended.out}/models/default/pretrained_gate" in blended.last.stdout
    assert {answer["gate_confidence"] for answer in blended.answers("equal_weights")} == {None}
    assert all(0.25 < answer["gate_confidence"] < 1 for answer in blended.answers("mlp"))  # a new gate gives 0.25
    assert [each["score"] for each in blended.answers("equal_weights")] != [
        each["score"] for each in blended.answers("single")
    ]


@pytest.mark.parametrize("name", ["routed", "blended"])
def test_a_second_run_skips_everything(name, request, tmp_path):
    chain = request.getfixturevalue(name)
    before = chain.change_times()
    assert chain.run(cwd=tmp_path) == []
    assert chain.change_times() == before
    assert re.findall(r"== (\S+) is up to date", chain.last.stdout) == chain.first_tasks


def test_the_grids_best_trains_the_tuned_system(blended):
    grid = {path.name: blended.settings(f"grid/{path.name}") for path in (blended.out / "models/grid").iterdir()}
    assert {(each["learning_rate"], each["batch"], each["num_train_epochs"]) for each in grid.values()} == {
        (rate, batch, 1) for rate in (2e-5, 3e-5, 4e-5) for batch in (8, 12, 16)
    }
    # These rates hardly move a tiny model, so the test appoints the winner.
    winner = blended.out / "models/grid/4e-5-12/all_results.json"
    winner.write_text(json.dumps(read_json(winner) | {"f1": 101.0}))
    stamp = blended.out / "stamps/models/default/generalist"
    stamp.write_text("stale " + stamp.read_text().splitlines()[0] + "\n4000 seconds\n")
    experts = ["generalist", *(f"experts/{domain}" for domain in IN_DOMAIN)]
    tuned = [f"models/tuned/{part}" for part in (*experts, "pretrained_gate", "gate")]
    assert blended.run() == ["models/default/generalist", "models/grid/4e-5-12", *tuned, "results/dev/mlp_tuned"]
    for part in experts:
        assert [blended.settings(f"tuned/{part}")[key] for key in ("learning_rate", "batch")] == [4e-5, 12]
        assert [blended.settings(f"default/{part}")[key] for key in ("learning_rate", "batch")] == [3e-5, 16]
    assert blended.table("Second report")["Baseline"][4] == "1h 06m"  # the trainer had nothing to do


def test_a_changed_file_redoes_what_depends_on_it(blended):
    blended.write("train", "race", 9)
    assert blended.run() == ["models/default/gate", "models/tuned/gate", "results/dev/mlp", "results/dev/mlp_tuned"]


def test_test_files_are_scored_once_and_change_nothing_else(blended):
    assert {cells[2] for cells in blended.table("Second report").values()} == {"not run"}
    for domain in FEW_SHOT:
        blended.write("test", domain, 2)
    assert blended.run() == [f"results/test/{row}" for row in ("untuned", *published.BLENDED)]
    for row, (label, _, test) in published.BLENDED.items():
        assert blended.table("Second report")[label][2:4] == [blended.scores("test", row), test]
    assert read_json(blended.out / "results/test/mlp/predictions.json").keys() == {
        f"{domain}-test-{number}" for domain in FEW_SHOT for number in range(2)
    }


def test_test_scores_go_with_the_models_that_made_them(blended):
    for path in Path(blended.data).glob("test/*"):
        path.unlink()
    blended.write("train", "race", 7)
    assert "models/default/gate" in blended.run()
    assert {cells[2] for cells in blended.table("Second report").values()} == {"not run"}


def test_a_changed_setting_redoes_what_depends_on_it(routed):
    augmented = [task for task in routed.first_tasks if task.startswith("augmented/")]
    redone = routed.run(AUGMENT_FLAGS="--min_entailment 0.9")  # drops every round trip; the other methods repeat
    assert redone == [*augmented, "models/back_translation/generalist", "results/dev/bt"]


def test_one_task_runs_alone(routed):
    for domain in FEW_SHOT:
        routed.write("test", domain, 2)
    listed = [line.split() for line in routed.start(LIST="1").stdout.splitlines()]
    tests = [task for stage, task in listed if stage == "test"]
    assert tests == [f"results/test/{row}" for row in ("untuned", *published.ROUTED)]
    assert [task for _, task in listed] == [*routed.first_tasks, *tests, "report"]
    assert routed.run(STAGE="test", TASK=str(tests.index("results/test/moe"))) == ["results/test/moe"]
    assert routed.run(STAGE="report") == []
    overall = routed.table("First report, Table 2")
    assert (overall["Mixture of experts"][2], overall["Baseline"][2]) == (routed.scores("test", "moe"), "not run")
    assert routed.table("First report, Table 4")["Domain classifier"][2] != "not run"


def test_a_failed_task_stops_the_chain_and_leaves_no_stamp(tmp_path, environment):
    chain = Chain("blended", tmp_path, environment)
    ended = chain.start(TRAIN_FLAGS="--num_train_epochs 0")
    assert ended.returncode == 1 and "--num_train_epochs must be at least 1" in ended.stderr
    assert ended.stdout == "== models/default/generalist\n" and not Path(chain.out, "stamps").exists()
