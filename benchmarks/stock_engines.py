"""The int8 peers, ONNX Runtime and OpenVINO, each at the fastest settings that keep its accuracy.

pip install onnx onnxruntime openvino nncf
"""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

Engine = Literal["plain", "tuned", "compile", "onnxruntime", "openvino"]
Model = Callable[..., Any]  # takes input_ids and attention_mask, and gives logits by name
Inputs = dict[str, torch.Tensor]
OUTPUTS = ["start_logits", "end_logits"]


def _turn_telemetry_off() -> None:
    """All three libraries report home from their import on."""
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["NNCF_CI"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def _arrays(inputs: Inputs) -> dict[str, np.ndarray]:
    return {name: values.cpu().numpy() for name, values in inputs.items()}


def convert(engine: Engine, name: str, samples: Sequence[Inputs], folder: Path) -> None:
    """Save an int8 model and its tokenizer. OpenVINO takes its activations' ranges from `samples`."""
    _turn_telemetry_off()
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    model = AutoModelForQuestionAnswering.from_pretrained(name, attn_implementation="eager")
    example = {"input_ids": torch.full((2, 8), 5), "attention_mask": torch.ones(2, 8, dtype=torch.long).triu()}
    exported = folder / "float.onnx"
    torch.onnx.export(
        model,
        (),
        exported,
        kwargs=example,
        input_names=list(example),
        output_names=OUTPUTS,
        dynamic_axes={each: {0: "windows", 1: "tokens"} for each in [*example, *OUTPUTS]},
        dynamo=False,
    )
    can_overflow = not torch.cpu._is_vnni_supported()  # such a CPU needs 7-bit weights
    if engine == "openvino":
        import nncf
        import openvino

        quantized = nncf.quantize(
            openvino.convert_model(exported),
            nncf.Dataset(samples, _arrays),
            subset_size=len(samples),
            model_type=nncf.ModelType.TRANSFORMER,  # which smooths
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.ENABLE if can_overflow else nncf.OverflowFix.DISABLE
            ),
        )
        openvino.save_model(quantized, folder / "int8.xml", compress_to_fp16=False)
    else:
        import onnx
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        config = model.config
        fused = optimize_model(str(exported), "bert", config.num_attention_heads, config.hidden_size, opt_level=0)
        fused.save_model_to_file(str(exported))
        quantize_dynamic(
            exported,
            folder / "int8.onnx",
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            reduce_range=can_overflow,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
    exported.unlink()


def load_converted(engine: Engine, folder: str) -> Model:
    """It gets as many threads as PyTorch has."""
    _turn_telemetry_off()
    if engine == "openvino":
        import openvino

        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        compiled = openvino.compile_model(f"{folder}/int8.xml", "CPU", settings)
        return lambda **inputs: _named(compiled(_arrays(inputs)).to_tuple())
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(f"{folder}/int8.onnx", options)
    return lambda **inputs: _named(session.run(OUTPUTS, _arrays(inputs)))


def _named(outputs: Sequence[np.ndarray]) -> dict[str, torch.Tensor]:
    return dict(zip(OUTPUTS, map(torch.from_numpy, outputs), strict=True))
