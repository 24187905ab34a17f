import shutil
from dataclasses import asdict, replace

import pytest
import torch
import transformers
from conftest import call, make_data, make_model, make_tokenizer, read_json, read_jsonl
from hypothesis import given
from hypothesis import strategies as st

import run_moe
import train_icl
import train_qa
from qa_utils.data.examples import Example
from qa_utils.errors import UserError
from qa_utils.model.batches import Batch
from qa_utils.model.checkpoints import load_checkpoint
from qa_utils.model.demonstrations import MOST_PER_TOKEN, Demonstration, Retriever, make_pool
from qa_utils.model.encoder import make_top, prefix_fingerprints
from qa_utils.model.prompts import Prompt, PromptWindower, label_words
from qa_utils.model.readouts import POINTER_SCALE, Readout
from qa_utils.options import AnswerOptions, WindowOptions
from qa_utils.predict.loading import load_mixture
from qa_utils.run_dir import RunModels
from qa_utils.train.losses import label_word_loss

CPU = torch.device("cpu")
TEMPLATE = "is [MASK] the [MASK] ."
POOL = [
    Demonstration("what colour is the mast ?", "the mast is dark red .", 12, 20),
    Demonstration("what colour is the ripe plum ?", "the plum is blue .", 12, 16),
    Demonstration("the saw ?", "steel .", 0, 5),
]


def build(folder, head, family="distilbert", seed=0):
    """Room for demonstrations, and a label word for each position."""
    tokenizer = make_tokenizer([str(number) for number in range(160)])
    return make_model(folder, family, head, seed=seed, tokenizer=tokenizer, max_position_embeddings=160)


def prompted(model, **prompt):
    checkpoint = load_checkpoint(model, WindowOptions(), train_as="icl")
    checkpoint.settings = replace(checkpoint.settings, prompt=asdict(Prompt(TEMPLATE, **prompt)))
    return checkpoint


def load(**experts):
    paths = {name: str(path) for name, path in experts.items()}
    return load_mixture(RunModels(paths), CPU, AnswerOptions(routing="uniform", mixed_precision="no"), WindowOptions())


@pytest.fixture(scope="module")
def qa(tmp_path_factory):
    return build(tmp_path_factory.mktemp("qa"), "QuestionAnswering")


@pytest.fixture(scope="module")
def mlm(tmp_path_factory):
    return build(tmp_path_factory.mktemp("mlm"), "MaskedLM", seed=1)


@pytest.fixture(scope="module")
def fit(qa, mlm, tiny_data):
    def fit(output_dir, **changes):
        usual = {"data_dir": tiny_data, "model_name_or_path": qa, "mlm_head": mlm, "num_train_epochs": 1}
        call(train_icl, output_dir=output_dir, **usual | changes)
        return output_dir

    return fit


@pytest.fixture(scope="module")
def trained(fit, tmp_path_factory):
    return fit(
        tmp_path_factory.mktemp("icl"), template=TEMPLATE, demonstrations=1, learning_rate=1e-2, num_train_epochs=4
    )


@pytest.fixture(scope="module")
def demonstrating(mlm):
    return PromptWindower(prompted(mlm, demonstrations=3), POOL)


def test_the_pointer_learns_and_answers_as_it_did_in_training(trained, tiny_data, tmp_path):
    call(run_moe, generalist=trained, data_dir=tiny_data, output_dir=tmp_path)
    assert read_json(tmp_path / "all_results.json")["f1"] == pytest.approx(
        read_json(trained / "all_results.json")["f1"]
    )
    assert read_json(tmp_path / "all_results.json")["f1"] > 80


