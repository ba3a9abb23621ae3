import base64
import io
import re
import textwrap

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

import shortrt as srt
from shortrt.arrays import printing
from shortrt.arrays.notebook import draw
from shortrt.arrays.summary import summarize
from shortrt.layout.chunks import flat_chunks


def values(x):
    return textwrap.dedent(repr(x).partition("\n")[2])[:-1]


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3), (2000,), (40, 50), (7, 2, 200), (6, 7, 8, 9)])
def test_values_print_as_numpys(shape, device):
    a = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    x = srt.asarray(a, device=device)
    views = [(x, a), (x.T, a.T), *([(x[::-1][1:], a[::-1][1:])] if shape else [])]
    for view, expected in [*views, (x.broadcast_to((9, *shape)), np.broadcast_to(a, (9, *shape)))]:
        assert values(view) == np.array2string(expected, separator=", ")


def test_facts(device):
    x = srt.zeros((2, 3), np.int8, device=device)
    storage = x.storage
    for fact in ("(2, 3)", "int8", device.uri, storage.memory_type, storage.usage, f"access={storage.access}"):
        assert fact in repr(x)


def test_small_types(device):
    a = np.arange(2001) % 15 - 7
    assert values(srt.asarray(a.astype(ml_dtypes.int4), device=device)) == "[-7, -6, -5, ..., -4, -3, -2]"
    assert values(srt.asarray([1.5, -2], ml_dtypes.bfloat16, device=device)) == "[ 1.5, -2. ]"
    assert values(srt.asarray([True, False], device=device)) == "[ True, False]"


def test_reads_only_what_it_prints(device, monkeypatch):
    download, sizes = printing.download, []
    monkeypatch.setattr(printing, "download", lambda storage: sizes.append(storage.nbytes) or download(storage))
    x = srt.full((2048, 2048), 7, np.int32, device=device)
    assert values(x.T).count("7") == 36
    assert sizes == [36 * 4]


def test_many_short_axes_are_not_printed_in_full():
    assert values(srt.zeros((), np.int8).broadcast_to((2,) * 30)) == "[...]"


def test_a_failed_array_shows_as_failed(device, run_python):
    # In a process of its own, since a GPU's driver may not recover from a failed fence.
    done = run_python(f"""
        import shortrt as srt
        x = srt.zeros(4, "f4", device={device.uri!r}).wait()
        from shortrt.hal.device import backend_of
        backend_of(x.device).queue.submit("<script>()", lambda wait, signal: (signal.fail, "a fault"), [], [x.storage])
        print([x, x[::2], x[:0]], x._repr_html_(), sep="PAGE")
    """)
    assert done.returncode == 0, done.stderr
    text, page = done.stdout.split("PAGE")
    assert text.count("<failed: <script>() failed on the device") == 3
    assert "&lt;script&gt;() failed on the device" in page
    assert "<script>" not in page


def test_a_notebook_gets_facts_and_a_picture(device):
    page = srt.asarray(np.arange(12.0).reshape(3, 4), device=device)._repr_html_()
    assert all(fact in page for fact in ("(3, 4)", "float64", "max=11"))
    picture = Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]*)', page)[1])))
    assert len(picture.convert("RGB").getcolors(1 << 20)) > 12
    assert "<img" not in srt.zeros(0, np.int8, device=device)._repr_html_()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("array", [3.0, [np.nan, np.inf], [1.7e308, -1.7e308], [2**63 - 1] * 2, [True], [1j, 5e-324]])
@pytest.mark.slow
def test_awkward_values_can_be_drawn(array):
    array = np.array(array)
    assert draw(flat_chunks(array), array.shape, summarize(array)).startswith(b"\x89PNG")
