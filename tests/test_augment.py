import json
import os
import re
import subprocess
import sys
from collections import Counter
from itertools import pairwise, permutations
from string import ascii_letters, digits

import nltk
import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from nltk.corpus import wordnet

import augment
from qa_utils import augmentation
from qa_utils.data.examples import Example
from qa_utils.data.reader import read_examples
from qa_utils.data.text import sentence_spans
from qa_utils.errors import UserError
from qa_utils.model.demonstrations import Retriever, make_pool

METHODS = ["swap", "synonym", "back_translation"]
CHAINS = [chain for length in (1, 2, 3) for chain in permutations(METHODS, length)]
# For each part of speech, its senses in order of frequency. A star marks a word that is never used in that sense.
SENSES = {
    "noun": [["car", "automobile", "jalopy*", "Ford", "motor_car"], ["road", "route"], ["car", "gondola"]],
    "adj": [["big", "large"], ["three", "ternary"]],
    "verb": [["buy", "purchase"]],
    "adv": [["not", "non"]],
}
STORY = (
    "Ada drove a big car down the long road to town. She met Lin at the mill in 1999.  "
    "They did not buy three large cars there.\n\nThe road home was quiet and very dark."
)


def forget_wordnet():
    augmentation._synonyms.cache_clear()
    if not isinstance(wordnet, nltk.corpus.LazyCorpusLoader):
        wordnet._unload()


@pytest.fixture(scope="module", autouse=True)
def nltk_data(tmp_path_factory):
    """A tiny WordNet in the real file format, in place of any that is installed."""
    root = tmp_path_factory.mktemp("nltk_data")
    files = {"lexnames": "00 all 0\n", "index.sense": ""}
    counts = ["a%1:00:00:: 1 5\n"]  # the binary search of nltk misses the first line
    for (name, senses), part, number in zip(SENSES.items(), "navr", "1324", strict=True):
        data, index = "", {}
        for sense in senses:
            words, offset = [word.rstrip("*") for word in sense], f"{len(data):08d}"
            data += f"{offset} 00 {part} {len(words):02x} {' '.join(f'{word} 0' for word in words)} 000 | gloss\n"
            counts += [f"{word.lower()}%{number}:00:00:: 1 5\n" for word in words if word in sense]
            for word in words:
                index.setdefault(word.lower(), []).append(offset)
        lines = [f"{word} {part} {len(at)} 0 {len(at)} 0 {' '.join(at)}\n" for word, at in sorted(index.items())]
        files |= {f"data.{name}": data, f"index.{name}": "".join(lines), f"{name}.exc": ""}
    files["cntlist.rev"] = "".join(sorted(set(counts)))
    (root / "corpora/wordnet").mkdir(parents=True)
    for name, text in files.items():
        (root / "corpora/wordnet" / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nltk.data, "path", [str(root)])
        patch.setattr(nltk, "download", lambda *_: pytest.fail("nltk.download was called"))
        forget_wordnet()
        yield root
        forget_wordnet()


@pytest.fixture
def translated(monkeypatch):
    """Fake models that lengthen, shorten and spoil sentences. Gives the batches that the forward model saw."""
    batches = []
    swaps = {"big": "rather big", "long ": "", "quiet": "silent", "1999": "1990", "dark": "bright"}

    def forward(batch):
        batches.append(batch)
        return batch

    def backward(batch):
        return [re.sub("|".join(swaps), lambda match: swaps[match[0]], text) for text in batch]

    monkeypatch.setattr(augmentation, "load_translator", lambda name, *_: forward if "en-de" in name else backward)
    monkeypatch.setattr(
        augmentation, "load_judge", lambda *_: lambda _, trips: [float("bright" not in t) for t in trips]
    )
    return batches


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    """Flags for untrained models: a translator of WMT19's architecture, with its tokenizer, and an entailment model."""
    root = tmp_path_factory.mktemp("models")
    letters = [letter + end for letter in ascii_letters + digits + "." for end in ("", "</w>")]
    vocab = {token: index for index, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", *letters])}
    (root / "vocab.json").write_text(json.dumps(vocab))
    (root / "merges.txt").write_text("")
    files = {"src_vocab_file": "vocab.json", "tgt_vocab_file": "vocab.json", "merges_file": "merges.txt"}
    tokenizer = transformers.FSMTTokenizer(langs=["en", "de"], **{key: str(root / name) for key, name in files.items()})
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    torch.manual_seed(0)
    config = transformers.FSMTConfig(src_vocab_size=len(vocab), tgt_vocab_size=len(vocab), d_model=8, **sizes)
    transformers.FSMTForConditionalGeneration(config).save_pretrained(root / "translator")
    tokenizer.save_pretrained(root / "translator")
    config = transformers.BertConfig(
        vocab_size=8,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        id2label={0: "NEUTRAL", 1: "ENTAILMENT"},
    )
    transformers.BertForSequenceClassification(config).save_pretrained(root / "judge")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}).save_pretrained(root / "judge")
    folders = {"--forward_model": "translator", "--backward_model": "translator", "--entailment_model": "judge"}
    return [part for flag, name in folders.items() for part in (flag, str(root / name))]


