"""MLIR for which IREE alone gives wrong values, or ends the process."""

import numpy as np
import pytest

import shortrt as srt

pytestmark = pytest.mark.needs_compiler

SOURCE = """
func.func @power(%x: tensor<6xf32>, %y: tensor<6xf32>) -> tensor<6xf32> {
  %0 = linalg.map { math.powf } ins(%x, %y : tensor<6xf32>, tensor<6xf32>) outs(%x : tensor<6xf32>)
  return %0 : tensor<6xf32>
}
func.func @quotient(%a: tensor<3xi32>, %b: tensor<3xi32>) -> tensor<3xi32> {
  %0 = linalg.map { arith.divsi } ins(%a, %b : tensor<3xi32>, tensor<3xi32>) outs(%a : tensor<3xi32>)
  return %0 : tensor<3xi32>
}
func.func @halves(%x: tensor<1x2x1x8xf32>) -> tensor<1x2x1x8xf32> {
  %left = tensor.extract_slice %x[0, 0, 0, 0] [1, 2, 1, 4] [1, 1, 1, 1] : tensor<1x2x1x8xf32> to tensor<1x2x1x4xf32>
  %right = tensor.extract_slice %x[0, 0, 0, 4] [1, 2, 1, 4] [1, 1, 1, 1] : tensor<1x2x1x8xf32> to tensor<1x2x1x4xf32>
  %empty = tensor.empty() : tensor<1x2x1x4xf32>
  %negated = linalg.generic {
      indexing_maps = [affine_map<(a, b, c, d) -> (a, b, c, d)>, affine_map<(a, b, c, d) -> (a, b, c, d)>],
      iterator_types = ["parallel", "parallel", "parallel", "parallel"]}
      ins(%left : tensor<1x2x1x4xf32>) outs(%empty : tensor<1x2x1x4xf32>) {
    ^bb0(%in: f32, %out: f32):
      %minus = arith.negf %in : f32
      linalg.yield %minus : f32
  } -> tensor<1x2x1x4xf32>
  %0 = tensor.concat dim(3) %negated, %right : (tensor<1x2x1x4xf32>, tensor<1x2x1x4xf32>) -> tensor<1x2x1x8xf32>
  return %0 : tensor<1x2x1x8xf32>
}
func.func @shared(%a: tensor<?xi64>, %b: tensor<1xi64>, %c: tensor<1xi64>) -> (tensor<?xi64>, tensor<?xi64>) {
  %first = arith.constant 0 : index
  %count = tensor.dim %a, %first : tensor<?xi64>
  %empty = tensor.empty(%count) : tensor<?xi64>
  %range = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      outs(%empty : tensor<?xi64>) {
    ^bb0(%out: i64):
      %at = linalg.index 0 : index
      %number = arith.index_cast %at : index to i64
      linalg.yield %number : i64
  } -> tensor<?xi64>
  %0 = tensor.insert_slice %b into %range[0] [1] [1] : tensor<1xi64> into tensor<?xi64>
  %1 = tensor.insert_slice %c into %range[1] [1] [1] : tensor<1xi64> into tensor<?xi64>
  return %0, %1 : tensor<?xi64>, tensor<?xi64>
}"""


def test_powers_negations_and_shared_ranges():
    program = srt.loads(SOURCE)
    x, y = np.float32([[-2, -2, 0, -8, 2, -1], [3, 2, 0, 0.5, -1, np.inf]])
    np.testing.assert_allclose(program.power(x, y).numpy(), [-8, 4, 1, np.nan, 0.5, 1], rtol=1e-5)
    x = np.arange(16, dtype=np.float32).reshape(1, 2, 1, 8)
    np.testing.assert_array_equal(program.halves(x).numpy(), x * np.repeat([-1, 1], 4))
    assert [each.tolist() for each in program.shared([0] * 3, [7], [8])] == [[7, 1, 2], [0, 8, 2]]


def test_no_division_ends_the_process(run_python):
    done = run_python(
        f"import shortrt as srt; print(srt.loads({SOURCE!r}).quotient([7, -2**31, -7], [0, -1, 2]).tolist())"
    )
    assert done.stdout == f"[7, {-(2**31)}, -3]\n", done.stderr
