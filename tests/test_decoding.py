"""The decoder against brute force, the losses against their definitions, and the scorer against worked cases."""

import re
import tracemalloc
from unittest import mock

import evaluate
import numpy as np
import pytest
import torch
from conftest import REPO, make_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from qa_utils.data.examples import Example
from qa_utils.data.labels import training_windows
from qa_utils.data.windows import Windower
from qa_utils.metrics import answer_outline, answer_words, score_answer, score_routes, summarize_scores
from qa_utils.model.batches import Batch
from qa_utils.predict.calibration import fit_null_threshold
from qa_utils.predict.decoding import SpanScores, best_spans, length_scores, list_answers
from qa_utils.train.losses import question_loss, window_loss

WINDOWER = Windower(make_tokenizer(), max_seq_length=16, doc_stride=4)
LONG = "red apple . " * 9 + "ripe plum"


def ask(context, spans=()):
    return WINDOWER([Example("0", "what ?", context, spans=spans)])[0]


def brute_force(question, logits, prior, max_words):
    """The best logit, and the best span of each text with its probability."""
    scores, best_logit, max_tokens = {}, -np.inf, len(prior)
    for window, own in zip(question.windows, logits, strict=True):
        for first in range(window.context_length):
            for last in range(first, min(first + max_tokens, window.context_length)):
                span = question.offsets[window.first_token + first, 0], question.offsets[window.first_token + last, 1]
                context = question.example.context
                cuts_word = any(re.fullmatch(r"\w\w", context[max(0, edge - 1) : edge + 1]) for edge in span)
                text = context[slice(*span)]
                if len(text.split()) <= (max_words or max_tokens) and not cuts_word and re.search(r"\w", text):
                    logit = own[window.context_start + first, 0] + own[window.context_start + last, 1]
                    scores[span] = max(float(logit + prior[last - first]), scores.get(span, -np.inf))
                    best_logit = max(best_logit, logit)
    total, distinct = np.logaddexp.reduce(list(scores.values())), {}
    for span in sorted(scores, key=lambda span: (-scores[span], span)):
        distinct.setdefault(question.example.context[slice(*span)], (*span, np.exp(scores[span] - total)))
    return best_logit, [(text, *rest) for text, rest in distinct.items()]


@given(
    st.lists(st.sampled_from(["red ", "xyz ", "pear\n", "well-", "é ", ". "]), max_size=40),
    st.integers(1, 20),
    st.none() | st.integers(1, 4),
    st.integers(1, 12) | st.just(300),
    st.integers(0, 1000),
    st.sampled_from([1, 50, 10_000]),
    st.sampled_from([1, 32]),
    st.sampled_from([0, 1, 5, 400]),  # all spans tie, up to logits whose exponentials overflow
    st.sampled_from([0, 4]),
)
def test_the_decoder_equals_brute_force(words, max_tokens, max_words, count, seed, block, top, spread, penalty):
    question, rng = ask("".join(words)), np.random.default_rng(seed)
    logits = [rng.normal(0, spread, (len(window), 2)).astype(np.float32) for window in question.windows]
    prior = -penalty * rng.random(max_tokens, np.float32)
    with mock.patch.multiple("qa_utils.predict.decoding", BLOCK_ENTRIES=block, TOP_SPANS=top):
        scores = SpanScores(question, logits, prior, max_words)
        assert scores.best_logit == brute_force(question, logits, prior, max_words)[0]
        spans = best_spans(scores, count)
    expected = brute_force(question, logits, prior, max_words)[1][:count]
    assert [(span.answer, span.start, span.end) for span in spans] == [row[:3] for row in expected]
    assert [span.score for span in spans] == pytest.approx(
        [row[3] for row in expected], rel=1e-3 if spread > 5 else 1e-4
    )


