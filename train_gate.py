"""Train a gate: a domain classifier that routes questions, or an MLP that blends experts.

    accelerate launch train_gate.py --domain duorc race relation_extraction    # a head on the trunk
    accelerate launch train_gate.py --domain duorc race relation_extraction --gate_type classifier
    accelerate launch train_gate.py --gate_type mlp --domain squad newsqa nat_questions --output_dir pretrained_gate
    accelerate launch train_gate.py --gate_type mlp --model_name_or_path pretrained_gate

Without --output_dir, the gate goes to `gate` in the run folder.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from qa_utils.cli import parse, run
from qa_utils.data.splits import DataOptions, job_domains, load_splits
from qa_utils.errors import UserError
from qa_utils.options import (
    GATE_THRESHOLD,
    AnswerOptions,
    ExpertOptions,
    LossOptions,
    ModelOptions,
    Recipe,
    TrainingOptions,
    TrainingResult,
    WindowOptions,
    require,
)
from qa_utils.run_dir import BASE, GATE, GENERALIST, RunModels, find_models

RECIPES = {
    "head": Recipe(learning_rate=1e-3, epochs=10, batch_size=32),
    "classifier": Recipe(learning_rate=3e-5, epochs=3, batch_size=16),
    "mlp": Recipe(learning_rate=3e-4, epochs=2, batch_size=16),
}
FEWEST_HEAD_STEPS = 12  # in an epoch; with fewer, the head of a small data set never reaches the threshold


@dataclass(frozen=True)
class Options:
    data: DataOptions
    model: ModelOptions
    blended: ExpertOptions
    windows: WindowOptions
    training: TrainingOptions
    gate_type: Literal["head", "classifier", "mlp"] = "head"
    """head: linear, on the frozen layers. classifier: the first report's. mlp: the second's, over the run's experts."""
    threshold: float = GATE_THRESHOLD
    """Stored with the gate: the confidence under which the generalist answers."""
    learn_held_out: bool = False
    """Also train on the questions that are held out as dev. Its dev results then say nothing."""

    def __post_init__(self) -> None:
        require(self, "threshold", 0, 1)
        if self.gate_type != "mlp" and self.blended.paths():
            raise UserError("--experts and --generalist are for --gate_type mlp; a domain gate needs only --domain")


def print_confusion(results: dict[str, Any]) -> None:
    matrix = results["confusion_matrix"]
    width = max(12, *map(len, matrix)) + 2
    print(f"Dev accuracy {results['accuracy']:.2f}, precision {results['precision']:.2f}")
    for row in [["true \\ gate", *matrix], *([name, *counts.values()] for name, counts in matrix.items())]:
        print("".join(f"{cell:>{width}}" for cell in row))


def train_gate(options: Options) -> TrainingResult:
    """Train, resume or skip a gate."""

    from accelerate.utils import set_seed

    from qa_utils.model.checkpoints import load_checkpoint
    from qa_utils.model.encoder import Network, for_inference, frozen_depth, make_top, make_trunk, trunk_depth
    from qa_utils.model.gate import Pooling
    from qa_utils.model.int8 import to_int8
    from qa_utils.model.trunk import fingerprint
    from qa_utils.predict.loading import answers_in_int8, load_mixture
    from qa_utils.runtime import DTYPES, make_accelerator
    from qa_utils.train.dataset import TrainingSet
    from qa_utils.train.gate_tasks import classifier_task, head_task, mlp_task
    from qa_utils.train.held_out import with_held_out
    from qa_utils.train.loop import train

    kind, domains, recipe = options.gate_type, job_domains(options.data), RECIPES[options.gate_type]
    start, output_dir = options.model.locate(GATE, parents=(GENERALIST, BASE))
    accelerator = make_accelerator(options.training, output_dir)
    device, dtype, cache_gb = accelerator.device, DTYPES[accelerator.mixed_precision], options.training.trunk_cache_gb
    choices, windows = domains, options.windows
    if kind == "mlp":
        named = options.blended.paths()
        found = find_models(named, options.model.run_dir if named else options.model.run_of(GATE))
        paths = dict(sorted(found.experts.items()))
        answering = AnswerOptions(routing="uniform", mixed_precision=accelerator.mixed_precision)
        blend = load_mixture(RunModels(paths), device, answering, windows, cache_gb)
        choices, lead = list(paths), GENERALIST if GENERALIST in paths else min(paths)
        start, blend_windower = options.model.model_name_or_path or paths[lead], blend.experts[lead].windower
        windows = WindowOptions(blend_windower.max_seq_length, blend_windower.doc_stride)

    set_seed(options.training.seed)  # for a new head
    labels = {"id2label": dict(enumerate(choices)), "label2id": {name: at for at, name in enumerate(choices)}}
    checkpoint = load_checkpoint(start, windows, train_as=kind, **(labels if kind == "classifier" else {}))
    model, windower = checkpoint.model, checkpoint.windower()
    depth = frozen_depth(model, options.model.freeze_layers, is_bare=False)
    gate_layers = depth or max(1, trunk_depth(model))  # a head needs layers under it
    checkpoint.settings = replace(
        checkpoint.settings,
        domains=choices,
        gate_threshold=options.threshold,
        gate_layers=None if kind == "classifier" else gate_layers,
    )
    accelerator.print(f"Training a {kind} gate for {', '.join(choices)}, starting from {start}")

    splits = with_held_out(options.data) if options.learn_held_out else load_splits(options.data)
    if kind == "mlp":
        if blend_windower.key != windower.key:
            raise UserError(f"an MLP gate must read its experts' windows, and {start} has another tokenizer or prompt")
        data = TrainingSet(splits, windower, LossOptions().max_train_windows)
    else:
        data = TrainingSet(splits, windower, max_windows=1, is_labelled=False)

    if kind == "classifier":
        task = classifier_task(checkpoint, make_top(model, None, depth), data, windower, device, dtype)
    else:
        is_int8 = answers_in_int8(checkpoint, options.training.mixed_precision, device)
        dtype = DTYPES["no"] if is_int8 else dtype
        trunk = make_trunk(model, gate_layers, device, dtype, cache_gb)
        top = make_top(model, Pooling(), gate_layers, gate_layers)
        encoder = Network(trunk, for_inference(top, device, dtype), device)
        if is_int8:  # rounding moves features, and a limit that was fitted without it would turn known questions away
            encoder = to_int8(encoder, windower)
        if kind == "mlp":
            task = mlp_task(checkpoint, encoder, data, windower, blend)
        else:
            task = head_task(checkpoint, encoder, data, windower)
            recipe = replace(recipe, batch_size=min(recipe.batch_size, math.ceil(len(data.sizes) / FEWEST_HEAD_STEPS)))
    task.identity |= {"gate_type": kind, "threshold": options.threshold, "freeze_layers": depth, "domains": choices}
    task.identity["starting weights"] = fingerprint(model)
    result = train(accelerator, task, recipe, options.training, output_dir)
    if kind != "mlp" and len(choices) > 1 and not options.learn_held_out and accelerator.is_main_process:
        print_confusion(result.dev_results)
    return result


def main(argv: Sequence[str] | None = None) -> None:
    train_gate(parse(Options, argv, __doc__))


def command() -> None:
    run(main)


if __name__ == "__main__":
    command()
