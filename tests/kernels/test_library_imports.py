"""What kernel libraries import beside the kernel language."""

import ml_dtypes
import neuron_dtypes as dt
import nki
import nki.language as nl
import numpy as np
import pytest
from neuronxcc.starfish.support.dtype import static_cast
from neuronxcc.starfish.support.util import allclose
from nki.compiler.frontend import ParserFrontend
from nki.dtype import float8_e4m3fn_x4
from nki.language.opcode import maximum


def test_a_front_end_compiles_without_running():
    def kernel(x):
        y, tile = nl.ndarray(x.shape, nki.dtype.bfloat16, nl.shared_hbm), nl.load(x)
        nki.isa.tensor_scalar(tile, tile, maximum, 0.0)
        nl.store(y, tile)
        return y

    compiled = ParserFrontend().compile(kernel, {"x": np.array([[-1, 2]], "f4")}, "trn1", 1)
    assert compiled.model.chip == "trn1" and compiled.run().tolist() == [[0, 2]]


def test_a_copy_may_name_its_type_as_in_nki_0_2():
    @nki.jit
    def kernel(x, dtype):
        y, tile = nl.ndarray(x.shape, nl.bfloat16, nl.shared_hbm), nl.ndarray(x.shape, nl.bfloat16, nl.sbuf)
        nki.isa.tensor_copy(dst=tile, src=nl.load(x), dtype=dtype)
        nl.store(y, tile)
        return y

    x = np.array([[1, 257]], "f4")
    assert kernel(x, nl.bfloat16).tolist() == kernel(x, nl.float16).tolist() == [[1, 256]]


@pytest.mark.parametrize(
    "packed, element, word",
    [
        (float8_e4m3fn_x4, ml_dtypes.float8_e4m3fn, 0xB8_4C_30_38),
        (dt.float8_e5m2_x4, ml_dtypes.float8_e5m2, 0xBC_46_38_3C),
        (dt.float4_e2m1fn_x4, ml_dtypes.float4_e2m1fn, 0xA712),
    ],
)
def test_packed_types_hold_four_neighbours_from_the_lowest_bits(packed, element, word):
    values = np.tile(np.array([1, 0.5, 6, -1], "f4"), (3, 2))
    words = static_cast(values, packed)
    assert words.shape == (3, 2) and (words.view(words.dtype[0]) == word).all()
    np.testing.assert_array_equal(static_cast(words, nl.float32), values)
    assert dt.is_x4_dtype(packed) and dt.is_float_type(packed) and dt.get_x1_from_x4(packed) == element
    assert dt.finfo(packed).max == ml_dtypes.finfo(element).max and not dt.is_float_type(nl.int8)
    with pytest.raises(ValueError, match="multiple of 4"):
        static_cast(values[:, :6], packed)


def test_allclose_is_relative_to_the_largest_value():
    expected = np.array([100, 0.001, np.inf], "f4")
    actual = expected + 0.5
    assert allclose(actual, expected, rtol=0.01) and not allclose(actual, expected, rtol=0.01, mode="py")
    assert not allclose(actual, expected, rtol=0.001) and not allclose(expected * np.nan, expected, rtol=1)