def test_position_words_learn_from_a_bare_model_with_nothing_frozen(fit, mlm, tiny_data, tmp_path):
    folder = fit(
        tmp_path / "icl",
        model_name_or_path=mlm,
        mlm_head="/unused",
        readout="positions",
        loss="window",
        learning_rate=3e-3,
        num_train_epochs=4,
    )
    assert read_json(folder / "run.json").items() >= {"freeze_layers": 0, "loss": "label_word_loss"}.items()
    epochs = read_json(folder / "history.json")["epochs"]
    assert epochs[-1]["train_loss"] < 0.7 * epochs[0]["train_loss"]
    call(run_moe, generalist=folder, data_dir=tiny_data, output_dir=tmp_path)
    assert read_json(tmp_path / "all_results.json")["f1"] == pytest.approx(max(epoch["f1"] for epoch in epochs))


def test_the_checkpoint_is_a_whole_masked_lm_with_the_starting_trunk(trained, qa):
    model, report = transformers.AutoModelForMaskedLM.from_pretrained(trained, output_loading_info=True)
    assert not report["missing_keys"]
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    ours, theirs = prefix_fingerprints(model), prefix_fingerprints(load_checkpoint(qa, WindowOptions()).model)
    assert ours[:3] == theirs[:3]
    assert ours[3] != theirs[3]


@pytest.mark.parametrize("family", ["distilbert", "bert", "roberta", "modernbert"])
def test_the_read_outs_and_the_reports_loss_match_transformers_own_masked_lm(family, tmp_path):
    folder = build(tmp_path, "MaskedLM", family)
    reference = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    positions, pointer = prompted(folder, readout="positions"), prompted(folder)
    examples = [Example("a", "what colour ?", "the red apple ."), Example("b", "the [MASK] ?", "a dark blue sail .")]
    windower = PromptWindower(positions, [])
    windows = [question.windows[0] for question in windower(examples)]
    windows[0].answers = [(windows[0].context_start + 1, windows[0].context_start + 2)]
    batch = Batch(windows, CPU)
    likelihoods, pointed = (make_top(each.model, Readout(each), 0)(batch, None) for each in (positions, pointer))
    losses = label_word_loss(likelihoods, batch, [[window] for window in windows], False)

    labels = label_words(positions.tokenizer, 159 if family == "roberta" else 160)
    transformed = []
    reference.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: transformed.append(inputs[0][0]))
    for window, targets, loss, logits in zip(
        windows, [windows[0].answers[0], (0, 0)], losses, pointed.split(batch.lengths), strict=True
    ):
        alone = Batch([window], CPU)
        types = {"token_type_ids": alone.token_type_ids[None]} if family in ("bert", "roberta") else {}
        output = reference(input_ids=alone.input_ids[None], **types, output_hidden_states=True)
        masks = alone.input_ids == windower.mask
        expected = torch.nn.functional.cross_entropy(
            output.logits[0, masks][:, labels], torch.tensor(targets), reduction="sum"
        )
        torch.testing.assert_close(loss, expected)
        scores = output.hidden_states[-1][0] @ transformed[-1][masks].T
        torch.testing.assert_close(logits, scores * POINTER_SCALE / 32**0.5)


def test_label_words_are_numerals_then_other_words_and_never_special():
    tokenizer = make_tokenizer(["007", "25", "11", "٣"])
    words = tokenizer.convert_ids_to_tokens(label_words(tokenizer, 64))
    assert words[:12] == [*"0123456789", "11", "25"]
    assert len(set(words) - set(tokenizer.all_special_tokens)) == 64
    with pytest.raises(UserError, match="512 label words"):
        label_words(tokenizer, 512)


@pytest.mark.parametrize("ignore", [{}, {"ignore_qa_head": True}])
def test_training_starts_from_the_borrowed_head_and_the_qa_head(fit, qa, mlm, tmp_path, ignore):
    checkpoint = load_checkpoint(fit(tmp_path, learning_rate=0, max_train_samples=2, **ignore), WindowOptions())
    lender, span_model = prompted(mlm).model, load_checkpoint(qa, WindowOptions()).model
    assert torch.equal(checkpoint.model.vocab_transform.weight, lender.vocab_transform.weight)
    assert torch.equal(Readout.load(checkpoint).query, span_model.qa_outputs.weight * (not ignore))


