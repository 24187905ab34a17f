"""The job and submit scripts on a real two-node Slurm, started on this machine."""

import os
import shutil
import subprocess
import sys
import time

import pytest
from conftest import DOMAINS, REPO, call, flags, make_data, read_json
from launching import PATIENCE, environment, private_network, running

import train_qa
from qa_utils.data.mrqa import FEW_SHOT, IN_DOMAIN

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged"])),
    reason="needs root, and Debian's slurmctld, slurmd, slurm-client and munge",
)

# In its first two starts, the second step lasts until some seconds after a signal.
INTERRUPTED_TRAINER = """
import os, signal, sys, time
from launching import before_call, run_script
from qa_utils.train import loop

def await_signal():
    received, handler = [], signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *args: received.append(handler(*args)))
    print("waiting for a signal")
    while not received:
        time.sleep(0.1)
    time.sleep(3)

if int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 2:
    before_call(loop, "_step", 2, await_signal)
run_script("train_qa", sys.argv[1:])
"""
SHORT_CHAIN = """
source "$REPO/scripts/chain.sh"
stage experts
for domain in duorc race; do
  train "$domain" train_qa.py --model_name_or_path "$start" --data_dir "$data" --domain "$domain"
done
stage dev
score dev both --experts "duorc=$models/duorc" "race=$models/race" --routing uniform
"""


@pytest.fixture(scope="module")
def slurm():
    """Runs a command in the checkout, against the cluster, and returns its output."""
    with private_network() as prefix, running([*prefix, "bash", REPO / "slurm/local_cluster.sh", "cat"]) as cluster:
        greeting = cluster.stdout.readline()
        assert "SLURM_CONF=" in greeting, greeting + cluster.stdout.read()
        shared = {"SLURM_CONF": greeting.split("=")[1].strip(), "PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}

        def command(*words, **variables):
            words = [*prefix, *map(str, words)]
            return subprocess.check_output(words, env=environment(**shared, **variables), cwd=REPO, text=True).strip()

        yield command
        cluster.communicate(timeout=PATIENCE)  # the end of its input stops it


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def test_a_two_node_job_resumes_after_preemption_and_after_its_time_limit(slurm, tiny_model, tiny_data, tmp_path):
    job = {"model_name_or_path": tiny_model, "data_dir": tiny_data, "domain": "fruit", "learning_rate": 3e-3}
    script, log = tmp_path / "trainer.py", tmp_path / "log"
    script.write_text(INTERRUPTED_TRAINER)
    log.touch()
    argv = flags(**job, mixed_precision="no", output_dir=tmp_path / "two nodes")
    submit = ["sbatch", "--parsable", "--nodes=2", "--array=5", f"--output={log}", "slurm/job.sh", script, *argv]
    number = slurm(*submit, PYTHONPATH=f"{REPO}:{REPO / 'tests'}")

    def is_over():
        return not slurm("squeue", "--noheader")

    wait_until(lambda: log.read_text().count("waiting") == 2 or is_over())
    slurm("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: log.read_text().count("waiting") == 4 or is_over())
    slurm("scancel", "--batch", "--signal=USR1", number)  # as Slurm does before the limit
    wait_until(is_over)

    for line in ("DUE TO PREEMPTION", "Resuming at step 2 of 6", "Resuming at step 4 of 6", "Saved epoch"):
        assert line in log.read_text(), log.read_text()
    assert {"JobState=COMPLETED", "Restarts=2", "NumNodes=2"} <= set(slurm("scontrol", "show", "job", number).split())
    call(train_qa, **job, output_dir=tmp_path / "alone")
    two, one = (read_json(tmp_path / name / "history.json") for name in ("two nodes", "alone"))
    assert two["processes"] == 2
    assert two["losses"] == pytest.approx(one["losses"], abs=1e-4)


@pytest.fixture
def submit(slurm, tmp_path):
    def run(**variables):
        data = make_data(tmp_path / "data", FEW_SHOT + IN_DOMAIN, train=4, dev=2, words=DOMAINS["fruit"])
        (tmp_path / "chain.sh").write_text(SHORT_CHAIN)
        lines = slurm("bash", "slurm/submit.sh", tmp_path / "chain.sh", data, tmp_path / "the output", **variables)
        wait_until(lambda: not slurm("squeue", "--noheader"))
        logs = "".join(path.read_text() for path in tmp_path.glob("the output/logs/*"))
        return [line.split(maxsplit=1)[1] for line in lines.splitlines()], logs

    return run


def test_a_chain_runs_as_arrays_of_tasks_and_seeds(submit, tiny_model, tmp_path):
    stages, logs = submit(SEEDS="3 7", MODEL=tiny_model)
    assert stages == ["experts: 2 x 2 jobs", "dev: 1 x 2 jobs"]
    assert logs.count("Saved epoch") == 4, logs
    for seed in (3, 7):
        out = tmp_path / f"the output/seed-{seed}"
        assert {read_json(out / "models" / name / "run.json")["seed"] for name in ("duorc", "race")} == {seed}
        assert read_json(out / "results/dev/both/all_results.json")["questions"] == 6


def test_a_failed_stage_cancels_the_rest(submit, tmp_path):
    _, logs = submit(TRAIN_FLAGS="--num_train_epochs 0")
    assert logs.count("error: --num_train_epochs must be at least 1") == 2
    assert not list(tmp_path.glob("the output/logs/dev-*"))
