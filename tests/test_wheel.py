"""The wheel, installed outside the checkout."""

import json
import shutil
import subprocess
import sys
import tomllib

import pytest
from conftest import REPO, flags, make_model, make_records, read_json, write_records
from launching import environment

from qa_utils.cli import VERSION

COMMANDS = tomllib.loads((REPO / "pyproject.toml").read_text(encoding="utf-8"))["project"]["scripts"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    unwanted = shutil.ignore_patterns(".*", "build", "runs", "tests", "*.egg-info", "__pycache__")
    source, pip = shutil.copytree(REPO, folder / "source", ignore=unwanted), [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, source], check=True)
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--target", folder / "site", wheel], check=True)
    shutil.rmtree(source)
    return folder / "site"


def run_installed(site, folder, command, *arguments):
    program = [sys.executable] if command == "python" else [sys.executable, site / "bin" / command]
    done = subprocess.run(
        [*program, *arguments], cwd=folder, env=environment(PYTHONPATH=site), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_file_of_the_library_is_installed(site):
    def files(root):
        return {path.relative_to(root) for path in root.glob("qa_utils/**/*.*") if path.suffix != ".pyc"}

    assert files(site) == files(REPO)
    assert len(COMMANDS) == len(list(REPO.glob("*.py")))


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_starts(site, tmp_path, command):
    assert run_installed(site, tmp_path, command, "--version") == f"qa-adapt {VERSION}\n"


def test_the_main_job_on_the_sample_then_an_answer_and_a_report(site, tmp_path):
    model = make_model(tmp_path / "model", max_position_embeddings=256)
    job = flags(model_name_or_path=model, run_dir="run", num_train_epochs=1, max_train_samples=6, max_eval_samples=2)
    run_installed(site, tmp_path, "qa-adapt", "--sample", *job)
    assert set(read_json(tmp_path / "run/results/all_results.json")["per_domain"]) == {"leases", "recipes", "tickets"}
    printed = run_installed(site, tmp_path, "qa-answer", *flags(run_dir="run", question="what ?", context="red"))
    assert json.loads(printed)["answer"] == "red"
    run_installed(site, tmp_path, "qa-report", *flags(result_dirs="run", output_dir="report"))
    assert "leases" in (tmp_path / "report/report.html").read_text(encoding="utf-8")


def test_the_python_call_trains_off_the_main_thread(site, tmp_path, tiny_model):
    write_records(tmp_path / "-fruit.jsonl", make_records("fruit", 40, 0))  # a name that looks like a flag
    program = f"""
from concurrent.futures import ThreadPoolExecutor
from qa_adapt.adapt import adapt
from qa_utils import load

job = dict(train_file="-fruit.jsonl", run_dir="run", model_name_or_path={tiny_model!r}, learning_rate=1e-2)
result = ThreadPoolExecutor().submit(adapt, **job).result()
print(result.scores["f1"] > 70, load("run").ask("what colour is the plum ?", "ripe pear . green juice .").answer)
"""
    assert run_installed(site, tmp_path, "python", "-c", program).splitlines()[-1] == "True green"