def test_continuing_keeps_the_head_and_the_prompt_and_shows_the_new_examples(fit, trained, tmp_path):
    data = make_data(tmp_path / "data", ["ships"], train=6)
    folder = fit(tmp_path / "icl", model_name_or_path=trained, mlm_head="/unused", data_dir=data, learning_rate=0)
    for name in ("model.safetensors", "readout.safetensors"):
        assert (folder / name).read_bytes() == (trained / name).read_bytes()
    assert read_json(folder / "config.json")["qa_settings"]["prompt"] == asdict(Prompt(TEMPLATE, demonstrations=1))
    assert len(read_jsonl(folder / "demonstrations.jsonl")) == 6
    with pytest.raises(UserError, match="trained with --readout pointer"):
        fit(tmp_path / "other", model_name_or_path=trained, readout="positions")


def test_another_prompt_is_another_run_and_replacing_one_leaves_none_of_its_text(fit, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "icl")
    with pytest.raises(UserError, match="demonstrations was 1 and is now 0"):
        fit(folder, template=TEMPLATE, learning_rate=1e-2, num_train_epochs=4)
    fit(folder, overwrite_output_dir=True, max_train_samples=2)
    assert read_jsonl(folder / "demonstrations.jsonl") == []


def test_a_plain_model_in_a_prompted_ones_place_leaves_none_of_its_text(trained, tiny_model, tiny_data, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    job = {"data_dir": tiny_data, "model_name_or_path": tiny_model, "max_train_samples": 2}
    call(train_qa, **job, output_dir=folder, overwrite_output_dir=True)
    assert not {"demonstrations.jsonl", "readout.safetensors"} & {path.name for path in folder.iterdir()}


def test_equal_prompts_blend_on_one_trunk_and_others_are_refused(fit, trained, qa, tmp_path):
    other = fit(tmp_path, template=TEMPLATE, demonstrations=1, seed=1)
    mixture = load(a=trained, b=other)
    assert mixture.experts["a"].network.trunk is mixture.experts["b"].network.trunk is not None
    assert mixture.answer([Example("0", "what colour is the pear ?", "ripe pear . red peel .")])[0].answer == "red"
    with pytest.raises(UserError, match="prompts or windows differ"):
        load(a=trained, b=qa)


@pytest.mark.parametrize("name", ["readout.safetensors", "demonstrations.jsonl"])
def test_a_damaged_or_missing_side_file_is_named(trained, tmp_path, name):
    folder = shutil.copytree(trained, tmp_path / "icl")
    for damage in (lambda path: path.write_text("{"), lambda path: path.unlink()):
        damage(folder / name)
        with pytest.raises(UserError, match=f"is broken: cannot load {name}"):
            load(a=folder)


def test_bad_flags_are_refused_before_anything_is_written(fit, qa, tmp_path):
    other_vocabulary = make_model(tmp_path / "small", head="MaskedLM")
    electra = make_model(tmp_path / "electra", "electra", "MaskedLM")
    for changes, message in [
        ({"template": "from [MASK] on"}, "twice"),
        ({"demonstrations": -1}, "--demonstrations must be"),
        ({"mlm_head": qa}, "has none either"),
        ({"mlm_head": other_vocabulary}, "another architecture or vocabulary"),
        ({"model_name_or_path": electra}, "this model is electra"),
    ]:
        with pytest.raises(UserError, match=message):
            fit(tmp_path / "out", **changes)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("readout", "slots"), [("pointer", "dark the red"), ("positions", "28 the 29")])
def test_a_demonstration_is_a_question_with_the_prompt_filled_in_and_its_sentence(mlm, readout, slots):
    checkpoint = prompted(mlm, readout=readout, demonstrations=1)
    (question,) = PromptWindower(checkpoint, POOL)([Example("0", "what colour is the dark mast ?", "grey rope")])
    tokens = checkpoint.tokenizer.convert_ids_to_tokens(question.windows[0].input_ids)
    assert " ".join(tokens) == (
        "[CLS] what colour is the dark mast ? is [MASK] the [MASK] . [SEP] "
        f"what colour is the mast ? is {slots} . the mast is dark red . [SEP] grey rope [SEP]"
    )
    assert tokens[28:30] == ["dark", "red"]