def test_a_window_of_nans_leaves_the_other_windows_their_answers():
    question = ask(LONG)
    logits = [np.zeros((len(window), 2), np.float32) for window in question.windows]
    logits[0][:], logits[-1][question.windows[-1].context][-1] = np.nan, 20
    (span,) = best_spans(SpanScores(question, logits, np.zeros(30, np.float32), None), 1)
    assert (span.answer, span.score) == ("plum", pytest.approx(1))


@given(st.text() | st.lists(st.sampled_from(["The", "an", "a", "İ", "K", "b7", " ", "\x1f", "-", "“"])).map("".join))
def test_an_outline_depends_on_the_words_alone(text):
    assert answer_outline(text) == answer_outline(" ".join(answer_words(text)))


@pytest.mark.parametrize(("window", "token", "expected"), [(0, 0, (0, 3)), (-1, -1, (len(LONG) - 4, len(LONG)))])
def test_one_token_answers_at_both_ends_of_the_context(window, token, expected):
    question = ask(LONG)
    logits = [np.full((len(each), 2), 99, np.float32) for each in question.windows]  # the question must not win
    for each, own in zip(question.windows, logits, strict=True):
        own[each.context] = 0
    logits[window][question.windows[window].context][token] = 5
    (span,) = best_spans(SpanScores(question, logits, np.zeros(30, np.float32), None), 1)
    assert len(logits) > 2
    assert (span.start, span.end) == expected


def labelled_batch(spans, every_occurrence):
    windows = training_windows(ask(LONG, spans), WINDOWER, every_occurrence, 99)
    batch = Batch(windows, torch.device("cpu"))
    return windows, batch, torch.randn(sum(batch.lengths), 2, generator=torch.Generator().manual_seed(0))


def test_window_loss_is_transformers_cross_entropy():
    windows, batch, logits = labelled_batch(((4, 9),), every_occurrence=False)
    targets = [(5, 5), *[(0, 0)] * (len(windows) - 1)]
    expected = [
        cross_entropy(own.T, torch.tensor(at)) for own, at in zip(logits.split(batch.lengths), targets, strict=True)
    ]
    torch.testing.assert_close(window_loss(logits, batch, [[w] for w in windows], False), torch.stack(expected))


@pytest.mark.parametrize(("spans", "can_abstain"), [(((0, 9),), False), (((0, 9),), True), ((), True)])
def test_question_loss_normalises_over_windows_and_sums_over_occurrences(spans, can_abstain):
    windows, batch, logits = labelled_batch(spans, every_occurrence=True)
    pairs = list(zip(windows, logits.exp().split(batch.lengths), strict=True))
    null = min((own[0] for _, own in pairs), key=torch.prod) * can_abstain
    total = sum(own[window.context].sum(0) for window, own in pairs) + null
    right = [(own[label.first, 0] * own[label.last, 1], label) for window, own in pairs for label in window.answers]
    assert len(right) >= 9 * len(spans)
    anywhere, marked = sum(p for p, _ in right), sum(p for p, label in right if label.is_marked)
    credit = anywhere**0.75 * marked**0.25 if spans else null.prod()
    expected = -(credit / total.prod()).log() / 2
    torch.testing.assert_close(question_loss(logits, batch, [windows], can_abstain), expected[None])


@pytest.mark.parametrize(
    ("prediction", "golds", "expected"),
    [
        ("The  Tenant.", ["tenant"], (1, 1)),
        ("red red apple", ["plum", "a red apple pie"], (0, 2 / 3)),
        ("theatre", ["atre"], (0, 0)),
        ("well-known", ["wellknown"], (1, 1)),
        ("", ["plum"], (0, 0)),
        ("", [], (1, 1)),
        ("plum", [], (0, 0)),
    ],
)
def test_squad_rules(prediction, golds, expected):
    assert score_answer(prediction, golds) == pytest.approx(expected)


def test_the_metric_loads_through_evaluate(tmp_path):
    metric = evaluate.load(str(REPO / "qa_utils/squad_metric.py"), cache_dir=tmp_path)
    results = metric.compute(predictions=["red apple", ""], references=[["apple"], []])
    assert results == pytest.approx({"exact_match": 50, "f1": 250 / 3})


