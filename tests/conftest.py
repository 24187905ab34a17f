"""Tiny models and data, built on the spot: no test needs the network."""

import json
import os
import random
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("HF_HUB_ETAG_TIMEOUT", None)  # the tests' Hub is local, and a huge timeout overflows the HTTP client
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

REPO = Path(__file__).parent.parent
DOMAINS = {
    "fruit": ["apple", "pear", "plum", "ripe", "sweet", "peel", "seed", "juice"],
    "ships": ["hull", "mast", "sail", "deck", "crew", "port", "wave", "rope"],
    "tools": ["saw", "drill", "nail", "screw", "file", "clamp", "wood", "steel"],
}
COLOURS = ["red", "green", "blue", "black", "white", "grey"]
WORDS = ["what", "colour", "is", "the", "dark", ".", "?", *COLOURS, *(w for words in DOMAINS.values() for w in words)]
LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789"


@pytest.fixture(autouse=True, scope="session")
def isolated(tmp_path_factory):
    """A cache of our own, and no way to reach the benchmark's real host."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QA_ADAPT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("QA_ADAPT_MRQA_SOURCE", str(tmp_path_factory.getbasetemp() / "no-source"))
        yield


def make_tokenizer(extra_words=()):
    from transformers import BertTokenizer

    pieces = [*LETTERS, *(f"##{letter}" for letter in LETTERS)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *pieces, *extra_words]
    return BertTokenizer(vocab={token: index for index, token in enumerate(dict.fromkeys(tokens))})


def make_model(folder, family="distilbert", head="QuestionAnswering", dropout=0.0, seed=0, tokenizer=None, **sizes):
    """Save a three-layer model of 64 positions with random weights, and return its folder."""
    import torch
    import transformers

    tokenizer = tokenizer or make_tokenizer()
    special = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2)
    rates = dict.fromkeys(["dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"], dropout)
    own = {
        "distilbert": {"hidden_dim": 64, **rates},
        "modernbert": {"intermediate_size": 64, "local_attention": 8, "global_attn_every_n_layers": 2, **special},
    }.get(family, {"intermediate_size": 64, "hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout})
    shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "max_position_embeddings": 64}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        initializer_range=0.1,
        **own,
        **shape | sizes,
    )
    torch.manual_seed(seed)
    getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_records(domain, count, seed, words=None, unanswerable=0.0):
    """Questions that a tiny model can learn: the answer is the context's one colour. Some need several windows."""
    rng, words, records = random.Random(f"{domain} {seed}"), words or DOMAINS[domain], []
    for number in range(count):
        before, after = (" ".join(rng.choices(words, k=rng.choice([2, 5, 9, 50]))) for _ in range(2))
        colour = "" if rng.random() < unanswerable else rng.choice(COLOURS)
        answers = {"text": [colour], "answer_start": [len(before) + 3]} if colour else {"text": [], "answer_start": []}
        question = f"what colour is the {rng.choice(words)} ?"
        context = f"{before} . {colour} {after} ."
        records.append(
            {"id": f"{domain}-{seed}-{number}", "question": question, "context": context, "answers": answers}
        )
    return records


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(path)


def make_data(folder, domains=DOMAINS, train=24, dev=8, **kwargs):
    for domain in domains:
        write_records(folder / "train" / f"{domain}.jsonl", make_records(domain, train, "train", **kwargs))
        write_records(folder / "dev" / f"{domain}.jsonl", make_records(domain, dev, "dev", **kwargs))
    return str(folder)


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def read_weights(folder):
    """A model's tensors, from one file or from shards."""
    from safetensors.torch import load

    files = sorted(Path(folder).glob("model*.safetensors"))
    return {name: value for path in files for name, value in load(path.read_bytes()).items()}


def flags(**values):
    """flags(seed=1, domain=["a", "b"], overwrite_output_dir=True) as a command line."""
    argv = []
    for name, value in values.items():
        argv += [f"--{name}", *([] if value is True else map(str, value if isinstance(value, list) else [value]))]
    return argv


def call(script, **values):
    """Run a script's main in this process, in fp32 unless told otherwise."""
    script.main(flags(**{"mixed_precision": "no", **values}))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, tiny_model, tiny_data):
    """A finished run of the main job. Tests that change it work on a copy."""
    import adapt

    run_dir = tmp_path_factory.mktemp("run")
    call(adapt, data_dir=tiny_data, run_dir=run_dir, model_name_or_path=tiny_model, learning_rate=1e-2)
    return run_dir
