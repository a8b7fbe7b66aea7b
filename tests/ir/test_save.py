import numpy as np
import onnx

from graphkiln.ir.save import align_data_file, data_path
from tests.graphs import normal


def test_equal_weights_are_stored_once_and_those_that_only_start_alike_are_not(tmp_path):
    table = normal(64, 64)
    arrays = [table, table.reshape(-1), np.r_[table[:-1], -table[-1:]], normal(333, seed=1)]
    weights = [onnx.numpy_helper.from_array(array, f"w{n}") for n, array in enumerate(arrays)]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], weights))
    path = tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location=data_path(path).name)
    align_data_file(path)
    assert data_path(path).stat().st_size == 2 * table.nbytes + arrays[-1].nbytes
    for array, tensor in zip(arrays, onnx.load(path).graph.initializer, strict=True):
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(tensor), array)