def record(id_, context, *answers):
    starts = [context.index(answer) for answer in answers]
    return {"id": id_, "question": "What?", "context": context, "answers": {"text": answers, "answer_start": starts}}


def write(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(item) + "\n" for item in records))
    return path


def flags(source, target, *more):
    return ["--input_file", str(source), "--output_file", str(target), "--method", *map(str, more)]


def run(folder, records, *more):
    augment.main(flags(write(folder / "in.jsonl", records), folder / "out.jsonl", *more))
    return [json.loads(line) for line in (folder / "out.jsonl").read_bytes().splitlines()]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text(st.one_of(st.sampled_from("Ab .!?\n\r\"'()。😀\xa0"), st.characters(codec="utf-8")), max_size=60))
def test_sentence_spans_cover_all_but_whitespace(text):
    edges = [0, *(edge for span in sentence_spans(text) for edge in span), len(text)]
    pieces = [text[start:end] for start, end in pairwise(edges)]
    assert "".join(pieces) == text
    assert not "".join(pieces[::2]).strip()
    assert all(sentence and sentence == sentence.strip() for sentence in pieces[1::2])


def test_sentence_spans_count_characters():
    text = " Zoë paid 3.5 € in St. Louis 😀.  It rained.\n\nThe end"
    sentences = ["Zoë paid 3.5 € in St. Louis 😀.", "It rained.", "The end"]
    assert [text[start:end] for start, end in sentence_spans(text)] == sentences


@st.composite
def questions_on_one_context(draw):
    pool = [
        "big car",
        "long road",
        "the quiet",
        "buy",
        "a",
        "i",
        "Zoë",
        "3.5",
        "didn't",
        "well-known",
        "😀",
        "(x),",
        "你好",
    ]
    sentence = st.lists(st.sampled_from(pool), min_size=1, max_size=6).map(lambda words: f"The {' '.join(words)}.")
    gap = st.sampled_from([" ", " ", "  ", "\n\n", "\r\n", "\t", "\xa0", ""])
    context = "".join(draw(gap) + text for text in draw(st.lists(sentence, min_size=3, max_size=7))) + draw(gap)
    span = st.tuples(st.integers(0, len(context) - 1), st.integers(1, 25)).map(lambda s: (s[0], context[s[0] : sum(s)]))
    answers = st.lists(span.filter(lambda s: s[1] == s[1].strip()), max_size=2, unique=True)
    return [
        record(f"q{number}", context)
        | {"answers": {"text": [t for _, t in spans], "answer_start": [s for s, _ in spans]}}
        for number, spans in enumerate(draw(st.lists(answers, min_size=1, max_size=3)))
    ]


