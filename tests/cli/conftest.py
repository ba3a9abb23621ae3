import json
from typing import NamedTuple

import pytest

from shortrt.cli import main
from shortrt.hal.device import backend_of

# One module for most tests, since every compilation costs a second.
SOURCE = """
func.func @same(%x: !hal.buffer_view) -> !hal.buffer_view { return %x : !hal.buffer_view }
func.func @pair(%x: !hal.buffer_view, %y: !hal.buffer_view) -> (!hal.buffer_view, !hal.buffer_view) {
  return %x, %y : !hal.buffer_view, !hal.buffer_view
}
func.func @buffer(%x: !hal.buffer) -> !hal.buffer { return %x : !hal.buffer }
func.func @scalars(%a: i32, %b: i64, %c: f32, %d: f64) -> (i32, i64, f32, f64) {
  return %a, %b, %c, %d : i32, i64, f32, f64
}
func.func @signs(%a: tensor<2xui8>, %b: tensor<2xi1>, %c: tensor<2xi8>) -> (tensor<2xui8>, tensor<2xi1>, tensor<2xi8>) {
  return %a, %b, %c : tensor<2xui8>, tensor<2xi1>, tensor<2xi8>
}
func.func @eighths(%x: tensor<2xf8E4M3FN>) -> tensor<2xf8E4M3FN> { return %x : tensor<2xf8E4M3FN> }
func.func @nothing() { return }
func.func @both(%a: tensor<2x3xf32> {iree.abi.name = "a"}, %b: tensor<2x3xf32> {iree.abi.name = "b"})
    -> (tensor<2x3xf32> {iree.abi.name = "difference"}, tensor<2x3xf32> {iree.abi.name = "quotient"}) {
  %0 = arith.subf %a, %b : tensor<2x3xf32>
  %1 = arith.divf %a, %b : tensor<2x3xf32>
  return %0, %1 : tensor<2x3xf32>, tensor<2x3xf32>
}
func.func @into(%x: tensor<4xi32>, %out: !hal.buffer {iree.abi.output = 0 : index}) -> tensor<4xi32> {
  %0 = arith.addi %x, %x : tensor<4xi32>
  return %0 : tensor<4xi32>
}
"""


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)  # NaN is not JSON


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "many.mlir"
    path.write_text(SOURCE)
    return path


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command line in this process, in a folder of its own."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        done = Done(main([str(word) for word in words]), *capsys.readouterr())
        assert "Traceback" not in done.err, done.err
        assert done.status == status, done
        return done

    return run


@pytest.fixture
def profiled(device):
    if not backend_of(device).needs.can_profile:
        pytest.skip("IREE cannot profile on this driver")
    return device
