import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shortrt as srt
from shortrt.dtypes import BITS, TO_MLIR

from support import compile_elsewhere

TENSORS = {dtype: name for dtype, name in TO_MLIR.items() if BITS[dtype] >= 8}
SCALARS = """
func.func @integers(%flag: i1, %tiny: i8, %word: i32, %wide: i64) -> (i1, i8, i32, i64) {
  return %flag, %tiny, %word, %wide : i1, i8, i32, i64
}
func.func @reals(%single: f32, %double: f64) -> (f32, f64) { return %single, %double : f32, f64 }
func.func @both(%x: tensor<?xi32>) -> (tensor<?xi32>, index) {
  %c0 = arith.constant 0 : index
  %size = tensor.dim %x, %c0 : tensor<?xi32>
  %doubled = arith.addi %x, %x : tensor<?xi32>
  return %doubled, %size : tensor<?xi32>, index
}
func.func @lists(%items: !util.list<?>, %data: !util.buffer) -> (!util.list<?>, !util.buffer) {
  return %items, %data : !util.list<?>, !util.buffer
}
"""
ODD = """
func.func @odd(%a: tensor<9xi8>, %b: tensor<9xi16>, %c: tensor<9xi1>) -> (tensor<9xi8>, tensor<9xi16>, tensor<9xi1>) {
  %0 = arith.addi %a, %a : tensor<9xi8>
  %1 = arith.addi %b, %b : tensor<9xi16>
  %true = arith.constant dense<true> : tensor<9xi1>
  %2 = arith.xori %c, %true : tensor<9xi1>
  return %0, %1, %2 : tensor<9xi8>, tensor<9xi16>, tensor<9xi1>
}
func.func @bump(%a: tensor<9xi8> {iree.abi.output = 0 : index}) -> tensor<9xi8> {
  %0 = arith.addi %a, %a : tensor<9xi8>
  return %0 : tensor<9xi8>
}
func.func @precise(%a: tensor<3xf64>) -> tensor<3xf64> {
  %0 = arith.addf %a, %a : tensor<3xf64>
  return %0 : tensor<3xf64>
}
"""


@pytest.fixture(scope="module")
def identities(device):
    same = "func.func @{0}(%x: tensor<5x{1}>) -> tensor<5x{1}> {{ return %x : tensor<5x{1}> }}"
    return srt.loads("\n".join(same.format(dtype.name, name) for dtype, name in TENSORS.items()), device)


@pytest.fixture(scope="module", params=["shortrt", "elsewhere"])
def scalars(device, request):
    if request.param == "shortrt":
        return srt.loads(SCALARS, device)
    return srt.load(compile_elsewhere(SCALARS, device, "--iree-input-demote-f64-to-f32=false"), device)


@pytest.mark.parametrize("dtype", TENSORS, ids=str)
def test_results_come_back_as_themselves(identities, dtype):
    data = np.frombuffer(bytes(range(200, 120, -1)), dtype)[:5] if dtype.kind != "b" else np.arange(5) % 2 == 0
    for x in (data, data, srt.asarray(data, device=identities.device)):
        result = identities[dtype.name](x)
        assert (result.dtype, result.numpy().tobytes()) == (dtype, data.tobytes())


def test_types_of_one_width_do_not_pass_for_each_other(identities):
    with pytest.raises(srt.ArgumentError, match=r"treats its bits as unsigned, pass \.view\(np.int8\)"):
        identities.int8(np.zeros(5, np.uint8))
    for name, dtype in [("uint32", np.int32), ("float16", ml_dtypes.bfloat16), ("bool", np.int8), ("int64", np.int32)]:
        with pytest.raises(srt.ArgumentError, match=f"must be {name}"):
            identities[name](np.zeros(5, dtype))
    with pytest.raises(srt.ArgumentError, match="300 does not fit"):
        identities.int8([1, 2, 3, 4, 300])
    assert identities.bfloat16([0.5, 1, 2, 3, 4]).numpy().tolist() == [0.5, 1, 2, 3, 4]


def test_odd_sizes_are_whole_and_f64_is_f64(device):
    program, data = srt.loads(ODD, device), np.arange(1, 10)
    a, b, c = program.odd(data.astype(np.int8), data.astype(np.int16), data % 2 == 0)
    assert_array_equal([a.numpy(), b.numpy(), c.numpy()], [2 * data, 2 * data, data % 2 == 1])
    x = srt.full(16, 1, np.int8, device=device)
    program.bump(x[:9])
    assert x.numpy().tolist() == [2] * 9 + [1] * 7
    assert program.precise([1 + 2**-40] * 3).numpy().tolist() == [2 + 2**-39] * 3


def test_scalars_take_the_declared_type(scalars):
    assert repr(scalars.integers(True, -128, 2.0, 2**63 - 1)) == repr((True, -128, 2, 2**63 - 1))
    assert scalars.integers(np.False_, np.int64(7), np.array(-5), srt.asarray(-(2**63))) == (False, 7, -5, -(2**63))
    assert repr(scalars.reals(3, 0.1)) == repr((3.0, 0.1))
    assert scalars.reals(0.1, 2**40) == (float(np.float32(0.1)), 2**40)
    doubled, size = scalars.both([1, 2, 3])
    assert (doubled.numpy().tolist(), size) == ([2, 4, 6], 3)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        ("integers", (2, 0, 0, 0)),
        ("integers", (True, 300, 0, 0)),
        ("integers", (True, 0, 2.5, 0)),
        ("integers", (True, 0, 2**31, 0)),
        ("integers", (True, 0, 0, 2**63)),
        ("integers", (True, 0, [1], 0)),
        ("integers", (True, 0, "1", 0)),
        ("integers", (True, 0, None, 0)),
        ("reals", (1e39, 0)),
        ("reals", (1j, 0)),
        ("reals", (0, 10**400)),
    ],
)
def test_scalars_that_do_not_fit(scalars, function, args):
    with pytest.raises(srt.ArgumentError, match=rf"{function}\(\): argument"):
        scalars[function](*args)


def test_vm_lists_and_bytes(scalars):
    (number, real, array, inner), data = scalars.lists([1, 0.5, np.arange(3), [2]], b"abc")
    assert (number, real, array.numpy().tolist(), inner, data) == (1, 0.5, [0, 1, 2], [2], b"abc")