texts = st.lists(st.sampled_from(["what", "the", "mast", "saw", "?", "[MASK]", "[SEP]", "é"]), min_size=1, max_size=12)


@given(question=texts, context=texts, repeats=st.integers(1, 30))
def test_windows_hold_two_masks_fit_and_cover_the_context(demonstrating, question, context, repeats):
    (cut,) = demonstrating([Example("0", " ".join(question), " ".join(context * repeats))])
    covered = set()
    for window in cut.windows:
        assert len(window) <= 160
        assert list(window.input_ids).count(demonstrating.mask) == 2
        tokens = range(window.first_token, window.first_token + window.context_length)
        assert list(window.input_ids[window.context]) == list(cut.context.ids[tokens])
        covered.update(tokens)
    assert len(covered) == len(cut.context.ids)


def test_a_demonstration_that_does_not_fit_gives_way_to_the_next(mlm):
    checkpoint = prompted(mlm, demonstrations=2)
    pool = [Demonstration("what colour is the deck", "red " * 60, 0, 3), *POOL]
    (prefix,) = PromptWindower(checkpoint, pool).prefixes([Example("0", "what colour is the deck ?", "grey")])
    shown = checkpoint.tokenizer.decode(prefix).split("[SEP]")[1:-1]
    assert len(shown) == 2
    assert "mast" in shown[0]
    assert "plum" in shown[1]


def test_the_pool_holds_each_answers_sentences_once():
    context = "The hull is grey. The mast is red. It is tall. The deck is wet."
    one, two = Example("1", "Mast?", context, spans=((30, 33),)), Example("2", "Both?", context, spans=((30, 37),))
    copy, unanswerable = (
        replace(one, id="1~aug-synonym-0-1", context=context.replace("wet", "damp")),
        Example("3", "Sail?", context, ()),
    )
    assert [each[:4] for each in make_pool([one, two, copy, unanswerable])] == [
        ("Mast?", "The mast is red.", 12, 15),
        ("Both?", "The mast is red. It is tall.", 12, 19),
    ]


def test_retrieval_prefers_rare_words_and_never_shows_the_question_or_its_context(demonstrating):
    def similar(question, context="grey"):
        return [POOL.index(found) for found in demonstrating.retriever.similar(Example("0", question, context))]

    assert similar("what saw") == [2, 0, 1]
    assert similar("What colour  is the MAST ?") == [1, 2]
    assert similar("what saw", "Swapped words. The mast is\ndark red . More.") == [2, 1]
    assert similar("rope") == []


def test_a_search_looks_at_a_bounded_part_of_a_large_pool(demonstrating):
    pool = [Demonstration(f"what {number}", "red", 0, 3) for number in range(3000)] + POOL
    found = list(Retriever(pool, demonstrating.tokenize).similar(Example("0", "what mast", "grey")))
    assert found[0] == POOL[0]
    assert len(found) <= MOST_PER_TOKEN + 1


def test_an_augmented_copy_is_not_shown_a_sibling_whose_sentence_it_reworded():
    first = Example("1", "what is red ?", "The plum is red. The mast is blue.", ("plum",), ((4, 8),))
    sibling = Example("2", "what is blue ?", first.context, ("mast",), ((21, 25),))
    copy = Example("1~aug-swap-0-1", first.question, "The plum is red. The is mast blue.", ("plum",), ((4, 8),))
    stranger = Example("3", "what is green ?", "the saw is green .", ("saw",), ((4, 7),))
    pool = make_pool([first, sibling, stranger, copy])
    retriever = Retriever(pool, lambda texts: [[len(word) for word in text.split()] for text in texts])
    assert [each.question for each in retriever.similar(copy)] == [stranger.question]
