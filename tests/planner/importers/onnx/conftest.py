import numpy as np
import onnx
import pytest
from onnx import numpy_helper


@pytest.fixture
def write(tmp_path):
    """Saves a graph given as text. A keyword is an initializer: an array, or the shape of a random one."""

    def write(text, opset=17, **initializers):
        domains = f'"" : {opset}, "local" : 1, "com.microsoft" : 1'
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{domains}]> main {text}")
        rng = np.random.default_rng(0)
        for name, given in initializers.items():
            array = rng.standard_normal(given, "float32") if isinstance(given, tuple) else np.asarray(given)
            array = array.astype("float32") if array.dtype == float else array
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write
