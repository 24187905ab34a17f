"""Windows, their labels, and the Arrow files that hold them."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import make_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer
from transformers import RobertaTokenizer

from qa_utils.data.examples import Example
from qa_utils.data.labels import occurrences, training_windows
from qa_utils.data.windows import Windower
from qa_utils.errors import UserError
from qa_utils.runtime import start_processes
from qa_utils.train.dataset import TrainingSet

TOKENIZER = make_tokenizer()
words = st.lists(st.sampled_from(["red", "apple", "Pear", "xyz", "café", "42", ".", "漢"]), min_size=1, max_size=80)


def make_windower(length=24, stride=6, tokenizer=TOKENIZER):
    return Windower(tokenizer, length, stride)


@given(words, st.integers(20, 40), st.integers(0, 10))
def test_windows_cover_the_context_and_overlap_by_the_stride(context, length, stride):
    text = " ".join(context)
    (question,) = make_windower(length, stride)([Example("0", "what colour ?", text)])
    tokens = TOKENIZER(text, add_special_tokens=False).input_ids
    prefix, covered = TOKENIZER("what colour ?").input_ids, 0
    for window in question.windows:
        assert window.first_token == (covered - stride if covered else 0)
        covered = window.first_token + window.context_length
        assert window.input_ids.tolist() == [*prefix, *tokens[window.first_token : covered], TOKENIZER.sep_token_id]
        assert len(window) == length or (len(window) < length and covered == len(tokens))
    assert covered == len(tokens)


def test_a_byte_level_tokenizer_gets_its_own_special_tokens():
    trainer = ByteLevelBPETokenizer()
    trainer.train_from_iterator(["red apple"], special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    tokenizer = RobertaTokenizer(vocab=trainer.get_vocab(), merges=[])
    expected = tokenizer("why?", "red café").input_ids
    (question,) = make_windower(tokenizer=tokenizer)([Example("0", "why?", "red café")])
    assert question.windows[0].input_ids.tolist() == expected


def test_special_tokens_in_users_text_are_text():
    (question,) = make_windower(40)([Example("0", "[MASK] ?", "red [SEP] blue")])
    ids = question.windows[0].input_ids.tolist()
    assert (ids.count(TOKENIZER.sep_token_id), ids.count(TOKENIZER.mask_token_id)) == (2, 0)


@given(words, st.data(), st.booleans(), st.integers(1, 4))
def test_labels_point_at_the_answer_and_survive_the_cap(context, data, every_occurrence, limit):
    first = data.draw(st.integers(0, len(context) - 1))
    answer = " ".join(context[first : first + data.draw(st.integers(1, 4))])
    start = len("".join(word + " " for word in context[:first]))
    example = Example("0", "what ?", " ".join(context), (answer,), ((start, start + len(answer)),))
    windower = make_windower(stride=2)  # so that some answers fall between windows
    (question,) = windower([example])
    windows = training_windows(question, windower, every_occurrence, limit)
    labelled = set()
    for window in windows:
        for *positions, _, _ in window.answers:
            begin, end = (at - window.context_start + window.first_token for at in positions)
            assert window.context.start <= positions[0] <= positions[1] < window.context.stop
            labelled.add((question.offsets[begin, 0], question.offsets[end, 1]))
    assert len(windows) <= limit
    assert example.spans[0] in labelled
    assert {example.context[a:b].lower() for a, b in labelled} == {answer.lower()}
    assert every_occurrence or len(labelled) == 1


def test_occurrences_are_whole_words_in_any_case():
    example = Example("0", "?", "red, Red and tired reds", ("red",), ((0, 3),))
    assert set(occurrences(example.context, example.spans)) == {(0, 3), (5, 8)}
    assert set(occurrences("500, $4,500 and 500,000", [(0, 3)])) == {(0, 3)}


def test_a_question_or_stride_that_leaves_no_room_is_named():
    with pytest.raises(UserError, match=r"f\.csv: question 'q7': the question takes 32 tokens"):
        make_windower()([Example("q7", "red " * 30, "blue", source="f.csv")])
    with pytest.raises(UserError, match="--doc_stride 24 leaves no room"):
        make_windower(stride=24)


def test_training_windows_are_cached_by_content_and_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("QA_ADAPT_CACHE", str(tmp_path))
    start_processes()
    examples = [
        Example(str(n), "what ?", "apple " * 10 * n + "dark red", ("dark red",), ((60 * n, 60 * n + 8),))
        for n in range(4)
    ]

    def files(examples, windower):
        return TrainingSet([(examples, [])], windower, 6), len(list(tmp_path.glob("windows/*.arrow")))

    data, count = files(examples, make_windower())
    assert (count, data.longest_answer, data.can_abstain) == (1, 2, False)
    assert [len(data[item]) for item in range(4)] == [1, 1, 2, 2]
    assert data.sizes.tolist() == [sum(map(len, data[item])) for item in range(4)]
    assert files([replace(example, source="moved") for example in examples], make_windower())[1] == 1
    assert files([replace(example, question="is ?") for example in examples], make_windower())[1] == 2
    assert files(examples, make_windower(stride=5))[1] == 3


@given(st.lists(st.text("a5.,- \n\u0301\u200b中", max_size=8), min_size=1, max_size=5), st.booleans())
def test_a_context_is_tokenized_the_same_whatever_stands_beside_it(contexts, is_cell):
    windower = Windower(make_tokenizer(), 16, 4)
    examples = [Example("0", "what ?", context, is_cell=is_cell) for context in contexts]
    for example, question in zip(examples, windower(examples), strict=True):
        together, alone = question.context, windower([example])[0].context
        assert (together.ids.tolist(), together.regions) == (alone.ids.tolist(), alone.regions)
        assert together.edges.offsets.tolist() == alone.edges.offsets.tolist()
        assert together.edges.is_edge.tolist() == alone.edges.is_edge.tolist()
        to_end = np.arange(len(alone.ids), 0, -1)  # content past the end is as good as none
        assert np.minimum(together.edges.to_content, to_end).tolist() == alone.edges.to_content.tolist()