@given(st.lists(st.tuples(st.integers(-3, 3), st.sampled_from([(), ("red",), ("plum",), ("red plum",)])), min_size=1))
def test_no_threshold_beats_the_fitted_one_by_more_than_a_question(questions):
    margins, golds = zip(*questions, strict=True)

    def balanced(threshold):
        scores = [score_answer("" if margin > threshold else "red", gold) for margin, gold in questions]
        return summarize_scores(scores, golds).get("balanced_f1", 0)

    fitted = fit_null_threshold(["red"] * len(golds), margins, golds)
    assert balanced(fitted) >= max(map(balanced, range(-4, 4))) - 100 / len(golds) - 1e-6


def test_abstaining_on_everything_is_neither_fitted_nor_hidden():
    golds = [("red",)] * 4 + [()] * 16
    margins = [-1, -1, 3, 3, *[-2] * 4, *[4] * 12]
    assert fit_null_threshold(["red", "plum", "plum", "plum", *["red"] * 16], margins, golds) > -1
    summary = summarize_scores([score_answer("", gold) for gold in golds], golds)
    assert (summary["f1"], summary["answerable"]["f1"], summary["unanswerable"]["f1"]) == (80, 0, 100)
    assert summary["balanced_f1"] == 0


def test_the_marked_place_teaches_more_than_its_look_alike():
    windows = training_windows(ask("red pear . red plum", ((11, 14),)), WINDOWER, True, 99)
    logits = torch.zeros(len(windows[0]), 2, requires_grad=True)
    question_loss(logits, Batch(windows, torch.device("cpu")), [windows], False).backward()
    look_alike, _, _, marked, _ = -logits.grad[windows[0].context, 0]
    assert marked > 1.5 * look_alike > 0


def cell(context, *answers):
    spans = tuple((context.index(text), context.index(text) + len(text)) for text in answers)
    return WINDOWER([Example("0", "what ?", context, answers, spans, is_cell=True)])[0]


@pytest.mark.parametrize("answers", [("red apple", "blue plum"), ("red apple . pear " + "seed " * 20 + "blue plum",)])
def test_what_the_loss_teaches_a_cell_is_what_the_decoder_lists(answers):
    question = cell("ripe . red apple . pear " + "seed " * 20 + "blue plum . juice", *answers)
    windows = training_windows(question, WINDOWER, True, 99)
    assert windows == question.windows
    batch = Batch(windows, torch.device("cpu"))
    logits = torch.zeros(sum(batch.lengths), 2, requires_grad=True)
    for _ in range(100):
        loss = question_loss(logits, batch, [windows], True)
        logits.data -= 10 * torch.autograd.grad(loss, logits)[0]
    assert loss < 0.1  # which two answers that competed could not reach
    own = [each.numpy() for each in logits.detach().split(batch.lengths)]
    scores = SpanScores(question, own, np.zeros(100, np.float32), None)
    assert {span.answer for span in list_answers(scores, scores.best_logit - 4)} == set(answers)


def test_no_length_is_ruled_out_by_a_hundred_short_answers():
    prior = 0.25 * length_scores([0.0, 0.3], 64)
    assert prior.argmax() == 0 and prior.max() - prior.min() < 4


def test_memory_stays_flat_on_a_long_context_with_long_answers():
    (question,) = Windower(make_tokenizer(), 384, 128)([Example("0", "what ?", "red " * 100_000)])
    logits = [np.zeros((len(window), 2), np.float32) for window in question.windows]
    tracemalloc.start()
    best_spans(SpanScores(question, logits, np.zeros(384, np.float32), None), 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6  # all spans at once would take 150 MB


def test_route_scores():
    results = score_routes(list("aaab"), list("aabb"), ["a", "b"])
    assert results.pop("confusion_matrix") == {"a": {"a": 2, "b": 0}, "b": {"a": 1, "b": 1}}
    assert results == pytest.approx({"accuracy": 75, "precision": 250 / 3})
