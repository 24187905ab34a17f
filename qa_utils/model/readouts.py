"""From the prompt's two masks, through the masked-LM head, to (tokens, 2) start and end logits."""

from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from qa_utils.errors import UserError
from qa_utils.model.batches import Batch
from qa_utils.model.checkpoints import Checkpoint, first_position
from qa_utils.model.prompts import Prompt, label_words
from qa_utils.run_dir import READOUT_FILE

# Scales the mask's part of the pointer's query, so that at the start the part from the QA head dominates.
POINTER_SCALE = 0.25


def mlm_transform(model: PreTrainedModel) -> nn.Module:
    """The model's own masked-LM head, up to the product with the vocabulary."""
    match model.config.model_type:
        case "distilbert":
            return nn.Sequential(model.vocab_transform, model.activation, model.vocab_layer_norm)
        case "bert":
            return model.cls.predictions.transform
        case "roberta" | "xlm-roberta":
            return nn.Sequential(model.lm_head.dense, nn.GELU(), model.lm_head.layer_norm)
        case "modernbert":
            return model.head
        case other:
            raise UserError(f"prompts need DistilBERT, BERT, RoBERTa, XLM-R or ModernBERT, and this model is {other}")


class Readout(nn.Module):
    """`transform` is shared with the model and saved in it. The read-out's own weights go in a side file."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        config = checkpoint.model.config
        self.transform, self.mask = mlm_transform(checkpoint.model), checkpoint.tokenizer.mask_token_id
        self.points = Prompt.of(checkpoint).readout == "pointer"
        if self.points:
            self.query = nn.Parameter(torch.zeros(2, config.hidden_size))
        else:  # train a copy of the label words' output rows: the originals are tied to embeddings that may be frozen
            labels = label_words(checkpoint.tokenizer, config.max_position_embeddings - first_position(config))
            words = checkpoint.model.get_output_embeddings()
            self.words = nn.Parameter(words.weight[labels])
            self.bias = nn.Parameter(torch.zeros(len(labels)) if words.bias is None else words.bias[labels])

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        mask_positions = [
            start + np.flatnonzero(window.input_ids[: window.context_start] == self.mask)
            for start, window in zip(batch.starts, batch.windows, strict=True)
        ]
        states = self.transform(hidden[batch.tensor(mask_positions)])  # (windows, 2, width)
        if self.points:
            queries = states * (POINTER_SCALE / states.shape[-1] ** 0.5) + self.query
            return batch.unpad(batch.pad(hidden) @ queries.transpose(1, 2))
        # Take the softmax over all label words here, before those past the window's end are cut off.
        log_probabilities = nn.functional.linear(states, self.words, self.bias).float().log_softmax(-1)
        return batch.unpad(log_probabilities.transpose(1, 2)[:, : max(batch.lengths)])

    def save(self, folder: Path) -> None:
        save_file(dict(self.named_parameters(recurse=False)), folder / READOUT_FILE)

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "Readout":
        readout = cls(checkpoint)
        try:
            weights = load_file(cached_file(checkpoint.name, READOUT_FILE))
            readout.load_state_dict(readout.transform.state_dict(prefix="transform.") | weights)
        except (OSError, SafetensorError, RuntimeError) as error:
            raise UserError(f"{checkpoint.name} is broken: cannot load {READOUT_FILE}: {error}") from error
        return readout
