"""Runs a classifier from an `.onnx` file with ONNX Runtime."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, override

import torch
from torch import Tensor

from bench.models.outputs import Outputs, call_in_batches, flatten_outputs
from bench.utils import hashing
from bench.utils.errors import check_usage, wrap_user_errors
from bench.utils.files import ensure_file_exists

INPUT_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}
CHANNEL_COUNTS = (1, 3)


class OnnxModel(hashing.PinnedModule):
    """An ONNX graph that runs on the CPU, without a gradient, for any batch size.

    Attributes:
        content: The serialized graph, with its weights.
        is_dynamically_quantized: Whether the graph computes activation scales from its whole batch.
        session: The ONNX Runtime session.
        input_name: The name of the graph's input.
        input_shape: Its shape. A dimension that is not an integer is dynamic.
        input_dtype: Its dtype.
    """

    def __init__(self, content: bytes, is_dynamically_quantized: bool) -> None:
        import onnxruntime

        super().__init__(hashing.hash_tensors({"graph": torch.frombuffer(bytearray(content), dtype=torch.uint8)}))
        self.content, self.is_dynamically_quantized = content, is_dynamically_quantized
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # Errors are raised, so logging them would repeat them.
        self.session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        inputs = self.session.get_inputs()
        check_usage(len(inputs) == 1, f"the graph must take 1 input (the images), got {len(inputs)}")
        self.input_name, self.input_shape, input_type = inputs[0].name, inputs[0].shape, inputs[0].type
        check_usage(input_type in INPUT_DTYPES, f"its input must be one of {', '.join(INPUT_DTYPES)}, got {input_type}")
        self.input_dtype = INPUT_DTYPES[input_type]

    def __reduce__(self) -> Any:
        """Pickle the graph, because a session cannot be pickled."""
        return OnnxModel, (self.content, self.is_dynamically_quantized)

    def __deepcopy__(self, memo: dict[int, Any]) -> "OnnxModel":
        return self  # It has no mutable state.

    @override
    def forward(self, images: Tensor) -> Outputs:
        inputs, shape = images.data.cpu(), self.input_shape
        if len(shape) == 2:
            inputs = inputs.flatten(1)
        elif len(shape) == 3:
            inputs = inputs.squeeze(1)
        elif len(shape) == 4 and shape[3] in CHANNEL_COUNTS and shape[1] not in CHANNEL_COUNTS:
            inputs = inputs.permute(0, 2, 3, 1)
        if self.input_dtype == torch.uint8:
            inputs = (255 * inputs).round().clamp(0, 255)
        min_batch_size, max_batch_size = 1, 1 if self.is_dynamically_quantized else None
        if shape and isinstance(shape[0], int) and shape[0] > 0:
            min_batch_size = max_batch_size = shape[0]
        outputs = call_in_batches(self._run_session, inputs.to(self.input_dtype), min_batch_size, max_batch_size)
        return {path: tensor.to(images.device) for path, tensor in flatten_outputs(outputs).items()}

    def _run_session(self, inputs: Tensor) -> dict[str, object]:
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, {self.input_name: inputs.contiguous().numpy()}), strict=True))


def load_onnx_model(path: Path) -> OnnxModel:
    """Load the `.onnx` file at `path`, with any weights that it keeps in files beside it.

    Raises:
        UsageError: If the file is missing or invalid, or if the `onnx` extra is not installed.
    """
    ensure_file_exists(path)
    check_usage(
        all(map(find_spec, ("onnx", "onnxruntime"))),
        f"{path.name} needs the packages onnx and onnxruntime: install bench with its `onnx` extra, on Python 3.14",
    )
    import onnx

    def build_model() -> OnnxModel:
        model = onnx.load(path, "protobuf")
        is_dynamically_quantized = any(node.op_type.startswith("DynamicQuantize") for node in model.graph.node)
        return OnnxModel(model.SerializeToString(), is_dynamically_quantized)

    return wrap_user_errors(build_model, f"cannot load {path} as an ONNX model")
