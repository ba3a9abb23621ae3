"""The cache's limit, and `shortrt cache`."""

import os
import subprocess
import sys

import pytest

import shortrt as srt
from shortrt.compiler.driver import cache


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SHORTRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SHORTRT_CACHE_LIMIT", "3.5 kB")
    (cache.folder() / "tuning").mkdir(parents=True)
    (cache.folder() / "tuning" / f"{'0' * 32}.json").write_text("{}" + " " * 9999)
    return cache.folder()


def store(name, age):
    entry = cache.store(name * 32, name.encode() * 1000)
    os.utime(entry.parent, (age, age))
    return entry


def left(root):
    return "".join(sorted(path.parent.name[0] for path in root.glob("*/*.vmfb")))


def test_what_was_used_longest_ago_goes_unless_it_is_in_use(root, cli):
    class User:
        pass

    cache.hold(store("a", 1), user := User())
    store("b", 2), store("c", 3), cache.find("b" * 32), store("d", 4)
    assert left(root) == "abd"
    code = f"from shortrt.compiler.driver import cache; cache.find({'d' * 32!r}); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        del user
        cache.find("f" * 32)
        report = cli("cache", "--clear", "--json").json
        other.communicate(b"\n", 60)
    assert left(root) == "d"
    assert [report[key] for key in ("nbytes", "limit", "removed", "tuning_records")] == [1000, 3500, 2000, 1]
    assert str(root.parent) in cli("cache").out


@pytest.mark.needs_compiler
def test_a_loaded_program_stays(root, programs, monkeypatch):
    program = srt.load(programs / "add.mlir")
    store("a", 1)
    assert len(left(root)) == 2 and program.functions
    monkeypatch.setenv("SHORTRT_CACHE_LIMIT", "lots")
    with pytest.raises(srt.ArgumentError, match="SHORTRT_CACHE_LIMIT must be a size"):
        store("b", 1)
