"""The examples of docs/deployment.md, run as they stand, and what that page promises of `load`."""

import json
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict

import pytest
import requests
from conftest import DOMAINS, REPO, make_records, read_jsonl, write_records
from launching import PATIENCE, environment, private_network, running
from local_hub import local_hub

import run_moe
from qa_utils import load

PAGE = (REPO / "docs/deployment.md").read_text(encoding="utf-8")
QUESTION, CONTEXT = "Who pays?", "The Tenant pays."
RECORDS = [record for domain in DOMAINS for record in make_records(domain, 7, "new")]


def example(holding):
    (block,) = (code for code in re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL) if holding in code)
    return block


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return str(unused.getsockname()[1])


def run_python(code, **variables):
    ended = subprocess.run([sys.executable, "-c", code], env=environment(**variables), capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout + ended.stderr


@pytest.fixture(autouse=True)
def workplace(tiny_run, tmp_path, monkeypatch):
    """A working directory with a copy of a run, and the files of the checkout that the examples name."""
    shutil.copytree(tiny_run, tmp_path / "runs/mine")
    for name in ("run_moe.py", "accelerate_configs"):
        (tmp_path / name).symlink_to(REPO / name)
    monkeypatch.chdir(tmp_path)


def test_a_copied_run_loads_and_answers_without_a_word_or_a_request(tmp_path):
    with local_hub(tmp_path / "hf") as hub:
        code = f"from qa_utils import load; assert load('runs/mine').ask({QUESTION!r}, {CONTEXT!r}).answer"
        assert run_python(code, **hub.variables) == ""
        assert not hub.requests


def test_threads_get_the_answers_that_one_does():
    def ask(model, record):
        return model.ask(record["question"], record["context"])

    alone, shared = load("runs/mine"), load("runs/mine")  # the second meets its first questions all at once
    expected = [ask(alone, record) for record in RECORDS]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(lambda record: ask(shared, record), RECORDS * 8)) == expected * 8
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_web_endpoint(tmp_path):
    (tmp_path / "serve.py").write_text(example("FastAPI()"))
    port = free_port()
    serve, curl = example("uvicorn").replace("8000", port).splitlines()
    with running(serve.split()) as server:
        assert any("Uvicorn running" in line for line in server.stdout)
        reply = json.loads(subprocess.check_output(curl, shell=True, env=environment(no_proxy="127.0.0.1")))
        refusal = requests.post(f"http://127.0.0.1:{port}/ask", json={"question": " ", "context": CONTEXT})
    expected = load("runs/mine").ask(QUESTION, CONTEXT)
    assert reply.keys() == asdict(expected).keys()
    assert (reply["answer"], reply["score"]) == (expected.answer, pytest.approx(expected.score, abs=1e-4))
    assert refusal.status_code == 400 and "is empty" in refusal.json()["detail"]


def test_the_round_trip_through_the_hub(tmp_path):
    with local_hub(tmp_path / "hf") as hub:
        printed = run_python(example("push_to_hub"), **hub.variables)
        assert hub.repositories["user/name"].private
    assert printed == load("runs/mine").ask(QUESTION, CONTEXT).answer + "\n"


@pytest.mark.parametrize(("config", "nodes"), [("multi_gpu", 1), ("multi_node", 2)])
def test_the_batch_job(tmp_path, config, nodes):
    questions = write_records(tmp_path / "questions.jsonl", RECORDS)
    run_moe.main(["--run_dir", "runs/mine", "--predict_file", questions, "--output_dir", "alone"])
    command = example(f"{config}.yaml").replace("launch", f"launch --main_process_port {free_port()}")
    with private_network() as prefix, ExitStack() as stack:
        launches = (running([*prefix, "bash", "-c", command], NODE=n, FIRST_HOST="127.0.0.1") for n in range(nodes))
        jobs = [stack.enter_context(launch) for launch in launches]
        log = "".join(job.communicate(timeout=PATIENCE)[0] for job in jobs)
    assert not any(job.returncode for job in jobs), log  # a script fails if it gets fewer processes than were asked for
    assert log.count(f"Wrote {len(RECORDS)} answers") == 1
    shared, alone = (read_jsonl(tmp_path / folder / "answers.jsonl") for folder in ("answers", "alone"))
    assert [(each["id"], each["answer"]) for each in shared] == [(each["id"], each["answer"]) for each in alone]
