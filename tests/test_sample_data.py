import json
from pathlib import Path

import pytest

SAMPLE_DATA = Path(__file__).parent.parent / "sample_data"
DOMAINS = ["leases", "recipes", "tickets"]
QUESTIONS = {"train": 40, "dev": 20}
FILES = [(split, domain) for split in QUESTIONS for domain in DOMAINS]
WINDOW_TOKENS = 384


def read(split, domain):
    with (SAMPLE_DATA / split / f"{domain}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


@pytest.mark.parametrize(("split", "domain"), FILES)
def test_question_count(split, domain):
    assert len(read(split, domain)) == QUESTIONS[split]


@pytest.mark.parametrize(("split", "domain"), FILES)
def test_offsets_point_at_short_answers(split, domain):
    for record in read(split, domain):
        [text], [start] = record["answers"]["text"], record["answers"]["answer_start"]
        assert record["context"][start : start + len(text)] == text, record["id"]
        assert 1 <= len(text.split()) <= 8, record["id"]


def test_ids_are_unique():
    ids = [record["id"] for split, domain in FILES for record in read(split, domain)]
    assert len(ids) == len(set(ids))


@pytest.mark.parametrize("domain", DOMAINS)
def test_splits_share_no_context(domain):
    train, dev = ({record["context"] for record in read(split, domain)} for split in QUESTIONS)
    assert train.isdisjoint(dev)


@pytest.mark.parametrize(("split", "domain"), FILES)
def test_one_long_context_has_an_answer_near_its_end(split, domain):
    # A word is at least one token, so such a context overflows a window under any tokenizer.
    records = [record for record in read(split, domain) if len(record["context"].split()) > WINDOW_TOKENS]
    assert len({record["context"] for record in records}) == 1
    assert any(record["answers"]["answer_start"][0] > 0.9 * len(record["context"]) for record in records)
