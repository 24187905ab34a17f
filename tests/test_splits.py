import json
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qa_utils.cli import parse
from qa_utils.data.examples import Example
from qa_utils.data.splits import (
    DataOptions,
    context_keys,
    hold_out,
    job_domains,
    list_domains,
    load_split,
    load_splits,
    split_files,
)
from qa_utils.errors import UserError

DATA = Path("data")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QA_ADAPT_MRQA_SOURCE", str(tmp_path / "no_mirror"))


def write(path, tag=None, contexts=10, labelled=True, id_prefix=None):
    """Two questions a context. Files with the same `tag` hold the same texts."""
    tag = tag or path
    records = [
        {"id": f"{id_prefix or tag}#{n}", "question": f"Who saw {tag} {n}?", "context": f"Ada saw {tag} {n // 2}."}
        | ({"answers": {"text": ["Ada"], "answer_start": [0]}} if labelled else {})
        for n in range(2 * contexts)
    ]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def options(flags=""):
    return parse(DataOptions, flags.split(), None)


def shapes(flags=""):
    return [
        (*{example.domain for example in train + dev}, len(train), len(dev))
        for train, dev in load_splits(options(flags))
    ]


@pytest.mark.parametrize("folder", ["dev", "val", "validation", "indomain_val", "oodomain_val"])
@pytest.mark.parametrize("name", ["law", "law.csv", "law.jsonl.gz"])
def test_layouts(folder, name):
    write(f"data/{folder}/{name}")
    assert split_files(DATA, "dev") == {"law": DATA / folder / name}


def test_clutter_is_ignored():
    for name in ["law.csv", ".DS_Store", "~$law.csv", ".~lock.law.csv#", "law.csv~", "law.csv.lock", "old/law.csv"]:
        write(f"data/train/{name}")
    assert list_domains(DATA) == ["law"]


def test_two_files_for_one_domain_are_refused():
    write("data/train/law.csv")
    write("data/oodomain_train/law")
    with pytest.raises(UserError, match=r"oodomain_train/law and data/train/law\.csv"):
        list_domains(DATA)


def test_in_domain_sets_join_a_job_only_when_named_or_alone():
    write("data/indomain_train/squad")
    assert job_domains(options()) == ["squad"]
    write("data/train/law.jsonl")
    assert job_domains(options()) == ["law"]
    assert job_domains(options("--domain squad law squad")) == ["squad", "law"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", [("law", 20, 6), ("tax", 16, 4)]),
        ("--domain tax --validation_file other.jsonl", [("tax", 20, 8)]),
        ("--validation_file held/tax.jsonl", [("law", 20, 6), ("tax", 20, 2)]),
        ("--train_file mine.jsonl", [("mine", 12, 8)]),
        ("--train_file mine.jsonl --validation_file other.jsonl", [("mine", 20, 8)]),
        ("--train_file mine.jsonl other.jsonl --domain law --validation_file held/tax.jsonl", [("law", 28, 2)]),
        (
            "--train_file mine.jsonl data/train/tax.jsonl --validation_file held/tax.jsonl",
            [("mine", 12, 8), ("tax", 20, 2)],
        ),
        ("--max_train_samples 5 --max_eval_samples 5", [("law", 5, 5), ("tax", 5, 4)]),
    ],
)
def test_which_questions_a_job_reads(flags, expected):
    for path in ["data/train/law.jsonl", "data/train/tax.jsonl", "mine.jsonl"]:
        write(path)
    for path, contexts in {"data/dev/law.jsonl": 3, "other.jsonl": 4, "held/tax.jsonl": 1}.items():
        write(path, contexts=contexts)
    assert shapes(flags) == expected
    assert job_domains(options(flags)) == [domain for domain, _, _ in expected]
    trains, devs = zip(*load_splits(options(flags)), strict=True)
    assert load_split(options(flags), "train") == [example for train in trains for example in train]
    assert load_split(options(flags), "dev") == [example for dev in devs for example in dev]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--domain lore", r"unknown domain 'lore': data has law, tax, and the benchmark has duorc"),
        ("--domain tax", "no train file for tax"),
        ("--domain ../law", "cannot name a domain"),
        ("--data_dir elsewhere", "elsewhere: no such folder"),
        ("--data_dir data/train", "holds no files such as train/"),
        ("--train_file a.jsonl --domain law tax", "takes one --domain"),
        ("--train_file a.jsonl b.jsonl --validation_file c.jsonl", r"c\.jsonl: cannot tell which of a, b"),
        ("--train_file data/dev/tax.jsonl", "one context"),
        ("--validation_file unlabelled.jsonl", r"unlabelled\.jsonl: question .* has no answer"),
        ("--max_train_samples 0", "at least 1"),
    ],
)
def test_bad_jobs_are_refused(flags, message):
    write("data/train/law.jsonl")
    write("data/dev/tax.jsonl", contexts=1)
    write("unlabelled.jsonl", labelled=False)
    with pytest.raises(UserError, match=message):
        shapes(flags)


def test_a_default_folder_with_misplaced_files_is_not_filled_with_the_benchmark():
    write("data/law.jsonl")
    with pytest.raises(UserError, match="holds no files such as"):
        job_domains(options())


