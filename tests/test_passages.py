"""The passage selector, alone and in a run that learns from a sheet."""

import csv
import random
from itertools import pairwise

import numpy as np
import pytest
from conftest import COLOURS, DOMAINS, call
from hypothesis import given
from hypothesis import strategies as st

import adapt
import train_qa
from qa_utils import load
from qa_utils.data.examples import Example
from qa_utils.data.passages import PASSAGE, Selector
from qa_utils.predict import answers, calibration
from qa_utils.train import span_task

QUESTION = "what colour ?"


def filler(rng, sentences):
    return "".join(" ".join(rng.choices(DOMAINS["fruit"], k=12)).capitalize() + ". " for _ in range(sentences))


def make_cell(seed, clause="Dark steel mast is {}. "):
    """The answer's sentence has no word of the question."""
    rng = random.Random(seed)
    before, colour = filler(rng, rng.randint(70, 200)), rng.choice(COLOURS)
    context = before + clause.format(colour) + filler(rng, 60)
    start = context.index(colour, len(before))
    return Example(str(seed), QUESTION, context, (colour,), ((start, start + len(colour)),), is_cell=True)


def is_read(example):
    return any(start <= example.spans[0][0] < end for start, end in example.regions)


def test_labels_teach_where_an_answer_stands():
    selector, unseen = Selector(), [make_cell(seed) for seed in range(100, 110)]
    assert not any(is_read(selector.select(cell)) for cell in unseen)
    selector.learn([make_cell(seed) for seed in range(4)])
    selected = [selector.select(cell) for cell in unseen]
    assert all(map(is_read, selected))
    assert all(sum(end - start for start, end in cell.regions) < 4 * PASSAGE for cell in selected)


def test_only_a_training_cell_is_handed_its_answers_passage():
    odd = make_cell(9, clause="Rope and sail go {}. ")
    selector = Selector()
    assert is_read(selector.learn([*map(make_cell, range(4)), odd])[-1])
    assert not is_read(selector.select(odd))


def test_a_question_that_was_never_taught_finds_its_own_words():
    cell = make_cell(0)
    assert is_read(Selector().select(Example("0", "what is the mast ?", cell.context, spans=cell.spans)))


@given(
    st.lists(
        st.lists(st.sampled_from(["Red pear. ", "\n\n", "x" * 900, "漢字" * 200, "plum " * 300]), max_size=30),
        min_size=1,
        max_size=3,
    )
)
def test_passages_are_ordered_and_lie_within_one_document(documents):
    example = Selector().select(Example.asked("plum ?", ["".join(parts) for parts in documents]))
    assert all(first[1] < second[0] for first, second in pairwise(example.passages))
    for start, end in example.passages:
        assert any(left <= start <= end <= right for left, right in example.documents)


@pytest.fixture(scope="module")
def sheet_run(tmp_path_factory, tiny_run):
    folder = tmp_path_factory.mktemp("sheet")
    with (folder / "labels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["document", "question", "answer"])
        for cell in map(make_cell, range(12)):
            (folder / f"{cell.id}.txt").write_text(cell.context)
            writer.writerow([f"{cell.id}.txt", QUESTION, cell.answers[0]])
    model = tiny_run / "generalist"
    return adapt.adapt(
        train_file=folder / "labels.csv", run_dir=folder / "run", model_name_or_path=model, learning_rate=1e-3
    )


def test_a_run_keeps_its_selector_and_exact_reads_everything(sheet_run):
    cell, tokens = make_cell(100), {}
    for exact in (False, True):
        mixture = load(sheet_run.run_dir, exact=exact).mixture
        top, tokens[exact] = mixture.experts["generalist"].network.top, []
        top.register_forward_hook(lambda _, __, output, own=tokens[exact]: own.append(len(output)))
        (answer,) = mixture.answer([cell])
        assert answer.listed[0].answer == answer.answer and is_read(mixture.selector.select(cell))
    assert sum(tokens[True]) > 3 * sum(tokens[False])
    assert list(sheet_run.verdict["per_question"]) == [QUESTION]


def test_a_sheets_score_is_fitted_on_the_evidence_that_answering_weighs(sheet_run, tmp_path, monkeypatch):
    weighed, fitted = [], []
    for module, seen in ((answers, weighed), (span_task, fitted)):
        monkeypatch.setattr(
            module, "evidence", lambda *given, seen=seen: seen.append(given[0]) or calibration.evidence(*given)
        )
    start, sheet = sheet_run.run_dir / "generalist", sheet_run.run_dir.parent / "labels.csv"
    call(train_qa, train_file=sheet, model_name_or_path=start, num_train_epochs=1, output_dir=tmp_path)
    assert fitted and np.allclose(fitted, weighed, atol=1e-4)


def test_every_one_of_many_short_contexts_is_read():
    contexts = [filler(random.Random(seed), 2) for seed in range(300)]
    assert not Selector().select(Example.asked("plum ?", contexts)).passages


def test_two_domains_with_one_question_are_both_found():
    selector, clauses = Selector(), ["Dark steel mast is {}. ", "Rope and sail go {}. "]
    for clause in clauses:
        selector.learn([make_cell(seed, clause) for seed in range(4)])
    assert all(is_read(selector.select(make_cell(100, clause))) for clause in clauses)
