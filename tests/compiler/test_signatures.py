"""Names, types and constraints reach the signature from every input dialect."""

import codecs
import io
from pathlib import Path

import numpy as np
import pytest

import shortrt as srt
from shortrt.execution.function import caller_of

HERE = Path(__file__).parent

PLAIN = """
util.global private @w = #flow.parameter.named<"model"::"w"> : tensor<4xf32>
util.global private @unused = #flow.parameter.named<"model"::"unused"> : tensor<4xf32>
func.func @main(%x: tensor<?x4xf32> {iree.abi.name = "the input"}, %arg1: tensor<3xui16>, %scale: f64)
    -> (tensor<?x4xf32> {iree.abi.name = "y"}, tensor<3xui16>, tensor<4xf32>) {
  %y = arith.addf %x, %x : tensor<?x4xf32>
  %w = util.global.load @w : tensor<4xf32>
  return %y, %arg1, %w : tensor<?x4xf32>, tensor<3xui16>, tensor<4xf32>
}
"""
TORCH = """
!V = !torch.vtensor<[4],f32>
func.func @main(%bytes: !torch.vtensor<[?],ui8>, %total: !torch.tensor<[4],f32>, %x: !V, %n: !torch.int)
    -> (!torch.vtensor<[?],ui8>, !torch.int) {
  %old = torch.copy.to_vtensor %total : !V
  %new = torch.aten.mul.Tensor %old, %x : !V, !V -> !V
  torch.overwrite.tensor.contents %new overwrites %total : !V, !torch.tensor<[4],f32>
  return %bytes, %n : !torch.vtensor<[?],ui8>, !torch.int
}
"""
STABLEHLO = """
func.func @main(%a: tensor<?xui8>, %b: tensor<?xui8>) -> tensor<?xui8> {
  %sum = stablehlo.add %a, %b : tensor<?xui8>
  return %sum : tensor<?xui8>
}
"""
TOSA = """
func.func @main(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
  %sum = tosa.add %a, %b : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  return %sum : tensor<?xf32>
}
"""
DOUBLE = "// größe\nfunc.func @double(%x: tensor<2xi32>) -> tensor<2xi32> {\n  %r = arith.addi %x, %x : tensor<2xi32>\n  return %r : tensor<2xi32>\n}\n"  # noqa: E501


def ones(*shape):
    return np.ones(shape, np.float32)


def test_names_signs_and_the_parameters_that_are_used():
    program = srt.loads(PLAIN, parameters={"model": {"w": ones(4)}})
    signature = caller_of(program.main).signature
    assert [value.name for value in signature.inputs + signature.outputs] == [
        "the input",
        None,
        "scale",
        "y",
        None,
        None,
    ]
    assert [value.type for value in signature.inputs] == ["float32[?, 4]", "uint16[3]", "float64"]
    _, unsigned, weights = program(ones(2, 4), np.full(3, 65535, np.uint16), 0.5)
    assert unsigned.numpy().tolist() == [65535] * 3
    weights.fill(0)
    assert program(ones(2, 4), unsigned, 0.5)[2].numpy().tolist() == [1] * 4
    with pytest.raises(srt.LoadError, match="'w'"):
        srt.loads(PLAIN, parameters={"model": {"w": ones(5)}})


def test_torch(device):
    program = srt.loads(TORCH, device)
    assert [value.effect for value in caller_of(program.main).signature.inputs] == ["read", "write", "read", "read"]
    total = srt.full(4, 3, np.float32, device=device)
    same, n = program(bytes=np.full(5, 200, np.uint8), total=total, x=ones(4) * 2, n=2**40)
    assert (same.numpy().tolist(), n, total.numpy().tolist()) == ([200] * 5, 2**40, [6] * 4)


def test_stablehlo_keeps_its_signs():
    program = srt.loads(STABLEHLO)
    assert str(program.main.signature) == "main(a: uint8[?], b: uint8[?]) -> uint8[?]"
    assert program(a=[100, 1], b=[100, 2]).numpy().tolist() == [200, 3]


