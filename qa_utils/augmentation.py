"""Three ways to reword English sentences that leave names, numbers and negations alone."""

import math
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

from qa_utils.errors import UserError
from qa_utils.options import Precision

NEGATION = r"no|not|never|none|nor|neither|nothing|nobody|cannot|without"
NUMBER = (
    r"zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|twenty|forty|first|second|third|half|twice"
    r"|(?:thir|four|fif|six|seven|eigh|nine?)(?:th|teen|teenth|ty)|tenth|(?:dozen|hundred|thousand|[mb]illion)s?"
)
# A word that may change: in lower case, neither a negation nor a number, and without a hyphen or an apostrophe.
PLAIN_WORD = rf"(?!(?:{NEGATION}|{NUMBER})\b)[a-z]+(?=[.,;:!?]?(?!\S))"
# Consecutive plain words. The first branch skips the lower-case words inside a name, as in "Bank of the West".
PLAIN_RUN = re.compile(
    r"(?<!\S)(?:\W?[A-Z]\S*(?: (?:of|the|and|for|in|on|upon|van|von|der|de|del|da|du|la|bin)){1,3}(?= [A-Z])"
    rf"|(?P<run>{PLAIN_WORD}(?: {PLAIN_WORD})*))"
)
CHANGED_FRACTION = 0.3  # at most this fraction of a text's words changes, as in nlpaug
# Only uninflected forms, since WordNet would put "buy" for "purchased".
WORDNET_POS_TAGS = {"NN": "n", "VB": "v", "JJ": "a", "RB": "r"}
FUNCTION_WORDS = {"have", "there", "here", "then", "only", "just", "even", "well", "other", "such", "much", "very"}
MAX_TRANSLATED_CHARACTERS = 500  # translation models learn from single sentences, and ramble on longer text
MAX_TRANSLATION_TOKENS = 256


@dataclass(frozen=True)
class TranslationOptions:
    """The models of back-translation."""

    forward_model: str = "facebook/wmt19-en-de"
    """The seq2seq model that translates from English."""
    backward_model: str = "facebook/wmt19-de-en"
    """The seq2seq model that translates back."""
    forward_prefix: str = ""
    """What the forward model needs before a sentence, such as T5's "translate English to German: "."""
    backward_prefix: str = ""
    """The same for the backward model."""
    entailment_model: str = "cross-encoder/nli-MiniLM2-L6-H768"
    """The natural language inference model that checks the meaning of round trips."""
    min_entailment: float = 0.7
    """How sure it must be that a sentence and its round trip each entail the other."""
    batch_size: int = 16
    """Sentences translated at once."""
    mixed_precision: Precision | None = None
    """The precision of these models. By default, what the hardware does fast."""


