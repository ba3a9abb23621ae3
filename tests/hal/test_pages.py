"""Being told by the system which pages have been written."""

import mmap
import os

import numpy as np
import pytest

from shortrt.hal import pages
from shortrt.hal.pages import Range, Watch

SIZE = 64 * mmap.PAGESIZE
pytestmark = pytest.mark.skipif(pages._tracker(os.getpid()) is None, reason="this system does not track writes")


def watching(memory):
    start = np.frombuffer(memory, np.uint8).ctypes.data
    return Watch([Range(start, start + len(memory))])


def private():
    return mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE)


@pytest.mark.parametrize("is_touched", [False, True])
def test_any_write_is_seen_and_no_read(is_touched):
    def by_the_kernel(memory):
        with open(__file__, "rb", buffering=0) as file:
            file.readinto(memoryview(memory)[-9:])

    for write in (lambda memory: memory.write(b"1"), by_the_kernel, lambda memory: memory.madvise(mmap.MADV_DONTNEED)):
        memory = private()
        if is_touched:
            memory[:] = b"2" * SIZE
        watch = watching(memory)
        assert memory[:] and watch.ranges and watch.is_intact()
        write(memory)
        assert not watch.is_intact()


def test_a_new_watch_hides_no_write_from_an_old_one():
    memory = private()
    first, second = watching(memory), watching(memory)
    assert first.is_intact() and second.is_intact()
    memory[5000] = 1
    assert watching(memory).is_intact()
    assert not first.is_intact() and not second.is_intact()


def test_memory_that_changes_without_a_write_of_ours(tmp_path, monkeypatch):
    assert not watching(mmap.mmap(-1, SIZE, mmap.MAP_SHARED)).ranges
    (path := tmp_path / "a file").write_bytes(bytes(SIZE))
    with path.open("r+b", buffering=0) as file:
        memory = mmap.mmap(file.fileno(), SIZE, mmap.MAP_PRIVATE)
        assert not watching(memory).ranges  # its time could stay the same after another write
        monkeypatch.setattr(pages, "_CLOCK_TICK_NS", 0)
        watch = watching(memory)
        assert watch.is_intact()
        file.write(b"1" * (SIZE + 1))
    assert memory[0] and (not watch.ranges or not watch.is_intact())  # some file systems cannot be watched


def test_a_forked_child_watches_its_own_memory(run_python):
    done = run_python("""
        import os
        import numpy as np
        from shortrt.hal.pages import Range, Watch

        memory = np.ones(1 << 20, np.uint8)
        wanted = [Range(memory.ctypes.data, memory.ctypes.data + memory.nbytes).whole_pages()]
        inherited = Watch(wanted)
        if os.fork() == 0:
            own = Watch(wanted)
            before = own.is_intact()
            memory[9000] = 2
            print(inherited.is_intact(), before, own.is_intact(), flush=True)
            os._exit(0)
        os.wait()
        before = inherited.is_intact()
        memory[9000] = 3
        print(before, inherited.is_intact())
    """)
    assert done.stdout.split() == ["False", "True", "False", "True", "False"], done.stderr