@pytest.mark.parametrize("chain", CHAINS, ids="+".join)
@settings(derandomize=True, deadline=None, max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(records=questions_on_one_context(), seed=st.integers(0, 9))
def test_no_chain_of_methods_moves_an_answer(tmp_path, translated, chain, records, seed):
    output = run(tmp_path, records, *chain, "--copies", 2, "--seed", seed)
    assert output[: len(records)] == records
    assert len({item["id"] for item in output}) == len(output)
    for copy in output[len(records) :]:
        original = next(item for item in records if item["id"] == copy["id"].partition("~")[0])
        old, new = original["context"], copy["context"]
        assert new != old
        assert copy["answers"]["text"] == original["answers"]["text"]
        for text, was, now in zip(*original["answers"].values(), copy["answers"]["answer_start"], strict=True):
            around = [span for span in sentence_spans(old) if span[0] < was + len(text) and span[1] > was]
            start, end = around[0][0], around[-1][1]
            assert new[now - (was - start) : now + (end - was)] == old[start:end]
        for fixed in ("Zoë", "3.5", "didn't", "well-known", "😀", "(x),", "你好", "\n", "\t", "\xa0"):
            assert new.count(fixed) == old.count(fixed)


@pytest.mark.parametrize("chain", CHAINS, ids="+".join)
def test_every_chain_makes_a_training_file(tmp_path, translated, chain):
    run(tmp_path, [record("q", STORY, "Lin")], *chain)
    original, copy = read_examples(tmp_path / "out.jsonl", training=True)
    assert original.context == STORY != copy.context
    assert [copy.context[start:end] for start, end in copy.spans] == ["Lin"]


def test_swaps_leave_names_numbers_and_sentences_in_place(tmp_path):
    context = "Ask Lin. The Bank of the West will not lend two hundred coins to Ludwig van Dam in May. So it goes on."
    output = run(tmp_path, [record("q", context, "Lin")], "swap", "--copies", 20, "--only_copies")
    assert len(output) > 1
    pattern = r"Ask Lin\. The Bank of the West will not lend two hundred (coins to|to coins) Ludwig van Dam in May\. So"
    for copy in output:
        assert re.match(pattern, copy["context"])
        assert Counter(re.findall(r"\w+", copy["context"])) == Counter(re.findall(r"\w+", context))


@pytest.mark.parametrize(("more", "changes"), [((), 10), (("--max_changes", 3), 3)])
@pytest.mark.parametrize(("method", "changed"), [("swap", "We, car old."), ("synonym", "We, old automobile.")])
def test_changes_are_limited_for_the_whole_context(tmp_path, method, changed, more, changes):
    _, copy = run(tmp_path, [record("q", "Ask Lin." + " We, old car." * 40, "Lin")], method, *more)
    assert copy["context"].count(changed) == changes
    assert copy["context"].count("We, old car.") == 40 - changes


def test_synonyms_are_plain_used_words_of_the_commonest_sense(tmp_path):
    context = "Ask Lin. Big Road did not see three cars by a car."
    output = run(tmp_path, [record("q", context, "Lin")], "synonym", "--copies", 20, "--only_copies")
    assert [copy["context"] for copy in output] == [context.replace("car.", "automobile.")]


def test_a_copy_neither_loses_nor_gains_an_occurrence_of_the_answer(tmp_path):
    context = "Ada has an automobile. Lin has a car. The Automobile is big. They took the road."
    _, copy = run(tmp_path, [record("q", context, "automobile")], "synonym")
    assert copy["context"] == context.replace("road", "route")


def test_questions_share_their_new_context_while_a_sentence_is_free(tmp_path):
    first, second = run(tmp_path, [record("a", STORY, "Ada"), record("b", STORY, "Lin")], "swap", "--only_copies")
    assert first["context"] == second["context"] != STORY
    context = "Ada took the road. Lin took the car."
    output = run(tmp_path, [record("a", context, "Ada"), record("b", context, "Lin")], "synonym", "--only_copies")
    assert [copy["context"] for copy in output] == [
        context.replace("car", "automobile"),
        context.replace("road", "route"),
    ]


def test_each_distinct_sentence_is_translated_once_and_spoiled_ones_are_dropped(tmp_path, translated, capsys):
    records = [record("a", STORY, "three"), record("b", f"Ask Kim. {STORY}", "Kim")]
    output = run(tmp_path, records, "back_translation", "--copies", 3, "--batch_size", 3, "--only_copies")
    assert [len(batch) for batch in translated] == [3, 1]
    assert output[0]["context"] == STORY.replace("big", "rather big").replace("long ", "")
    assert "Round trips: 1 kept, 2 dropped, 1 unchanged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("trip", "same"),
    [
        ("Later, Ada didn't give him two coins worth $3.50 in Paris.", True),
        ("Then Eva did not pay him two coins of $3.50 in Paris.", False),
        ("Then Ada did not pay him ten coins of $3.50 in Paris.", False),
        ("Then Ada did not pay him two coins of $3,50 in Paris.", False),
        ("Then Ada did pay him two coins of $3.50 in Paris.", False),
        ("Then Ada did not pay her two coins of $3.50 in Paris.", False),
        ("Then Ada did not pay him two Münzen of $3.50 in Paris.", False),
        ("", False),
    ],
)
def test_facts_of_a_round_trip(trip, same):
    assert (
        augmentation.facts(trip) == augmentation.facts("Then Ada did not pay him two coins of $3.50 in Paris.")
    ) == same


