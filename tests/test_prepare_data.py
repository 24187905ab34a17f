import gzip
import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

import prepare_data
from qa_utils.data import mrqa
from qa_utils.data.reader import read_examples
from qa_utils.data.splits import DataOptions, job_domains, list_domains, load_split, load_splits
from qa_utils.errors import UserError

DUORC = "dev/DuoRC.ParaphraseRC.jsonl.gz"
RACE = "dev/RACE.jsonl.gz"


def mrqa_file(name, questions):
    """Three questions a context, so that the splits' boundaries fall inside contexts."""
    lines = [{"header": {"dataset": name}}]
    for first in range(0, questions, 3):
        qas = [
            {
                "qid": f"{name}-{number}",
                "question": f"Where is {name} {number}?",
                "question_tokens": [["Where", 0]],
                "answers": ["in Köln", "Cologne"],
                "detected_answers": [{"text": "köln", "char_spans": [[0, 3]], "token_spans": [[0, 0]]}],
            }
            for number in range(first, min(first + 3, questions))
        ]
        lines.append({"context": f"Köln has {name} {first}.", "context_tokens": [["Köln", 0]], "qas": qas})
    return gzip.compress("".join(json.dumps(line) + "\n" for line in lines).encode())


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        state = self.server.state
        state.requests.append((self.path[1:], self.headers["Range"]))
        body = state.files.get(self.path[1:])
        start = int(self.headers["Range"][len("bytes=") : -1]) if self.headers["Range"] and state.ranges else 0
        if body is None or start >= len(body):
            self.send_error(404 if body is None else 416)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body) - start))
        self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(body[start : state.break_at])

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """A loopback server with a small benchmark: 4 train, 4 dev and 5 test questions, or 10 of 30 and 7 dev."""
    state = SimpleNamespace(files={}, requests=[], ranges=True, break_at=None)

    def small(cut, name, total, start, stop, size=None):
        body = state.files.setdefault(cut.file, mrqa_file(name, total))
        return replace(cut, md5=hashlib.md5(body).hexdigest(), start=start, stop=stop, size=size)

    for domain, cuts in mrqa.BENCHMARK.items():
        if domain in mrqa.FEW_SHOT:
            for split, bounds in {"train": (0, 4), "dev": (4, 8), "test": (8, 13)}.items():
                monkeypatch.setitem(cuts, split, small(cuts[split], domain, 13, *bounds))
        else:
            monkeypatch.setitem(cuts, "train", small(cuts["train"], f"{domain}_train", 30, 0, 30, 10))
            monkeypatch.setitem(cuts, "dev", small(cuts["dev"], f"{domain}_dev", 7, 0, 7))
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.state = state
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("QA_ADAPT_MRQA_SOURCE", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("QA_ADAPT_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        state.server = server
        yield state
        server.shutdown()


def numbers(split, domain, data_dir="data"):
    return [int(example.id.rpartition("-")[2]) for example in read_examples(f"{data_dir}/{split}/{domain}.jsonl.gz")]


def written():
    return sorted(path.as_posix() for path in Path("data").glob("*/*"))


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def test_few_shot_files_are_cut_in_order_even_inside_a_context(mirror):
    prepare_data.main([])
    for domain in mrqa.FEW_SHOT:
        assert numbers("train", domain) == [0, 1, 2, 3]
        assert numbers("dev", domain) == [4, 5, 6, 7]
        assert numbers("test", domain) == [8, 9, 10, 11, 12]
    assert len(mirror.requests) == 3


def test_gold_answers_and_spans_survive_and_token_lists_do_not():
    prepare_data.main(["--domain", "race"])
    example = read_examples("data/dev/race.jsonl.gz")[0]
    assert (example.answers, example.spans) == (("in Köln", "Cologne"), ((0, 4),))
    assert b"token" not in gzip.decompress(Path("data/dev/race.jsonl.gz").read_bytes())


def test_in_domain_is_a_fixed_sample_of_train_and_all_of_dev():
    prepare_data.main(["--domain", "squad"])
    prepare_data.main(["--domain", "squad", "--data_dir", "again"])
    train = numbers("train", "squad")
    assert len(set(train)) == 10
    assert train != list(range(10))
    assert train == numbers("train", "squad", "again")
    assert numbers("dev", "squad") == list(range(7))
    assert list_domains(Path("data"), "test") == []


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("received", [100, -1])
def test_a_broken_download_is_resumed_or_begun_again(mirror, ranges, received):
    mirror.ranges, mirror.break_at = ranges, received
    with pytest.raises(UserError, match="broke off"):
        prepare_data.main(["--domain", "race"])
    assert written() == []
    mirror.break_at = None
    prepare_data.main(["--domain", "race"])
    assert mirror.requests[-1] == (RACE, f"bytes={received % len(mirror.files[RACE])}-")
    assert numbers("train", "race") == [0, 1, 2, 3]


def test_a_download_that_was_stopped_after_its_last_byte_is_used(mirror):
    prepare_data.main(["--domain", "race"])
    (download,) = Path("cache").rglob("RACE.jsonl.gz")
    download.rename(f"{download}.part")
    prepare_data.main(["--domain", "race", "--data_dir", "again"])
    assert numbers("train", "race", "again") == [0, 1, 2, 3]


def test_a_wrong_md5_writes_no_domain_and_is_not_cached(mirror):
    right, mirror.files[RACE] = mirror.files[RACE], mrqa_file("other", 13)
    with pytest.raises(UserError, match=r"RACE\.jsonl\.gz.*md5"):
        prepare_data.main([])
    assert written() == []
    mirror.files[RACE] = right
    prepare_data.main([])
    assert len(written()) == 9


def test_existing_files_are_left_alone(mirror, capsys):
    put("data/train/race.jsonl.gz", b"mine")
    put("data/oodomain_val/race", b"mine too")
    prepare_data.main(["--domain", "race"])
    assert written() == ["data/oodomain_val/race", "data/test/race.jsonl.gz", "data/train/race.jsonl.gz"]
    assert Path("data/train/race.jsonl.gz").read_bytes() == b"mine"
    assert capsys.readouterr().out.count("left as it is") == 2


def test_a_folder_is_a_source(mirror):
    for file, body in mirror.files.items():
        put(f"mrqa/{file}", body)
    prepare_data.main(["--source", "mrqa", "--domain", "duorc", "newsqa"])
    assert len(written()) == 5
    assert mirror.requests == []


def test_the_head_of_an_unpacked_file_needs_skip_md5_and_gives_no_partial_test_split():
    put("heads/RACE.jsonl", gzip.decompress(mrqa_file("race", 10)))
    with pytest.raises(UserError, match="--skip_md5"):
        prepare_data.main(["--source", "heads", "--domain", "race"])
    prepare_data.main(["--source", "heads", "--domain", "race", "--skip_md5"])
    assert written() == ["data/dev/race.jsonl.gz", "data/train/race.jsonl.gz"]


def test_one_loose_file_is_not_taken_for_both_train_and_dev():
    put("loose/SQuAD.jsonl.gz", mrqa_file("squad", 30))
    with pytest.raises(UserError, match=r"train/SQuAD\.jsonl\.gz: no such file"):
        prepare_data.main(["--source", "loose", "--domain", "squad", "--skip_md5"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (mrqa_file("race", 6), "only 2 of the 4 dev questions"),
        (mrqa_file("race", 13)[:-20], "cut off"),
        (b"<html>Sign in</html>", "line 1: .* not in MRQA's format"),
        (gzip.compress(b'{"header": {}}\n{"context": "x"}\n'), "line 2: .* not in MRQA's format"),
    ],
    ids=["short", "cut off", "not gzip", "no questions"],
)
def test_a_bad_source_is_named_and_nothing_is_written(content, message):
    put(f"mrqa/{RACE}", content)
    with pytest.raises(UserError, match=message):
        prepare_data.main(["--source", "mrqa", "--domain", "race", "--skip_md5"])
    assert written() == []


def test_an_unknown_domain_lists_the_known_ones():
    with pytest.raises(UserError, match=r"'rase'.*duorc, race"):
        prepare_data.main(["--domain", "rase"])


def test_jobs_that_start_together_in_a_fresh_clone_fetch_once_and_agree(mirror):
    assert job_domains(DataOptions()) == list(mrqa.FEW_SHOT)
    assert mirror.requests == []
    with ThreadPoolExecutor(4) as pool:
        jobs = list(pool.map(lambda _: list(load_splits(DataOptions())), range(4)))
    assert all(job == jobs[0] for job in jobs)
    assert [(train[0].domain, len(train), len(dev)) for train, dev in jobs[0]] == [(d, 4, 4) for d in mrqa.FEW_SHOT]
    assert len(mirror.requests) == 3


@pytest.mark.parametrize(("split", "questions"), [("train", 4), ("dev", 4), ("test", 5)])
def test_prediction_fetches_too(split, questions):
    assert len(load_split(DataOptions(domain=("race",)), split)) == questions


def test_a_users_domain_with_a_benchmark_name_gets_no_benchmark_data(mirror):
    put("data/train/race.jsonl.gz", mrqa_file("cars", 15))
    options = DataOptions(domain=("race",))
    assert {example.id.partition("-")[0] for example in load_split(options, "dev")} == {"cars"}
    with pytest.raises(UserError, match="no test file for race"):
        load_split(options, "test")
    assert mirror.requests == []


@pytest.mark.parametrize("cause", ["404", "cannot be reached"])
def test_a_failed_fetch_gives_the_command(mirror, cause):
    del mirror.files[DUORC]
    if cause != "404":
        mirror.server.shutdown()
        mirror.server.server_close()
    with pytest.raises(UserError, match=rf"{cause}.*python prepare_data\.py --domain duorc --data_dir 'my data'$"):
        list(load_splits(DataOptions(data_dir=Path("my data"), domain=("duorc",))))


def test_a_failed_fetch_leaves_the_default_job_whole(mirror):
    del mirror.files[RACE]
    with pytest.raises(UserError, match="404"):
        list(load_splits(DataOptions()))
    assert job_domains(DataOptions()) == list(mrqa.FEW_SHOT)
