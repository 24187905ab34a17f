"""What an answer may be, whatever the model and its tokenizer."""

import json
import unicodedata

import numpy as np
import pytest
import torch
from conftest import call, make_data, make_model, make_records, make_tokenizer, read_json, read_jsonl, write_records
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    AlbertTokenizer,
    AutoModelForQuestionAnswering,
    DebertaV2Tokenizer,
    RobertaTokenizer,
    XLNetTokenizer,
)

import run_moe
import train_qa
from qa_utils import UserError, load
from qa_utils.data.examples import Example
from qa_utils.data.windows import Windower
from qa_utils.data.words import is_whole
from qa_utils.predict.decoding import SpanScores, best_spans
from qa_utils.predict.mixture import SILENT_CONTEXT, expert_logits

QUESTION = "what colour is the plum ?"
PIECES = ["▁", "▁apple", "▁pear", "▁red", "▁plum", "▁what", *"abcdefghijklmnopqrstuvwxyz?."]


def byte_level():
    trainer = ByteLevelBPETokenizer()
    trainer.train_from_iterator(["red"], special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    return RobertaTokenizer(vocab=trainer.get_vocab(), merges=[])


def unigram(kind, special):
    return kind(vocab=[(token, -1.0) for token in [*special.split(), *PIECES]])


DEBERTA = unigram(DebertaV2Tokenizer, "[PAD] [CLS] [SEP] [UNK] [MASK]")
WINDOWERS = [Windower(tokenizer, 64, 24) for tokenizer in (make_tokenizer(), byte_level(), DEBERTA)]
WORDS = ["Mara", "cafe\u0301", "підписала", "40,000", "B12", "co\u00adop", "किताब", "كتاب"]
GAPS = [" ", "\n", "\r\n\r\n", ". ", " — ", "\u00a0"]


def every_answer(windower, example):
    (question,) = windower([example])
    logits = [np.random.default_rng(0).normal(size=(len(w), 2)).astype(np.float32) for w in question.windows]
    return best_spans(SpanScores(question, logits, np.zeros(64, np.float32), None), 10_000)


@given(st.sampled_from(WINDOWERS), st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from(GAPS)), max_size=4))
def test_every_answer_is_whole_words_and_every_word_can_be_one(windower, parts):
    context, words = "\n", []
    for word, gap in parts:
        words.append((len(context), len(context) + len(word)))
        context += word + gap
    spans = every_answer(windower, Example("0", "?", context))
    for span in spans:
        assert span.answer == span.answer.strip() == context[span.start : span.end]
        assert any(unicodedata.category(character)[0] in "LN" for character in span.answer)
        assert not any(start < edge < end for start, end in words for edge in (span.start, span.end))
    if windower is not WINDOWERS[2]:  # which makes one unknown token of several words
        assert {span.answer for span in spans} >= {word for word, _ in parts}


@pytest.mark.parametrize("windower", WINDOWERS[:2])
def test_text_without_spaces_can_be_cut_between_any_two_characters(windower):
    answers = {span.answer for span in every_answer(windower, Example("0", "?", "他在北京住了1998年。"))}
    assert {"北京", "京", "1998", "1998年"} <= answers and not {"199", "。"} & answers


def test_labels_follow_the_same_rule_but_may_leave_out_a_unit():
    assert [is_whole("a party of 40,000 in 5km", span) for span in [(3, 6), (11, 13), (11, 17), (21, 22)]] == [
        False,
        False,
        True,
        True,
    ]


def test_no_answer_runs_from_one_context_into_the_next():
    example = Example.asked("what ?", ["apple pear", "red plum"])
    answers = {span.answer for span in every_answer(WINDOWERS[2], example)}
    assert answers == {"apple", "pear", "apple pear", "red", "plum", "red plum"}


def test_the_order_of_contexts_changes_neither_the_route_nor_the_answer(tiny_run):
    model = load(tiny_run)
    for records in zip(*(make_records(domain, 10, "order") for domain in ("fruit", "ships", "tools")), strict=True):
        contexts = [record["context"] for record in records]
        forward, backward = (model.ask(QUESTION, own) for own in (contexts, contexts[::-1]))
        assert (forward.answer, forward.expert, forward.context_index) == (
            backward.answer,
            backward.expert,
            2 - backward.context_index,
        )
        assert forward.gate_confidence == pytest.approx(backward.gate_confidence, abs=1e-4)