def test_a_seed_repeats_the_output_and_copies_of_copies_get_new_ids(tmp_path):
    records = [record("q", STORY, "Lin") | {"domain": "tales"}]
    first, again, other = (run(tmp_path, records, "swap", "--seed", seed) for seed in (1, 1, 2))
    assert first == again
    assert first[1]["context"] != other[1]["context"]
    assert first[1]["domain"] == "tales"
    assert len({item["id"] for item in run(tmp_path, first, "swap", "--seed", 1)}) == 4


def test_two_processes_write_what_one_does(tmp_path, nltk_data, tiny_models, capsys):
    records = [record(f"q{number}", f"Ask number {number}. {STORY}", str(number)) for number in range(3)]
    more = ["back_translation", "swap", "synonym", "--batch_size", 1, "--min_entailment", 0, *tiny_models]
    run(tmp_path, records, *more)
    counts = re.search(r"Round trips: .*", capsys.readouterr().out)[0]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2", "--rdzv_backend", "c10d"]
    launch += ["--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1", augment.__file__]
    environment = os.environ | {"NLTK_DATA": str(nltk_data), "ACCELERATE_USE_CPU": "true", "HF_HUB_OFFLINE": "1"}
    command = launch + flags(tmp_path / "in.jsonl", tmp_path / "two.jsonl", *more)
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(counts) == result.stdout.count("wrote 6") == result.stdout.count("2 processes") == 1
    assert (tmp_path / "two.jsonl").read_bytes() == (tmp_path / "out.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("source", "target", "more", "message"),
    [
        ("dev/a.jsonl", "out.jsonl", [], "held-out split 'dev'"),
        ("oodomain_val/a.jsonl", "out.jsonl", [], "held-out split 'val'"),
        ("dev.jsonl", "out.jsonl", [], "held-out split 'dev'"),
        ("train/a.jsonl", "test/a.jsonl", [], "held-out split 'test'"),
        ("a.jsonl", "other/../a.jsonl", [], "is the input file"),
        ("a.jsonl", "out.csv", [], r"ends in \.jsonl"),
        ("a.jsonl", "out.jsonl", ["--copies", 0], "at least 1"),
        ("a.jsonl", "out.jsonl", ["--min_entailment", 70], "between 0 and 1"),
        ("a.jsonl", "out.jsonl", ["--only_copies"], "nothing could be changed"),
        ("a.jsonl", "out.jsonl", ["back_translation", "--forward_model", "/no/such/model"], "hf download"),
    ],
)
def test_refusals_write_nothing(tmp_path, source, target, more, message):
    source = write(tmp_path / source, [record("q", "Ada took the car.", "Ada")])
    before = source.read_bytes()
    with pytest.raises(UserError, match=message):
        augment.main(flags(source, tmp_path / target, "swap", *more))
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [source]
    assert source.read_bytes() == before


def test_a_held_out_split_of_the_hub_is_refused(tmp_path):
    with pytest.raises(UserError, match="held-out split 'validation'"):
        augment.main(flags("hf://datasets/some/name:validation[:9]", tmp_path / "out.jsonl", "swap"))


def test_a_missing_wordnet_is_named_with_its_command(tmp_path, monkeypatch):
    forget_wordnet()
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    with pytest.raises(UserError, match=r"python -m nltk\.downloader wordnet"):
        run(tmp_path, [record("q", STORY, "Lin")], "synonym")


def test_a_folder_whose_name_merely_ends_in_dev_holds_training_data(tmp_path):
    source = write(tmp_path / "web_dev/train.jsonl", [record("q", STORY, "Lin")])
    augment.main(flags(source, tmp_path / "out.jsonl", "swap"))
    assert (tmp_path / "out.jsonl").read_text(encoding="utf-8").count("\n") == 2


def test_a_copy_that_differs_only_in_case_or_spacing_is_left_out(tmp_path, monkeypatch):
    def shout(sentences, _):
        return {sentence: sentence.upper().replace(" ", "  ") for sentence in sentences}

    monkeypatch.setattr(augmentation, "back_translate", shout)
    written = run(tmp_path, [record("q", "Ada came. The road was long.", "Ada")], "back_translation")
    assert [each["id"] for each in written] == ["q"]


def test_demonstrations_from_nearly_the_same_context_are_not_shown():
    first = Example("1", "Who came first?", "Ada came first. Bob came last.", spans=((0, 3),))
    twin = Example("2", "Who came last?", "ADA came first! Bob came, last.", spans=((16, 19),))
    other = Example("3", "Who came late?", "Eve came late.", spans=((0, 3),))
    retriever = Retriever(make_pool([first, twin, other]), lambda texts: [text.split() for text in texts])
    assert [shown.question for shown in retriever.similar(first)] == [other.question]
