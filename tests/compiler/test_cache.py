import io
import itertools
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler import CompilerMissing, build, request_key, resolve_target
from shortrt.compiler.driver import attempts, building, cache

pytestmark = pytest.mark.needs_compiler

TARGET = resolve_target("local-sync")
SOURCE = "func.func @f(%x: i32) -> i32 { return %x : i32 }"
LARGE = 1 << 20


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHORTRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_spares", [])
    return tmp_path / "cache"


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.name != "in-use"]  # the one lock


def test_a_moved_cache_serves_a_moved_source_without_the_compiler(folder, tmp_path, run_python):
    build(SOURCE, TARGET)
    folder.rename(tmp_path / "moved")
    (tmp_path / "f.mlir").write_text(SOURCE)
    done = run_python(
        f"""
        import sys
        sys.modules["iree.compiler"] = None
        import shortrt as srt
        print(srt.load({str(tmp_path / "f.mlir")!r}, "local-sync")(7))
        slow = {{"onnx", "tqdm", "platformdirs", "filelock", "shortrt.compiler.driver.process"}}
        print(sorted(slow & set(sys.modules)))
        srt.loads({SOURCE!r} + " ", "local-sync")
        """,
        env={"SHORTRT_CACHE": str(tmp_path / "moved")},
    )
    assert done.stdout.split() == ["7", "[]"], done.stderr
    assert "pip install 'iree-base-compiler" in done.stderr


def test_cached_only_never_compiles(folder):
    with pytest.raises(CompilerMissing):
        build(SOURCE, TARGET, cached_only=True)
    assert not folder.exists()


def test_whatever_shapes_the_program_is_in_the_key(tmp_path):
    spec = tmp_path / "spec.mlir"
    keys = [
        request_key(SOURCE, TARGET),
        request_key(SOURCE + " ", TARGET),
        request_key(SOURCE, TARGET._replace(fenced=False)),
        request_key(SOURCE, TARGET._replace(host="another CPU")),
        request_key(SOURCE, TARGET, flags=["--iree-opt-level=O2"]),
        request_key(SOURCE, TARGET, shapes={"x": (1,)}),
    ]
    for text in ("one", "two"):
        spec.write_text(text)
        keys.append(request_key(SOURCE, TARGET, flags=[f"--iree-codegen-tuning-spec-path={spec}"]))
        keys.append(request_key(SOURCE, TARGET, flags=[f"--iree-parameter-import=scope={spec}"]))
    assert len(set(keys)) == len(keys)


def test_external_data_is_in_the_key(tmp_path):
    onnx = pytest.importorskip("onnx")
    weights = onnx.helper.make_tensor("w", onnx.TensorProto.UINT8, [4], b"1234", raw=True)
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weights]))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    before = request_key(tmp_path / "m.onnx", TARGET)
    (tmp_path / "w.bin").write_bytes(b"4321")
    assert request_key(tmp_path / "m.onnx", TARGET) != before
    (tmp_path / "w.bin").unlink()
    with pytest.raises(srt.CompileError, match=r"Cannot read .*w\.bin"):
        request_key(tmp_path / "m.onnx", TARGET)


