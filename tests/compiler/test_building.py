"""Bad sources, flags, recipes, progress, and a compiler that dies."""

import io
import logging
import os
import signal
import subprocess
import sys
import threading

import pytest

import shortrt as srt
from shortrt.compiler import build, resolve_target
from shortrt.compiler.driver import building, process
from shortrt.compiler.driver.diagnostics import condense
from shortrt.compiler.driver.flags import merge_flags
from shortrt.compiler.driver.recipes import Recipe

pytestmark = pytest.mark.needs_compiler

TARGET = resolve_target("local-sync")
SCALAR = "func.func @f(%x: i32) -> i32 { return %x : i32 }"
DOUBLE = """func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  %r = arith.addf %x, %x : tensor<4xf32>
  return %r : tensor<4xf32>
}"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHORTRT_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*model.mlir: No such file"),
        (b"", "model.mlir is empty"),
        (b"// nothing\n", "empty of public functions"),
        (DOUBLE[:70].encode(), r"is not valid MLIR.\n.*model.mlir:2:\d+: error"),
        (b"ML\xefR\x01\x02", "is not valid MLIR"),
        (b"\x89PNG\r\n\x1a\n\0\0", "is not a source"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["missing", "empty", "comment", "cut text", "cut bytecode", "picture", "pointer"],
)
def test_what_is_no_source_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "model.mlir").write_bytes(content)
    with pytest.raises(srt.CompileError, match=message):
        build(tmp_path / "model.mlir", TARGET)
    assert [path.name for path in tmp_path.glob("cache/*/*")] in ([], ["in-use"])  # the cache's one lock


def test_a_folder_and_a_compiled_program_are_no_sources(tmp_path):
    with pytest.raises(srt.CompileError, match="Is a directory"):
        build(tmp_path, TARGET)
    with pytest.raises(srt.CompileError, match="compiled already"):
        build(build(SCALAR, TARGET), TARGET)


def test_a_failure_deep_in_the_compiler_is_located_and_short(tmp_path, caplog):
    source = tmp_path / "ünï code.mlir"
    source.write_text(DOUBLE.replace("arith.addf %x, %x", "math.exp %x").replace("f32", "f64"))
    with pytest.raises(srt.CompileError) as caught:
        build(source, resolve_target("vulkan:rdna3"))
    lines = str(caught.value).splitlines()
    assert lines[0] == f"{source} does not compile for vulkan:rdna3."
    assert lines[1].startswith(f"{source}:2:8: error:")
    assert lines[2:4] == ["  %r = math.exp %x : tensor<4xf64>", "       ^"]
    assert len(lines) < 12 and len(str(caught.value)) < 2000
    assert not caplog.records


def test_long_lines_and_many_errors_are_cut():
    line = "x" * 5000 + "here" + "y" * 5000
    error = (
        "f.mlir:{}:5001: error: " + "z" * 5000 + f"\n{line}\n{' ' * 5000}^\nf.mlir:1:1: note: see current operation:\n"
    )
    lines = condense("".join(error.format(number) + "%0 = ir\n" * 100 for number in range(10))).splitlines()
    assert lines[-1] == "... and errors in 7 more places."
    assert lines[1].index("here") == lines[2].index("^")
    assert len(lines) == 10 and max(map(len, lines)) < 500


@pytest.mark.parametrize("flags", ["--iree-opt-level=O2", ["--iree-opt-level", "O2"], [2], None])
def test_flags_must_be_a_list_of_flags(flags):
    with pytest.raises(srt.ArgumentError, match="--name=value"):
        build(SCALAR, TARGET, flags=flags)


def test_an_unknown_flag_is_named():
    with pytest.raises(srt.CompileError, match=r"refused a flag.\n.*'--iree-opt-levle=O2'"):
        build(SCALAR, TARGET, flags=["--iree-opt-levle=O2"])


def test_the_users_flags_win():
    compiled = build(DOUBLE, TARGET, flags=["--iree-llvmcpu-target-cpu=generic"]).read_bytes()
    assert b'cpu = "generic"' in compiled
    assert merge_flags(["--a=1", "--b"], ["--b=false"], ["-a=2", "--a=3"]) == ("--b=false", "-a=2", "--a=3")
    described = '--iree-hal-target-device=#hal.device.target<"vulkan", []>'
    assert merge_flags([described], ["--iree-vulkan-target=rdna3"])[0] == "--iree-hal-target-device=vulkan"


def test_dumps_are_written_also_when_the_program_is_in_the_cache(tmp_path):
    for _ in range(2):
        build(DOUBLE, TARGET, flags=[f"--iree-hal-dump-executable-sources-to={tmp_path}"])
        [dump] = tmp_path.glob("*.mlir")
        dump.unlink()


def test_the_next_recipe_is_tried_and_logged(monkeypatch, caplog):
    failing = Recipe("doomed", ("--iree-preprocessing-transform-spec-filename=missing.mlir",))
    monkeypatch.setattr(building, "default_recipes", lambda *_: [failing, Recipe("sound")])
    with caplog.at_level(logging.WARNING, "shortrt"):
        assert srt.load(build(SCALAR, TARGET), "local-sync")(7) == 7
    assert caplog.messages == ["<source> does not compile with the recipe 'doomed', so it uses 'sound'."]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_progress_shows_on_a_terminal_only(monkeypatch, stream):
    monkeypatch.setattr(process, "PATIENCE", 0)
    monkeypatch.setattr(sys, "stderr", stream())
    build(SCALAR, TARGET)
    shown = sys.stderr.getvalue()
    assert "Compiling <source>: " in shown if stream is Terminal else shown == ""


def test_a_compiler_that_dies_takes_nothing_with_it(monkeypatch):
    class Doomed(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            os.kill(self.pid, signal.SIGKILL)

    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", Doomed)
        with pytest.raises(srt.CompileError, match=r"The compiler died .* run out of memory"):
            build(SCALAR, TARGET)
    assert build(SCALAR, TARGET).exists()


def test_a_source_can_come_through_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=(SCALAR,), daemon=True).start()
    assert build(tmp_path / "pipe", TARGET) == build(SCALAR, TARGET)
