"""Our work around the model, for the other benchmarks: answering from fixed random logits, or preparing to train."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).parent.parent))

from qa_utils.cli import parse, run
from qa_utils.data.splits import DataOptions, load_split, load_splits
from qa_utils.data.windows import Windower
from qa_utils.files import write_json
from qa_utils.model.batches import Batch
from qa_utils.model.checkpoints import Settings
from qa_utils.model.encoder import Network
from qa_utils.options import AnswerOptions, LossOptions
from qa_utils.predict.mixture import Expert, Mixture
from qa_utils.run_dir import GENERALIST


@dataclass(frozen=True)
class Options:
    model_name_or_path: str
    data_dir: Path
    output_dir: Path
    max_seq_length: int = 384
    prepare: bool = False
    """Read and label the training questions instead, as a trainer does before its first step."""


class Noise(torch.nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.logits = torch.from_numpy(np.random.default_rng(0).standard_normal((2, length), np.float32) * 3).T

    def forward(self, batch: Batch, trunk_output: None) -> torch.Tensor:
        return self.logits[batch.position_ids].expand(len(batch.input_ids), 2)  # the ids are made, as for a model


def main() -> None:
    options = parse(Options, None, __doc__)
    settings = Settings(max_seq_length=options.max_seq_length, doc_stride=options.max_seq_length // 3)
    windower = Windower(
        AutoTokenizer.from_pretrained(options.model_name_or_path), settings.max_seq_length, settings.doc_stride
    )
    if options.prepare:
        from qa_utils.train.dataset import TrainingSet

        TrainingSet(load_splits(DataOptions(options.data_dir)), windower, LossOptions().max_train_windows)
        return
    network = Network(None, Noise(options.max_seq_length), torch.device("cpu"))
    examples = load_split(DataOptions(options.data_dir), "dev")
    answering = AnswerOptions(exact=True, max_answer_length=30)  # the windows and spans of the stock loop
    answers = Mixture({GENERALIST: Expert(network, windower, settings)}, None, answering).answer(examples)
    write_json(options.output_dir / "predictions.json", {answer.id: answer.answer for answer in answers})


if __name__ == "__main__":
    run(main)