def test_shortrtsown_code_and_the_compilers_version_are_in_the_key(tmp_path, run_python):
    shutil.copytree(Path(srt.__file__).parent, tmp_path / "shortrt")
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from shortrt.compiler import request_key, resolve_target
        from shortrt.compiler.driver import attempts
        from shortrt.compiler.driver import building
        target = resolve_target("local-sync")
        assert request_key({SOURCE!r}, target) == {request_key(SOURCE, TARGET)!r}  # tuning records outlast an upgrade
        print(building._key(building.open_source({SOURCE!r}), target, (), {{}}, []))
    """
    keys = [run_python(code).stdout.strip()]
    with open(tmp_path / "shortrt/compiler/mlir/repairs/ownership.py", "a") as file:
        file.write("CHANGED = True\n")
    keys.append(run_python(code).stdout.strip())
    (tmp_path / "iree/compiler").mkdir(parents=True)
    (tmp_path / "iree/compiler/version.py").write_text('VERSION = "99.0"')
    keys.append(run_python(code).stdout.strip())
    assert len(set(keys)) == 3 and all(keys)


@pytest.mark.needs_compiler
@pytest.mark.parametrize("kind", ["mlir", "onnx"])
def test_every_file_that_shapes_a_program_outdates_the_cache(kind, tmp_path, run_python):
    """Whatever a compilation imports is changed in turn, in a copy of the package."""
    from onnx_support import floats, parse

    shutil.copytree(Path(srt.__file__).parent, tmp_path / "shortrt")
    model = parse("(float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", w=floats(8, 8))
    (tmp_path / "source").write_bytes(model.SerializeToString() if kind == "onnx" else SOURCE.encode())
    done = run_python(f"""
        import os, pathlib, sys
        sys.path.insert(0, {str(tmp_path)!r})
        from shortrt.compiler.driver import building, jobs, recipes, targets, worker
        source = building.open_source(pathlib.Path({str(tmp_path / "source")!r}))
        target = targets.resolve_target("cpu:host")
        worker._compile(jobs.Job(source, target, target.flags, {{}}, recipes.default_recipes(target, {kind!r})[0]))
        def key():
            building.own_code.cache_clear()
            return building._key(source, target, (), {{}}, [])
        files = {{name: module.__file__ for name, module in sys.modules.items() if name.startswith("shortrt.")}}
        if {kind!r} == "onnx":
            files["support"] = {str(tmp_path / "shortrt/compiler/backend/support.mlir")!r}
        for name, path in files.items():
            before = key()
            with open(path, "a") as file:
                file.write("\\n")
            print(name, key() != before, flush=True)
        os._exit(0)
    """)
    outdates = dict(map(str.split, done.stdout.splitlines()))
    assert len(outdates) > 25, done.stderr
    idle = {"shortrt.files", "shortrt.version", "shortrt.formats"}
    if kind == "mlir":  # The features of the CPU reach the key as part of the target, and only a model has a machine.
        idle |= {name for name in outdates if name.startswith(("shortrt.formats.vmfb", "shortrt.kernels"))}
    assert {name for name, changes in outdates.items() if changes == "False"} == idle


def test_a_damaged_entry_is_rebuilt(folder):
    entry = build(SOURCE, TARGET)
    entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert srt.loads(SOURCE, "local-sync")(7) == 7
    assert len(files(folder)) == 1


@pytest.mark.parametrize("size", [100, LARGE])
@pytest.mark.parametrize("damage", ["flip", "truncate", "empty"])
def test_damage_is_seen_whatever_the_size_and_the_times(size, damage):
    entry = cache.store("key", b"a" * size)
    assert cache.find("key") == entry
    before = entry.stat()
    with open(entry, "r+b") as file:
        file.write(b"b") if damage == "flip" else file.truncate(size - 1 if damage == "truncate" else 0)
    os.utime(entry, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.find("key") is None


def test_a_change_that_leaves_the_size_and_the_times_is_seen(tmp_path):
    """Only the first write to a mapped page moves the file's times."""
    path = tmp_path / "large.mlir"
    path.write_text(" " * LARGE)
    mapping, keys = np.memmap(path, np.uint8, "r+"), set()
    for letter in b"abc":
        mapping[-1] = letter
        keys.add(request_key(path, TARGET))
    assert len(keys) == 3


@pytest.mark.parametrize("form", ["utf-8", "utf-16", "bytecode"])
def test_the_files_that_the_compiler_finds_for_itself_are_in_the_key(tmp_path, form):
    text = 'module attributes {test.objects = [#hal.executable.object<{path = "k\\C3\\A9rnel.o"}>]} {}'
    if form == "bytecode":
        from iree.compiler import ir

        with ir.Context():
            ir.Module.parse(text).operation.write_bytecode(data := io.BytesIO())
    source = building.open_source(data.getvalue() if form == "bytecode" else text.encode(form))
    (tmp_path / "others").mkdir()
    flags = (
        f"--iree-hal-executable-object-search-path={tmp_path}",
        f"--iree-hal-substitute-executable-objects-from={tmp_path / 'others'}",
    )
    keys = []
    for name, contents in itertools.product(["kérnel.o", "others/dispatch.o"], ["one", "two"]):
        (tmp_path / name).write_text(contents)
        keys.append(building._key(source, TARGET, flags, {}, []))
    assert len(set(keys)) == len(keys)