@pytest.mark.parametrize("family", ["albert", "xlnet"])
def test_segment_ids_are_the_tokenizers_own(tmp_path, family):
    from transformers import AutoConfig

    if family == "albert":
        tokenizer, sizes = (
            unigram(AlbertTokenizer, "<pad> <unk> [CLS] [SEP] [MASK]"),
            {
                "embedding_size": 16,
                "hidden_size": 32,
                "num_attention_heads": 2,
                "intermediate_size": 32,
                "num_hidden_layers": 2,
            },
        )
    else:
        tokenizer, sizes = (
            unigram(XLNetTokenizer, "<unk> <s> </s> <cls> <sep> <pad> <mask>"),
            {"d_model": 32, "n_head": 2, "d_inner": 32, "n_layer": 2},
        )
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), initializer_range=0.5, **sizes)
    plain = AutoModelForQuestionAnswering.from_config(config).eval()
    plain.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    inputs = tokenizer("what ?", "red plum", return_token_type_ids=True, return_tensors="pt")
    output = plain(**inputs)
    (expert,) = load(tmp_path, mixed_precision="no").mixture.experts.values()
    (window,) = expert.windower([Example("0", "what ?", "red plum")])[0].windows
    expected = torch.stack([output.start_logits[0], output.end_logits[0]], -1).detach()
    np.testing.assert_allclose(expert_logits([expert.network], [window])[window][0], expected, atol=1e-4)


def forget_settings(folder):
    config = read_json(folder / "config.json")
    del config["qa_settings"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("unanswerable", [0, 0.4])
def test_a_model_from_elsewhere_abstains_exactly_if_it_was_trained_to(tmp_path, unanswerable):
    data = make_data(tmp_path / "data", ["fruit"], train=80, unanswerable=unanswerable, words=SILENT_CONTEXT.split())
    start = make_model(tmp_path / "start", max_position_embeddings=512)
    job = {"loss": "window", "max_seq_length": 512, "freeze_layers": 0, "learning_rate": 1e-2}  # as SQuAD's models are
    call(train_qa, **job, data_dir=data, model_name_or_path=start, output_dir=tmp_path / "model")
    model = load(forget_settings(tmp_path / "model"))
    assert model.ask(QUESTION, "Mill Lane . red bread").answer == "red"
    assert bool(model.ask(QUESTION, "Mill Lane . sells bread").answer) == (not unanswerable)


def test_short_training_answers_do_not_cut_off_a_long_one(tiny_run, tiny_model):
    context = " ".join(f"{a} {b}" for a in "abcde" for b in "1234")
    for model in (tiny_run, tiny_model):
        assert context in [span.answer for span in load(model, n_best_size=1000).ask(QUESTION, context).n_best]


def test_a_threshold_must_be_a_number_and_an_endless_one_writes_valid_json(tmp_path, tiny_model):
    job = {"generalist": tiny_model, "predict_file": write_records(tmp_path / "q.jsonl", make_records("fruit", 2, 0))}
    with pytest.raises(UserError, match="must be a number, not nan"):
        call(run_moe, **job, null_score_diff_threshold="nan", output_dir=tmp_path / "out")
    call(run_moe, **job, null_score_diff_threshold="inf", output_dir=tmp_path / "out")
    assert all(row["answer"] and 0 <= row["score"] <= 1 for row in read_jsonl(tmp_path / "out/answers.jsonl"))


@given(st.lists(st.tuples(st.sampled_from(WORDS), st.text(" \n\t\u00a0", min_size=1, max_size=4)), max_size=6))
def test_a_documents_layout_changes_neither_its_tokens_nor_its_answers(parts):
    texts = "".join(word + gap for word, gap in parts), "".join(word + " " for word, _ in parts)
    cells = [Example("0", "?", text, is_cell=True) for text in texts]
    laid_out, plain = WINDOWERS[1](cells)
    assert laid_out.context.ids.tolist() == plain.context.ids.tolist()
    answers = [{" ".join(span.answer.split()) for span in every_answer(WINDOWERS[1], cell)} for cell in cells]
    assert answers[0] == answers[1]
