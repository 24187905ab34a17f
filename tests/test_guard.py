"""The gate's guard against unseen domains."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import DOMAINS, call, flags, make_data, make_records, make_tokenizer, write_records

import adapt
from benchmarks import unseen_domains
from qa_utils import load
from qa_utils.data.examples import Example
from qa_utils.data.windows import Windower
from qa_utils.model.general_texts import general_windows
from qa_utils.model.novelty import NoveltyDetector
from qa_utils.train.guard import fit_detectors, neighbour_folds, resized_copies


def known_share(detector, features, tokens=100, characters=500):
    counts = [torch.full([len(features)], count) for count in (tokens, characters)]
    return detector.is_familiar(features, *counts).float().mean()


def test_a_detector_keeps_new_contexts_though_its_own_questions_cluster():
    torch.manual_seed(0)
    contexts = torch.arange(20).repeat_interleave(10)
    features = torch.randn(20, 300)[contexts] + 0.1 * torch.randn(200, 300)
    general = torch.randn(100, 300) + torch.randn(300)
    detector = NoveltyDetector.fit(features, torch.full([200], 100), contexts % 8, general)
    assert known_share(detector, torch.randn(500, 300)) > 0.85
    assert known_share(detector, torch.randn(500, 300) + 2) == 0


def test_a_domain_as_broad_as_general_text_keeps_most_of_its_own():
    torch.manual_seed(0)
    features, general = torch.randn(2, 100, 300)
    detector = NoveltyDetector.fit(features, torch.full([100], 100), torch.arange(100) % 8, general)
    assert known_share(detector, torch.randn(500, 300)) > 0.7


@pytest.mark.parametrize("tokens", [20, 80, 320])
def test_each_length_has_its_own_limit(tokens):
    torch.manual_seed(0)

    def windows(counts):  # a mean over fewer tokens is noisier
        return torch.randn(len(counts), 300) * 10 / counts[:, None].sqrt()

    counts, asked = torch.tensor([20, 40, 80, 160, 320] * 24), torch.full([500], tokens)
    detector = NoveltyDetector.fit(windows(counts), counts, torch.arange(120) % 8, torch.randn(100, 300) + 5)
    assert known_share(detector, windows(asked), tokens) > 0.9
    assert known_share(detector, windows(asked) + 3, tokens) == 0


def test_stored_detectors_keep_their_own_measure():
    shape = {"mean": torch.zeros(3, 1, 1), "directions": torch.zeros(3, 1, 1), "centre": torch.zeros(3, 1, 1)}
    first = shape | {"weights": torch.ones(6), "limit": torch.tensor(1.0)}
    later = first | {"length": torch.tensor([np.log(500), 0.25], dtype=torch.float32)}
    near, far = torch.ones(1, 3), torch.full([1, 3], 2.0)
    assert [known_share(NoveltyDetector(first), rows, characters=5000) for rows in (near, far)] == [1, 0]
    assert [known_share(NoveltyDetector(later), near, characters=count) for count in (500, 5000)] == [1, 0]


@pytest.mark.parametrize("max_seq_length", [24, 384])
def test_copies_fit_a_window_and_stay_in_their_fold(max_seq_length):
    windower = Windower(make_tokenizer(), max_seq_length, 4)
    words = [*DOMAINS["fruit"], *DOMAINS["ships"]]
    questions = windower([Example(word, "what ?", f"{word} " * 200) for word in words])
    windows, folds = [question.windows[0] for question in questions], neighbour_folds(words)
    assert folds == sorted([*range(8)] * 2)
    fold_of = {window.input_ids[window.context_start]: fold for window, fold in zip(windows, folds, strict=True)}
    copies, copy_folds = resized_copies(windows, words, folds, windower)
    for copy, fold in zip(copies, copy_folds, strict=True):
        assert {fold_of[token] for token in copy.input_ids[copy.context]} == {fold}
    for made in (copies, general_windows(windower, 1) + general_windows(windower, 1 / 16)):
        assert max(map(len, made)) == max_seq_length
        assert min(window.context_length for window in made) == round(max_seq_length / 16)


def test_the_guard_of_a_large_sheet_knows_each_of_its_questions():
    class Cells(SimpleNamespace):
        def __getitem__(self, item):
            return general_windows(windower, 1)[:1]

    def features(questions):
        return kinds[questions] + 0.1 * torch.randn(len(questions), 90)

    torch.manual_seed(0)
    windower, kinds, questions = Windower(make_tokenizer(), 24, 4), torch.randn(10, 90), torch.arange(300) % 10
    cells = Cells(domains=["sheet"] * 300, contexts=[str(cell // 10) for cell in range(300)])

    def encode(windows):  # general text, or copies of the first question
        return torch.randn(100, 90) if len(windows) == 100 else features([0] * len(windows))

    (detector,) = fit_detectors(features(questions), cells, ["sheet"], windower, encode).values()
    assert min(known_share(detector, features([question] * 20), tokens=12) for question in range(10)) > 0.8


def short_records(domain, seed):
    return [record for record in make_records(domain, 300, seed) if len(record["context"].split()) < 15]


@pytest.fixture(scope="module")
def short_run(tmp_path_factory, tiny_model):
    """A run that has seen only texts of a few words."""
    folder = tmp_path_factory.mktemp("short")
    train_file = write_records(folder / "fruit.jsonl", short_records("fruit", 0))
    call(adapt, train_file=train_file, run_dir=folder / "run", model_name_or_path=tiny_model, num_train_epochs=1)
    return folder / "run"


def count_known(run, questions, contexts):
    return sum(reply.domain == "fruit" for reply in load(run).ask_many(questions, contexts))


def test_a_far_longer_text_is_judged_by_what_it_is_about(short_run):
    counts = {}
    for domain in ("fruit", "tools"):
        records = short_records(domain, "new")[:50]
        texts = [record["context"] for record in records]
        contexts = [" ".join((texts + texts)[at : at + 10]) for at in range(50)]
        counts[domain] = count_known(short_run, [record["question"] for record in records], contexts)
    assert counts["fruit"] >= 40 and counts["tools"] <= 5


def test_the_gate_measures_one_document(tiny_run):
    records = make_records("fruit", 20, "new")
    questions, contexts = ([record[key] for record in records] for key in ("question", "context"))
    many = [["", " ", *[context] * 40] for context in contexts]
    assert count_known(tiny_run, questions, many) == count_known(tiny_run, questions, contexts) > 15


def test_augmented_copies_do_not_shrink_a_domain(tmp_path, tiny_model):
    records = make_records("fruit", 60, 0)
    copies = [r | {"id": f"{r['id']}~aug-swap-0-1", "context": r["context"] + " pear"} for r in records]
    limits = []
    for name, train in {"plain": records, "copied": records + copies}.items():
        data = make_data(tmp_path / name, ["fruit"])
        write_records(tmp_path / name / "train/fruit.jsonl", train)
        job = {"model_name_or_path": tiny_model, "num_train_epochs": 1, "freeze_layers": 2}  # the same trunk in both
        call(adapt, **job, data_dir=data, run_dir=tmp_path / name / "run")
        limits.append(load(tmp_path / name / "run").mixture.gate.head.detectors[0].tensors["limit_line"].tolist())
    assert limits[0] == pytest.approx(limits[1], rel=1e-3)


def test_the_benchmark_takes_the_start_of_a_file_to_learn_and_its_end_to_ask(tmp_path, short_run, capsys):
    write_records(tmp_path / "mixed.jsonl", make_records("ships", 80, 0) + make_records("tools", 40, 0))
    write_records(tmp_path / "more.jsonl", make_records("ships", 40, 1))
    job = {"far_files": "mixed.jsonl", "files": "mixed=more.jsonl", "new_gates": "mixed.jsonl", "labels": 80}
    unseen_domains.main(flags(run_dir=short_run, data_dir=tmp_path, **job))
    own, new = (part.splitlines() for part in capsys.readouterr().out.split("A gate for ")[1:])
    assert own[0] == "fruit" and own[3].startswith("  unseen, called unknown: ") and "mean of 2 files" in own[3]
    assert new[1].startswith("  mixed (known, 40 questions): mixed ")
    assert new[2].startswith("  mixed (known, 40 questions): unknown ")