def test_derived_files_are_made_again_after_any_change_or_damage(tmp_path):
    source, made = tmp_path / "source", []

    def fill(entry):
        (entry / "packed").write_bytes(source.read_bytes() * LARGE)
        made.append(entry)

    def fill_during_a_save(entry):
        source.write_bytes(b"c")
        fill(entry)

    def packed():
        return cache.derived([source], "settings", fill) / "packed"

    source.write_bytes(b"a")
    assert packed() == packed() and len(made) == 1
    np.memmap(packed(), np.uint8, "r+")[LARGE // 2] ^= 1
    assert packed().read_bytes() == b"a" * LARGE
    packed().unlink()
    assert packed().read_bytes() == b"a" * LARGE
    source.write_bytes(b"b")
    with pytest.raises(srt.LoadError, match="changed while it was read"):
        cache.derived([source], "settings", fill_during_a_save)
    source.write_bytes(b"b")
    assert packed().read_bytes() == b"b" * LARGE


def test_a_source_that_is_saved_while_it_compiles_poisons_nothing(tmp_path, monkeypatch):
    from shortrt.compiler.driver import process

    path, run = tmp_path / "f.mlir", process.run
    path.write_text(SOURCE)
    with monkeypatch.context() as patch:
        patch.setattr(attempts, "run", lambda *job: path.write_text(SOURCE.replace("@f", "@g")) and run(*job))
        assert list(srt.load(path, "local-sync").functions) == ["g"]
    with pytest.raises(CompilerMissing):
        build(SOURCE, TARGET, cached_only=True)


def test_processes_that_start_together_compile_once(folder, run_python):
    code = f"""
        import logging
        from shortrt.compiler import build, resolve_target
        from shortrt.compiler.driver import attempts
        logging.basicConfig(level=logging.INFO)
        print(build({SOURCE!r}, resolve_target("local-sync")))
    """
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(run_python, [code] * 3))
    assert [Path(done.stdout.strip()) for done in runs] == files(folder) * 3
    assert sum("Compiled" in done.stderr for done in runs) == 1


def test_a_kill_in_mid_write_leaves_no_entry_and_no_lock(folder, run_python):
    done = run_python("""
        import os, signal
        from shortrt.compiler.driver import attempts
        from shortrt.compiler.driver import cache
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        with cache.claim("key"):
            cache.store("key", b"program")
    """)
    assert done.returncode == -9
    assert cache.find("key") is None
    with cache.claim("key"):
        entry = cache.store("key", b"program")
    assert files(folder) == [entry]


def test_a_draft_outlasts_another_writers_entry_unless_it_is_abandoned():
    with cache.draft("key") as draft:
        draft.write_bytes(b"ours")
        cache.store("key", b"theirs")
        assert draft.exists()
        os.utime(draft, (0, 0))
        cache.store("key", b"theirs")
        assert not draft.exists()


def test_a_full_disk_leaves_no_half_file(folder, tmp_path, run_python):
    code = """
        import resource
        from shortrt.compiler.driver import attempts
        from shortrt.compiler.driver import cache
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        cache.store("key", bytes(2000))
    """
    done = run_python(code, env={"TMPDIR": str(tmp_path)})
    assert "CompileError: The cache folder" in done.stderr and "set SHORTRT_CACHE" in done.stderr
    assert not files(tmp_path)


def test_an_unwritable_folder_costs_only_a_warning(folder, caplog):
    folder.write_text("a file where the folder should be, which stops root too")
    with caplog.at_level(logging.INFO, "shortrt"):
        assert [srt.loads(SOURCE, "local-sync")(n) for n in (1, 2)] == [1, 2]
    assert [record.levelname for record in caplog.records] == ["INFO", "WARNING"]
    assert "SHORTRT_CACHE" in caplog.messages[1]


@pytest.mark.parametrize("xdg", ["", "/var/cache/someone"])
def test_the_default_folder_is_the_platforms(monkeypatch, xdg):
    import platformdirs

    monkeypatch.delenv("SHORTRT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", xdg)
    assert cache.folder().parent == platformdirs.user_cache_path("shortrt", appauthor=False)