def test_tosa_may_broadcast_a_dynamic_axis():
    program = srt.loads(TOSA)
    assert [value.effect for value in caller_of(program.main).signature.inputs] == ["read", "read"]
    three = program(ones(3), ones(1))
    for _ in range(2):  # IREE would free `three` in the first call.
        assert program(three, three).numpy().tolist() == [4] * 3


@pytest.mark.needs_compiler
def test_bytecode():
    from iree.compiler import ir

    stream = io.BytesIO()
    ir.Module.parse(STABLEHLO, ir.Context()).operation.write_bytecode(stream)
    assert str(srt.loads(stream.getvalue()).main.signature) == "main(uint8[?], uint8[?]) -> uint8[?]"


@pytest.mark.parametrize(
    "data",
    [codecs.BOM_UTF8 + DOUBLE.replace("\n", "\r\n").encode(), DOUBLE.replace("\n", "\r").encode("utf-16")],
    ids=["utf-8 with a mark, CRLF", "utf-16, CR"],
)
def test_text_as_editors_save_it(data):
    assert srt.loads(data).double(x=[1, 2]).numpy().tolist() == [2, 4]


def test_the_signature_follows_a_flag_that_narrows():
    program = srt.loads(TOSA, flags=["--iree-input-demote-f32-to-f16"])
    assert program([1.5], [2.0]).numpy().dtype == np.float16


@pytest.mark.parametrize(("source", "name"), [(STABLEHLO, "a"), (TORCH, "bytes")], ids=["stablehlo", "torch"])
def test_shapes_fixes_dynamic_inputs(source, name):
    assert caller_of(srt.loads(source, shapes={name: (3,)}).main).signature.inputs[0].type == "uint8[3]"


@pytest.mark.needs_compiler
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": (1,)}, "Its tensor inputs are: the input, input1"),
        ({"the input": (2, 5)}, r"is declared tensor<\?x4xf32>, but shapes gives it \(2, 5\)"),
        ({"the input": (-1, 4)}, "from 0 to below"),
        ({"the input": 3}, "For example"),
    ],
)
def test_shapes_that_do_not_fit(shapes, message):
    with pytest.raises(srt.ArgumentError, match=message):
        srt.loads(PLAIN, shapes=shapes)


@pytest.fixture(scope="module")
def axes(device):
    return srt.load(HERE / "axes.mlir", device)


def test_axes_that_must_agree(axes):
    found = {
        name: caller_of(axes[name]).signature.equal_axes
        for name in axes.functions
        if caller_of(axes[name]).signature.equal_axes
    }
    assert found == {
        "add": (((0, 0), (1, 0)),),
        "product": (((0, 1), (1, 0)),),
        "stack": (((0, 1), (1, 1)),),
        "two_sums": (((0, 0), (1, 0)), ((2, 0), (3, 0))),
    }
    assert caller_of(axes.product).signature.inputs[1].shape == (None, 8)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("put", (ones(4, 2), 2 * ones(2), 3), [1] * 6 + [2] * 2),
        ("add_table", (ones(4),), [2, 3, 4, 5]),
        ("add_prefix", (ones(3), ones(3)), [2] * 3),
        ("add_if", (ones(2), ones(5), False), [-1] * 2),
        ("move", (ones(8), 6, 6), [0] * 6 + [1] * 2),
    ],
)
def test_calls_at_the_limit_pass(axes, name, arguments, expected):
    assert axes[name](*arguments).numpy().ravel().tolist() == expected


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("put", (ones(4, 2), ones(2), 4), "out of range in tensor.insert_slice at line 63"),
        ("put", (ones(4, 2), ones(2), -1), "out of range"),
        ("add_table", (ones(5),), "sizes do not agree in arith.addf"),
        ("add_prefix", (ones(2), ones(3)), "out of range in tensor.extract_slice"),
        ("move", (ones(8), 7, 0), "out of range in flow.tensor.slice"),
        ("move", (ones(8), 0, 7), "out of range in flow.tensor.update"),
    ],
)
def test_calls_beyond_it_are_refused(axes, name, arguments, message):
    with pytest.raises(srt.Error, match=message):
        axes[name](*arguments)
    assert axes.add_table(ones(1)).numpy().tolist() == [2]
