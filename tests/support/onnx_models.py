"""Small ONNX models from text, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper, parser
from torch.utils._pytree import tree_leaves

from firebrick.export.frontends.onnx.source import model_recipe

onnxruntime.set_default_logger_severity(4)


def model_of(text, opset=18, **initializers):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]> g {text}')
    for name, array in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def randn(*shape):
    return torch.randn(shape).numpy()


def assert_matches_runtime(predict, source, inputs, atol=1e-5):
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    expected = onnxruntime.InferenceSession(source).run(None, inputs)
    for got, wanted in zip(tree_leaves(predict(**inputs)), expected, strict=True):
        np.testing.assert_allclose(np.asarray(got), wanted, rtol=1e-4, atol=atol, strict=True)


def assert_interprets(model, **inputs):
    module = model_recipe(model, {name: x.shape for name, x in inputs.items()}).model

    def predict(**arrays):
        return module(**{name: torch.from_numpy(x) for name, x in arrays.items()})

    assert_matches_runtime(predict, model, inputs)
