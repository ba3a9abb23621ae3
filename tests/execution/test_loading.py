import struct
import subprocess
import sys
from pathlib import Path

import iree.runtime
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import shortrt as srt

from support import KIT, compile_elsewhere, floats

SCALE = """
util.global private @w = #flow.parameter.named<"model"::"weight"> : tensor<2x4xf32>
func.func @f(%x: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %w = util.global.load @w : tensor<2x4xf32>
  %y = arith.mulf %x, %w : tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}
"""
WEIGHT = floats(8, 1).reshape(2, 4)


def save(path, key="weight", array=WEIGHT):
    if path.suffix.lower() == ".safetensors":
        save_file({"other": np.zeros(3, np.int8), key: array}, path)
    elif path.suffix == ".irpa":
        index = iree.runtime.ParameterIndex()
        index.add_buffer(key, array)
        index.create_archive_file(str(path))
        path.write_bytes(path.read_bytes().rstrip(b"\0"))  # without its padding, any cut hits the data
    else:
        header = (
            b"GGUF" + struct.pack("<IQQQ", 3, 1, 0, len(key)) + key.encode() + struct.pack("<IQIQ", 1, array.size, 0, 0)
        )
        path.write_bytes(header + bytes(-len(header) % 32) + array.tobytes())
    return path


@pytest.fixture(scope="module", params=["shortrt", "elsewhere"])
def load_scale(device, request):
    if request.param == "shortrt":
        return lambda parameters: srt.loads(SCALE, device, parameters=parameters)
    return lambda parameters: srt.load(compile_elsewhere(SCALE, device), device, parameters=parameters)


@pytest.mark.parametrize("suffix", [".irpa", ".safetensors", ".SAFETENSORS", ".gguf"])
def test_parameter_files(load_scale, tmp_path, suffix):
    path = save(tmp_path / f"é = {suffix}")
    for parameters in (path, [str(path)], {"model": path}, {"model": [path, save(tmp_path / "b.irpa", "more")]}):
        assert_array_equal(load_scale(parameters)(WEIGHT).numpy(), WEIGHT**2)
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(srt.LoadError, match=r"truncated: the parameter '(weight|other)'"):
        load_scale(path)


def test_parameter_arrays_are_copied(load_scale):
    for array in (WEIGHT.copy(), np.asfortranarray(WEIGHT), WEIGHT.astype(">f4"), srt.asarray(WEIGHT)):
        program = load_scale({"model": {"weight": array}})
        array[...] = 0
        assert_array_equal(program.instance()(WEIGHT).numpy(), WEIGHT**2)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (None, "needs the parameter 'weight' in the scope 'model', but none were given"),
        ({"other": {"weight": WEIGHT}}, "'weight' in the scope 'model', but it was given in the scope 'other'"),
        ({"model": {"wieght": WEIGHT}}, "(?s)'weight'.*nearest are 'wieght'"),
        ({"model": {"weight": floats(7)}}, r"'weight' as .*32 bytes.* has float32\[7\] \(28 bytes\)"),
        ({"model": {"weight": floats(9)}}, r"'weight' as .*32 bytes.* has float32\[9\] \(36 bytes\)"),
        ("missing.irpa", "Cannot read .*missing.irpa"),
        (__file__, "not a valid"),
    ],
)
def test_wrong_parameters_name_the_key(load_scale, parameters, message):
    with pytest.raises(srt.LoadError, match=message):
        load_scale(parameters)


@pytest.mark.parametrize("array", [WEIGHT.T, WEIGHT.astype(np.int32)])
def test_a_parameter_of_the_right_size_but_another_type(device, array):
    with pytest.raises(srt.LoadError, match=r"'weight' as float32\[2, 4\]"):
        srt.loads(SCALE, device, parameters={"weight": array})


@pytest.mark.slow
def test_state_that_starts_from_a_parameter_is_private(run_on, tmp_path):
    text = """util.global private mutable @w = #flow.parameter.named<"weight"> : tensor<8388608xf32>
    func.func @f(%x: tensor<1xf32>) -> tensor<1xf32> {
      %w = util.global.load @w : tensor<8388608xf32>
      %old = tensor.extract_slice %w[0] [1] [1] : tensor<8388608xf32> to tensor<1xf32>
      %sum = arith.addf %old, %x : tensor<1xf32>
      %new = tensor.insert_slice %sum into %w[0] [1] [1] : tensor<1xf32> into tensor<8388608xf32>
      util.global.store %new, @w : tensor<8388608xf32>
      return %sum : tensor<1xf32>
    }"""
    weight = np.ones(1 << 23, np.float32)
    run_on(f"""
        for parameters in ({str(save(tmp_path / "w.irpa", array=weight))!r}, {{"weight": np.ones(1 << 23, "f4")}}):
            program = srt.loads({text!r}, device, parameters=parameters)
            assert [program([1]).item(), program([1]).item(), program.instance()([1]).item()] == [2, 3, 2]
    """)


