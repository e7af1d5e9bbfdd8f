"""An ONNX file, run by ONNX Runtime. Its features are the input of its last Gemm or MatMul."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ofu.errors import OfuError, first_line
from ofu.nn.foreign import Answer, Foreign, as_numpy
from ofu.nn.onnx import read_metadata

_AFTER_LOGITS = ("Identity", "Cast", "ZipMap", "Softmax", "LogSoftmax", "Sigmoid")
_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "LinearClassifier")


def _is_table(array: np.ndarray) -> bool:
    """Whether each row is a vector, apart from axes of length 1."""
    return sum(length != 1 for length in array.shape[1:]) < 2


class _Graph:
    """Finds the logits, the features and the head by walking back from a graph's output."""

    def __init__(self, graph: Any) -> None:
        self.graph, self.constants = graph, {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [value for value in graph.input if value.name not in self.constants]
        self.makers = {name: node for node in graph.node for name in node.output}

    def logits(self) -> str:
        """The output that is named so, or else the first that holds real numbers, before any softmax."""
        from onnx import TensorProto

        def rank(output: Any) -> tuple[bool, bool, bool]:
            real = output.type.tensor_type.elem_type in (
                *(TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE),
                TensorProto.UNDEFINED,  # A ZipMap's list of dicts.
            )
            # An embedding that is returned beside the scores goes on into the head.
            feeds_head = any(
                node.op_type in _PRODUCTS and output.name in node.input for node in self.graph.node
            )
            return output.name != "logits", not real, feeds_head

        output = min(self.graph.output, key=rank)
        if rank(output)[1]:
            raise ValueError("it gives decisions, and no class scores")
        name: str = output.name
        while name in self.makers and self.makers[name].op_type in _AFTER_LOGITS:
            name = self.makers[name].input[0]
        return name

    def last_product(self, logits: str) -> Any:
        """The last matrix product that the logits depend on, unless a convolution comes after it."""
        needed = {logits}
        for node in reversed(self.graph.node):
            if needed.intersection(node.output):
                if node.op_type in _PRODUCTS:
                    return node
                if "Conv" in node.op_type:
                    return None
                needed.update(node.input)
        return None

    def features(self, product: Any) -> str:
        maker = self.makers.get(product.input[0])
        quantised = maker is not None and maker.op_type in ("DynamicQuantizeLinear", "QuantizeLinear")
        return str((maker if maker is not None and quantised else product).input[0])

    def head(self, product: Any, logits: str) -> tuple[np.ndarray, np.ndarray] | None:
        """The (K, D) weights and the biases, if the logits are this product plus a constant and no more."""
        from onnx import helper, numpy_helper

        last, terms = self.makers[logits], [name for name in product.input[1:] if name]
        if last.op_type == "Add" and product.output[0] in last.input:
            terms += [name for name in last.input if name != product.output[0]]
        elif logits != product.output[0]:
            return None
        options = {entry.name: helper.get_attribute_value(entry) for entry in product.attribute}
        is_plain = options.get("alpha", 1) == options.get("beta", 1) == 1 and not options.get("transA")
        if product.op_type not in ("Gemm", "MatMul") or not is_plain or not self.constants.keys() >= {*terms}:
            return None
        weight, *biases = (numpy_helper.to_array(self.constants[name]) for name in terms)
        if weight.ndim != 2:
            return None
        return weight if options.get("transB") else weight.T, sum((b.ravel() for b in biases), np.zeros(1))


class _Session:
    """Copies of a model share one session, which any thread may run. A pickle holds the graph."""

    def __init__(self, content: bytes) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # Each error is raised too.
        self.content = content
        self.runtime = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Session":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Session, (self.content,)


class OnnxClassifier(Foreign):
    """It runs on the CPU, with as many threads as torch has."""

    kind = "an ONNX model"

    def __init__(self, path: str | Path) -> None:
        super().__init__()
        if not (path := Path(path).expanduser()).is_file():
            raise OfuError(f"{path} does not exist, or is not a file.")
        try:
            self._open(path)
        except ImportError as error:
            raise OfuError("An ONNX model needs further packages. Run: pip install 'ofu[onnx]'") from error
        except Exception as error:  # The parser and the runtime share no class of errors.
            raise OfuError(f"Cannot use {path} as an ONNX classifier: {first_line(error)}") from error

    def _open(self, path: Path) -> None:
        import onnx

        model = onnx.load(path, format="protobuf")
        self.set_fingerprint(hashlib.sha256(model.graph.SerializeToString()).digest())
        graph = _Graph(model.graph)
        self.outputs = [logits := graph.logits()]
        if (product := graph.last_product(logits)) is not None:
            self.outputs.append(graph.features(product))
            if (head := graph.head(product, logits)) is not None:
                self.set_head(*head)
        self.may_give_probabilities = self.head is None
        declared = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in self.outputs if n not in declared)
        types = {value.name: value.type.tensor_type for value in graph.inputs}
        self.input_names = list(types)
        self.dtypes = {name: onnx.helper.tensor_dtype_to_np_dtype(t.elem_type) for name, t in types.items()}
        self.shape = [
            axis.dim_value if axis.dim_value > 0 else None for axis in types[self.input_names[0]].shape.dim
        ]
        """That of the first input, with None for each axis of any length."""
        about = read_metadata(model)
        self.classes, self.preprocessing = about.get("classes", ()), about.get("preprocessing", {})
        self.session = _Session(model.SerializeToString())

    @property
    def takes_channels_last(self) -> bool:
        """Whether its images are (N, H, W, C), as those of a model from TensorFlow are."""
        return len(self.shape) == 4 and self.shape[3] in (1, 3) and self.shape[1] not in (1, 3)

    def forward(self, first: Tensor | None = None, /, **named: Tensor) -> Answer:
        if first is not None:
            turned = self.takes_channels_last and first.ndim == 4 and first.shape[3] != self.shape[3]
            named[self.input_names[0]] = first.permute(0, 2, 3, 1) if turned else first
        x = next(iter(named.values()))
        feed = {name: self._array(name, value) for name, value in named.items()}
        scores, *rest = self._run(feed, rows := len(x))
        if scores.ndim != 2 and _is_table(scores):
            scores = scores.reshape(len(scores), -1)
        logits = torch.from_numpy(scores).to(x.device)
        # A product over tokens or pixels gives several rows for each example, and so no features.
        if not rest or len(rest[0]) != rows or not _is_table(rest[0]):
            return Answer(logits, None)
        return Answer(logits, torch.from_numpy(rest[0].reshape(rows, -1)).to(x.device))

    def _array(self, name: str, value: Tensor) -> np.ndarray:
        array, dtype = as_numpy(torch.as_tensor(value)), self.dtypes[name]
        if array.dtype.kind == "f" and dtype.kind != "f":
            raise OfuError(f"The ONNX model takes {dtype} for {name!r}, and was given {array.dtype}.")
        return np.asarray(array, dtype, order="C")

    def _run(self, feed: dict[str, np.ndarray], rows: int) -> list[np.ndarray]:
        """A graph that was exported for one batch size gets the rows in batches of that size."""
        size = (self.shape and self.shape[0]) or rows
        if size == rows:
            return self._run_once(feed)
        batches = np.arange(rows + -rows % size).clip(max=rows - 1).reshape(-1, size)
        results = [self._run_once({name: part[index] for name, part in feed.items()}) for index in batches]
        return [np.concatenate(parts)[:rows] for parts in zip(*results, strict=True) if len(parts[0]) == size]

    def _run_once(self, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            results = self.session.runtime.run(self.outputs, feed)
        except Exception as error:
            shapes = ", ".join(f"{name} {array.shape}" for name, array in feed.items())
            raise OfuError(f"The ONNX model cannot take {shapes}: {error}") from error
        # For an output that is also an input, ONNX Runtime 1.20 gives a view of memory that it does not own.
        return [feed.get(name, result) for name, result in zip(self.outputs, results, strict=True)]