def test_the_same_questions_are_held_out_alone_and_pooled():
    write("data/train/law.jsonl")
    write("data/train/tax.jsonl")
    assert list(load_splits(options()))[1:] == list(load_splits(options("--domain tax")))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 30), min_size=2, max_size=30))
def test_hold_out_divides_contexts_whatever_their_order(sizes):
    examples = [Example(f"{c}.{q}", "Why?", f"Text {c}") for c, size in enumerate(sizes) for q in range(size)]
    train, dev = hold_out(examples)
    assert train and dev
    assert sorted(train + dev, key=examples.index) == examples
    assert not {example.context for example in train} & {example.context for example in dev}
    assert len(dev) <= max(0.4 * len(examples), min(sizes))
    assert hold_out(examples[::-1])[1] == dev[::-1]


def test_contexts_that_differ_in_case_or_spacing_are_one():
    with pytest.raises(UserError, match="one context"):
        hold_out([Example("1", "Who?", "Ada saw\r\nit."), Example("2", "What?", "ada saw it. ")])


def about(contexts):
    return [Example(str(number), "Why?", context) for number, context in enumerate(contexts)]


def prose(seed, words=80):
    return " ".join(f"w{number}" for number in random.Random(seed).choices(range(5000), k=words))


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text + ".",
        lambda text: "“" + text.replace(" ", ",\u00a0").replace("w", "W\u00ad") + "”",
        lambda text: text.replace(text.split()[40], "typo", 1),
        lambda text: "Page 1 of 2. " + text + " Printed on recycled paper.",
    ],
)
def test_near_duplicates_stay_on_one_side(edit):
    contexts = [prose(seed) for seed in range(50)]
    examples = about(contexts + [edit(context) for context in contexts])
    keys = context_keys(examples)
    assert keys[:50] == keys[50:] and len(set(keys)) == 50
    assert context_keys(examples[::-1]) == keys[::-1]
    held = {int(example.id) for example in hold_out(examples)[1]}
    assert held == {(number + 50) % 100 for number in held}


@pytest.mark.parametrize(("count", "own_words"), [(2, 8), (20, 8), (20, 1)])
def test_contracts_on_one_template_are_not_duplicates(count, own_words):
    contracts = [f"{prose('head', 50)} {prose(seed, own_words)} {prose('terms', 3000)}" for seed in range(count)]
    assert len(set(context_keys(about(contracts)))) == count


def test_a_question_keeps_its_side_when_rows_are_added():
    examples = about(prose(number // 2) for number in range(600))
    dev = hold_out(examples)[1]
    assert 0.15 < len(dev) / len(examples) < 0.25
    for size in range(100, 600, 25):
        assert hold_out(examples[:size])[1] == [example for example in dev if int(example.id) < size]


def test_twenty_documents_are_never_split_lopsidedly():
    for first in range(0, 2000, 20):
        assert 2 <= len(hold_out(about(prose(seed, 5) for seed in range(first, first + 20)))[1]) <= 8


def test_a_larger_sample_contains_a_smaller_one():
    write("data/test/law.jsonl", labelled=False)
    few, more, every = (load_split(options(f"--max_eval_samples {limit}"), "test") for limit in (4, 8, 99))
    assert set(few) < set(more) < set(every)
    assert more != every[:8]


def test_overlap_is_reported_in_one_line_even_across_domains(capsys):
    for path in ["train/law", "dev/law", "train/tax", "dev/tax"]:
        write(f"data/{path}.jsonl")
    shapes()
    assert capsys.readouterr().err == ""
    write("data/dev/law.jsonl", tag="data/train/tax.jsonl", contexts=3)
    shapes()
    assert capsys.readouterr().err == "warning: train and dev share 3 context(s) and 6 question text(s)\n"


def test_domains_that_number_their_questions_alike_lose_none():
    write("data/dev/law.jsonl", id_prefix="q")
    write("data/dev/tax.jsonl", id_prefix="q")
    ids = [example.id for example in load_split(options(), "dev")]
    assert len(set(ids)) == 40
    assert ids[0] == "law/q#0"


def test_a_domain_column_does_not_rename_a_files_questions(capsys):
    Path("faq.csv").write_text("question,context,answer,domain\nWho?,Ada saw it.,Ada,law\nWho else?,Bo did.,Bo,tax\n")
    assert shapes("--train_file faq.csv") == [("faq", 1, 1)]
    assert "faq.csv: all read as faq" in capsys.readouterr().err


def test_hub_data_sets_are_named_without_their_split():
    flags = "--train_file hf://datasets/org/qa_v1.1:train[:9] hf://datasets/org/reviews:books:train"
    assert job_domains(options(flags)) == ["qa_v1.1", "reviews_books"]


def test_augmented_copies_follow_their_originals_and_never_reach_dev():
    originals = [Example(str(n), "what?", f"context {n // 2}") for n in range(20)]
    copies = [Example(f"{example.id}~aug-swap-0-1", "what?", example.context[::-1]) for example in originals]
    train, dev = hold_out(originals + copies)
    assert dev == hold_out(originals)[1]
    assert {example.id.partition("~")[0] for example in train}.isdisjoint(example.id for example in dev)
    assert len(train) == 2 * (20 - len(dev))
    with pytest.raises(UserError, match="need their originals or a dev file"):
        hold_out(copies)