def test_compile_then_load_the_file_or_its_bytes(device, programs, tmp_path):
    output = srt.compile(programs / "add.mlir", device, output=tmp_path / "add")
    output.chmod(0o444)
    for program in (
        srt.load(output, device),
        srt.load(str(output), device.uri),
        srt.loads(output.read_bytes(), device),
    ):
        assert str(program.add.signature) == "add(a: float32[8], b: float32[8]) -> float32[8]"
        assert [(v.name, v.dtype, v.shape, v.written) for v in program.add.signature.inputs] == [
            (name, np.float32, (8,), False) for name in "ab"
        ]
        assert_array_equal(program(b=floats(8), a=floats(8)).numpy(), 2 * floats(8))
    with pytest.raises(srt.ArgumentError, match="apply to a source"):
        srt.load(output, device, shapes={"a": (8,)})
    with pytest.raises(srt.CompileError, match="Cannot write"):
        srt.compile(programs / "add.mlir", device, output=tmp_path / "no" / "add.vmfb")


def test_overwriting_a_loaded_file_is_harmless(run_on, tmp_path):
    run_on(f"""
        path = srt.compile(KIT, device, output={str(tmp_path / "p.vmfb")!r})
        kit = srt.load(path, device)
        path.write_bytes(b"")
        srt.compile(PROGRAMS / "add.mlir", device, output=path)
        assert kit.instance().add([1], [2]).item() == 3
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_large_files_are_mapped_only_on_request(run_on, device, tmp_path):
    for name in ("w.safetensors", "w.irpa", "w.gguf"):
        save(tmp_path / name)
    (tmp_path / "scale.mlir").write_text(SCALE)
    srt.compile(tmp_path / "scale.mlir", device, output=tmp_path / "large")
    run_on(f"""
        import gc, os, pickle, shutil
        os.chdir({str(tmp_path)!r})
        from shortrt.formats import mapping
        mapping._MAP_FROM = 1  # every file is large
        is_mapped = lambda name: os.path.realpath(name) in Path("/proc/self/maps").read_text()
        for weights in ("w.safetensors", "w.irpa", "w.gguf"):
            shutil.copy("large", "p.vmfb")
            with srt.load("p.vmfb", device, parameters=weights, mmap=True) as program:
                assert is_mapped("p.vmfb") and (weights != "w.irpa" or is_mapped(weights))
                expected = pickle.loads(pickle.dumps(program))(np.ones((2, 4), "f4")).tolist()
            del program
            device.synchronize()
            gc.collect()
            program = srt.load("p.vmfb", device, parameters=weights)
            assert not is_mapped("p.vmfb") and not is_mapped(weights)
            os.truncate("p.vmfb", 0)
            os.truncate(weights, 0)
            for each in (program, program.instance(), pickle.loads(pickle.dumps(program))):
                assert each(np.ones((2, 4), "f4")).tolist() == expected == {WEIGHT.tolist()}
    """)


def test_running_a_vmfb_never_imports_the_compiler(run_on, device):
    run_on(f"""
        sys.modules["iree.compiler"] = None
        assert srt.load({str(srt.compile(KIT, device))!r}, device).add([1], [2]).item() == 3
    """)


@pytest.mark.needs_compiler
def test_the_output_runs_under_iree_run_module(device):
    tool = Path(sys.executable).with_name("iree-run-module")
    flags = [f"--device={device.uri}", f"--module={srt.compile(KIT, device)}", "--function=add"]
    done = subprocess.run([tool, *flags, "--input=2xf32=1,2", "--input=2xf32=3"], capture_output=True, timeout=120)
    assert b"2xf32=4 5" in done.stdout, done


@pytest.mark.slow
def test_linked_modules(device, tmp_path):
    library, main = tmp_path / "library.mlir", tmp_path / "main.mlir"
    library.write_text("""module @library { func.func @negate(%x: tensor<4xf32>) -> tensor<4xf32> {
      %0 = arith.negf %x : tensor<4xf32>
      return %0 : tensor<4xf32> } }""")
    main.write_text("""func.func private @library.negate(tensor<4xf32>) -> tensor<4xf32>
    func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %0 = func.call @library.negate(%x) : (tensor<4xf32>) -> tensor<4xf32>
      %1 = arith.addf %0, %0 : tensor<4xf32>
      return %1 : tensor<4xf32> }""")
    for paths in ([library, main], [compile_elsewhere(path.read_text(), device) for path in (library, main)]):
        program = srt.load(paths, device)
        assert_array_equal(program(floats(4)).numpy(), -2 * floats(4))
        assert program.negate is program["library.negate"]
    with pytest.raises(srt.LoadError, match="calls the module 'library', which is not loaded"):
        srt.load(main, device)


def test_bad_files(device, tmp_path):
    whole = srt.compile(KIT, device).read_bytes()
    for content, message in [(None, "Cannot read"), (b"", "is empty"), (whole[: len(whole) // 2], "is truncated")]:
        if content is not None:
            (tmp_path / "p.vmfb").write_bytes(content)
        with pytest.raises(srt.LoadError, match=message):
            srt.load(tmp_path / "p.vmfb", device)
    for path in (tmp_path / "missing.mlir", tmp_path):
        with pytest.raises(srt.LoadError, match="Cannot read"):
            srt.load(path, device)
    with pytest.raises(srt.ArgumentError, match=r"use loads\(\)"):
        srt.load(KIT.read_text())


def test_unknown_functions(kit):
    for lookup in (lambda: kit.ad, lambda: kit["ad"]):
        with pytest.raises(srt.ArgumentError, match=r"kit.mlir has no function 'ad'.\nIt has: .*add8"):
            lookup()
    assert not hasattr(kit, "ad")
    with pytest.raises(srt.ArgumentError, match="Call one by name"):
        kit([1], [2])
