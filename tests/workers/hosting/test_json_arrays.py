"""Long arrays that are read in pieces mean what they would mean whole."""

import json

import numpy as np
import pytest

from graphkiln import GraphkilnError
from graphkiln_workers.hosting.json_arrays import LongArrays

LONG = "1," * 32_767


def read(text):
    arrays = LongArrays(text.encode())
    fields = json.loads(arrays.rest)
    return fields, list(arrays.flat_lists(fields["data"]))


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("shape", [(60_000,), (60_000, 1), (2, 30_000), (100, 200, 3)])
def test_pieces_add_up_to_the_array(shape, indent):
    whole = {"data": np.arange(60_000).reshape(shape).tolist(), "shape": list(shape)}
    fields, pieces = read(json.dumps(whole, indent=indent))
    assert len(pieces) > 1
    assert [each for piece in pieces for each in piece] == list(range(60_000))
    assert fields["shape"] == list(shape)


@pytest.mark.parametrize("text", ["]", "}", f'"data":[{LONG * 2}1]'], ids=len)
def test_strings_stay_as_they_are(text):
    whole = {"id": text, "data": ["NaN"] * 20_000 + [text]}
    assert read(json.dumps(whole)) == (whole, [whole["data"]])


@pytest.mark.parametrize("fault", ["1,]", "1,,1]", "1,x]", "1 1]", "1],[1]", "[,1]]"])
@pytest.mark.parametrize("padding", ["", " ", "  ", "   "])
def test_a_fault_is_found_wherever_the_cut_falls(fault, padding):
    with pytest.raises(GraphkilnError, match="is not JSON"):
        read(f'{{"data":[{padding}{LONG}{fault}}}')
