"""Windows with a prompt: [CLS] question prompt [SEP] demonstration [SEP] ... context [SEP]."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import islice

from transformers import PreTrainedTokenizerBase

from qa_utils.data.examples import Example
from qa_utils.data.windows import Windower
from qa_utils.errors import UserError
from qa_utils.files import digest
from qa_utils.model.checkpoints import Checkpoint
from qa_utils.model.demonstrations import Demonstration, Retriever, load_pool

MASK = "[MASK]"
# Demonstrations take at most this fraction of the context's tokens, or a long context would need many more windows.
DEMONSTRATION_FRACTION = 1 / 3
TRIES_PER_DEMONSTRATION = 8  # candidates that are too long are skipped


@dataclass(frozen=True)
class Prompt:
    """What a checkpoint stores as `Settings.prompt`."""

    template: str = f"The answer is from {MASK} to {MASK}."
    readout: str = "pointer"
    demonstrations: int = 0

    def __post_init__(self) -> None:
        if self.template.count(MASK) != 2:
            raise UserError(f"--template {self.template!r} must hold {MASK} twice: for the answer's start and its end")

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Prompt":
        return cls(**checkpoint.settings.prompt or {})


def label_words(tokenizer: PreTrainedTokenizerBase, count: int) -> list[int]:
    """A token for each position: the vocabulary's numerals in rising order, then other words if they run out."""
    vocabulary, special = tokenizer.get_vocab(), set(tokenizer.all_special_ids)
    numerals = sorted((word for word in vocabulary if word.isdecimal() and word == str(int(word))), key=int)
    ordered = dict.fromkeys([*(vocabulary[word] for word in numerals), *sorted(vocabulary.values())])
    words = [token for token in ordered if token not in special]
    if len(words) < count:
        raise UserError(f"--readout positions needs {count} label words, and the vocabulary has only {len(words)}")
    return words[:count]


class PromptWindower(Windower):
    def __init__(self, checkpoint: Checkpoint, pool: Sequence[Demonstration]) -> None:
        super().__init__(checkpoint.tokenizer, checkpoint.settings.max_seq_length, checkpoint.settings.doc_stride)
        self.prompt = prompt = Prompt.of(checkpoint)
        self.mask, self.unknown = checkpoint.tokenizer.mask_token_id, checkpoint.tokenizer.unk_token_id
        # The template's text around the masks. Drop the space before a mask: RoBERTa's tokens include theirs.
        self.template_parts = self.tokenize([piece.rstrip() for piece in f" {prompt.template}".split(MASK)])
        self.label_ids = (
            label_words(checkpoint.tokenizer, self.max_seq_length) if prompt.readout == "positions" else None
        )
        self.retriever = Retriever(pool, self.tokenize)
        self.key = digest([self.key, asdict(prompt), digest(pool)])

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "PromptWindower":
        return cls(checkpoint, load_pool(checkpoint.name) if Prompt.of(checkpoint).demonstrations else [])

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        # SentencePiece can turn a user's text into the mask token, and the read-out expects only the template's two.
        return [[self.unknown if token == self.mask else token for token in ids] for ids in super().tokenize(texts)]

    def prefixes(self, examples: Sequence[Example]) -> list[list[int]]:
        prefixes = []
        for example, question in zip(examples, self.tokenize([e.question.strip() for e in examples]), strict=True):
            prefix = self.opening + question + self._fill_template(self.mask, self.mask) + self.separator
            prefixes.append(self._with_demonstrations(prefix, example) if self.prompt.demonstrations else prefix)
        return prefixes

    def _fill_template(self, start: int, end: int) -> list[int]:
        before, between, after = self.template_parts
        return [*before, start, *between, end, *after]

    def _with_demonstrations(self, prefix: list[int], example: Example) -> list[int]:
        """Add demonstrations after the question. Before it, they double the loss of a model trained on SQuAD."""
        limit = len(prefix) + (self.max_seq_length - len(prefix) - len(self.closing)) * DEMONSTRATION_FRACTION
        wanted = self.prompt.demonstrations
        for demonstration in islice(self.retriever.similar(example), TRIES_PER_DEMONSTRATION * wanted):
            text, end = demonstration.sentence, demonstration.end
            start = len(text[: demonstration.start].rstrip())  # the answer's first token includes the space before it
            parts = [demonstration.question, text[:start], text[start:end], text[end:]]
            question, before, answer, after = self.tokenize(parts)
            first = len(prefix) + len(question) + len(self._fill_template(self.mask, self.mask)) + len(before)
            last = first + len(answer) - 1
            if not answer or last + 1 + len(after) + len(self.separator) > limit:
                continue
            if self.label_ids:
                template = self._fill_template(self.label_ids[first], self.label_ids[last])
            else:
                template = self._fill_template(answer[0], answer[-1])
            prefix = prefix + question + template + before + answer + after + self.separator
            wanted -= 1
            if not wanted:
                break
        return prefix