def swap_words(sentences: Sequence[str], max_changes: int) -> list[str]:
    """Swap words with a neighbour, using the global `random` as nlpaug does."""
    from nlpaug.augmenter.word import RandomWordAug

    augmenter = RandomWordAug("swap", tokenizer=str.split, reverse_tokenizer=" ".join)
    return _change_runs(sentences, max_changes, augmenter, capacity=lambda words: len(words) // 2)


def replace_synonyms(sentences: Sequence[str], max_changes: int) -> list[str]:
    """Replace words by WordNet synonyms, using the global `random` as nlpaug does."""
    from nlpaug.augmenter.word import SynonymAug

    fixed = {word for sentence in sentences for word in re.findall("[a-z]+", sentence) if not _synonyms(word)}
    augmenter = SynonymAug(tokenizer=str.split, reverse_tokenizer=" ".join, stopwords=fixed)
    # Replace nlpaug's look-up, which returns synonyms of every sense, names included, and downloads a tagger.
    augmenter.model = SimpleNamespace(predict=_synonyms, pos_tag=lambda words: [(word, None) for word in words])
    return _change_runs(
        sentences, max_changes, augmenter, capacity=lambda words: sum(word not in fixed for word in words)
    )


def _change_runs(
    sentences: Sequence[str], max_changes: int, augmenter: Any, capacity: Callable[[list[str]], int]
) -> list[str]:
    """Spread the changes over runs of plain words. nlpaug is given only those, so the rest of the text stays intact.

    `capacity` says how many changes a run's words allow.
    """
    places = [
        (index, match.start())
        for index, sentence in enumerate(sentences)
        for match in PLAIN_RUN.finditer(sentence)
        if match["run"]
        for _ in range(capacity(match["run"].split()))
    ]
    wanted = math.ceil(CHANGED_FRACTION * sum(len(sentence.split()) for sentence in sentences))
    changes = Counter(random.sample(places, min(wanted, max_changes, len(places))))
    changed = list(sentences)
    for (index, start), count in sorted(changes.items(), reverse=True):  # from the right, so that offsets hold
        run = next(PLAIN_RUN.finditer(sentences[index], start))
        augmenter.aug_min = augmenter.aug_max = count
        words = augmenter.augment(run[0])[0].lower()  # nlpaug takes a run for a sentence, and may capitalise it
        changed[index] = changed[index][:start] + words + changed[index][run.end() :]
    return changed


def require_wordnet() -> None:
    """Report a missing WordNet before nlpaug tries to download it unasked."""
    from nltk.corpus import wordnet

    try:
        wordnet.ensure_loaded()
    except LookupError:
        raise UserError("synonyms need WordNet. Get it with: python -m nltk.downloader wordnet") from None


def _part_of_speech(word: str) -> str:
    """The word's commonest Penn Treebank tag, from the lexicon that comes with textblob."""
    from textblob.en import parser

    return parser.find_tags([word])[0][1]


@cache
def _synonyms(word: str) -> list[str]:
    """Plain words whose commonest sense is also the commonest sense of `word`."""
    from nltk.corpus import wordnet

    part = WORDNET_POS_TAGS.get(_part_of_speech(word))
    senses = wordnet.synsets(word, part) if part and len(word) > 2 and word not in FUNCTION_WORDS else []
    if not senses or word not in senses[0].lemma_names():
        return []
    # A count of zero marks words that WordNet's tagged corpus never used in this sense, such as "hebdomad" for "week".
    names = [lemma.name() for lemma in senses[0].lemmas() if lemma.name() != word and lemma.count()]
    return [name for name in names if re.fullmatch(PLAIN_WORD, name) and wordnet.synsets(name, part)[:1] == senses[:1]]


def back_translate(sentences: Iterable[str], options: TranslationOptions) -> dict[str, str]:
    """The round trip of each distinct sentence, where it changed the wording and kept the meaning."""
    from qa_utils.runtime import map_in_parallel, pick_dtype, start_processes

    state = start_processes()
    device, dtype = state.device, pick_dtype(options.mixed_precision, state.device)
    forward = load_translator(options.forward_model, options.forward_prefix, device, dtype)
    backward = load_translator(options.backward_model, options.backward_prefix, device, dtype)
    judge = load_judge(options.entailment_model, device, dtype)

    def round_trip(batch: list[str]) -> list[tuple[str, str, float]]:
        trips = backward(forward(batch))
        return list(zip(batch, trips, judge(batch, trips), strict=True))

    texts = sorted(sorted({text for text in sentences if len(text) <= MAX_TRANSLATED_CHARACTERS}), key=len)
    # Padding affects rounding, so form the batches first: the result is then the same on any number of processes.
    batches = [texts[start : start + options.batch_size] for start in range(0, len(texts), options.batch_size)]
    results = map_in_parallel(lambda shard: [round_trip(batch) for batch in shard], batches, "translating")
    changed = [(text, trip, score) for batch in results for text, trip, score in batch if trip != text]
    kept = {
        text: trip for text, trip, score in changed if score >= options.min_entailment and facts(text) == facts(trip)
    }
    dropped, unchanged = len(changed) - len(kept), len(texts) - len(changed)
    state.print(f"Round trips: {len(kept)} kept, {dropped} dropped, {unchanged} unchanged")
    return kept


def load_translator(name: str, prefix: str, device: Any, dtype: Any) -> Callable[[Sequence[str]], list[str]]:
    """A function that translates one batch. nlpaug's own takes neither a task prefix nor a precision."""
    from transformers import AutoModelForSeq2SeqLM

    model, tokenizer = _load(AutoModelForSeq2SeqLM, name, device, dtype)

    def translate(sentences: Sequence[str]) -> list[str]:
        batch = tokenizer([prefix + sentence for sentence in sentences], padding=True, return_tensors="pt").to(device)
        longest = min(2 * batch.input_ids.shape[1] + 8, MAX_TRANSLATION_TOKENS)
        ids = model.generate(batch.input_ids, attention_mask=batch.attention_mask, max_length=longest, do_sample=False)
        return [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]

    return translate


def load_judge(name: str, device: Any, dtype: Any) -> Callable[[list[str], list[str]], list[float]]:
    """A function that gives, for pairs of sentences, the lower of the two probabilities that one entails the other."""
    import torch
    from transformers import AutoModelForSequenceClassification

    model, tokenizer = _load(AutoModelForSequenceClassification, name, device, dtype)
    labels = {label.lower(): index for index, label in model.config.id2label.items()}
    if "entailment" not in labels:
        raise UserError(f"--entailment_model {name} has no label 'entailment', only {list(labels)}")

    def judge(first: list[str], second: list[str]) -> list[float]:
        batch = tokenizer(first + second, second + first, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            probabilities = model(**batch.to(device)).logits.float().softmax(-1)
        return probabilities[:, labels["entailment"]].view(2, -1).amin(0).tolist()

    return judge


def _load(model_class: Any, name: str, device: Any, dtype: Any) -> tuple[Any, Any]:
    from transformers import AutoTokenizer

    try:
        return model_class.from_pretrained(name, dtype=dtype).to(device), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load {name} (a Hub model comes with `hf download {name}`): {cause}") from None


def facts(sentence: str) -> tuple[object, ...]:
    """What a rewording must keep exactly: names, numbers, negations, and whether it speaks of a he or a she."""
    words = re.findall(r"\w+", sentence)
    if words and not _part_of_speech(words[0]).startswith("NNP"):
        del words[0]  # its capital only starts the sentence
    lower = sentence.lower()
    return (
        sorted(word for word in words if not word.islower()),
        sorted(re.findall(rf"[$€£%]|(?<!\w)-(?=\d)|\d+(?:[.,:]\d+)*|\b(?:{NUMBER})\b", lower)),
        len(re.findall(rf"\b(?:{NEGATION})\b|n['’]t\b", lower)),
        bool(re.search(r"\b(?:he|him|his|himself)\b", lower)),
        bool(re.search(r"\b(?:she|her|hers|herself)\b", lower)),
    )
