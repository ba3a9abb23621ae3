"""Modules and exported programs, against eager PyTorch."""

import collections
import copy
import functools
import io
import itertools
import json
import math
import pathlib
import pickle
import random
import re
import types
import zipfile

import numpy as np
import pytest

import shortrt as srt
from shortrt.compiler.driver import attempts
from shortrt.compiler.frontends.frameworks import recognise

from torch_support import made, module, same

torch = pytest.importorskip("torch")
nn, AUTO = torch.nn, torch.export.Dim.AUTO
pytestmark = pytest.mark.needs_compiler
Pair = collections.namedtuple("Pair", "low high")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_module_gets_kernels_and_is_compiled_once_for_its_weights(monkeypatch):
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Flatten(), nn.Linear(288, 5)).eval()
    x, before = torch.randn(2, 3, 8, 8), copy.deepcopy(net.state_dict())
    record = made(srt.compile(net, example=(x,)))
    assert (record.verdict, record.kernels) == ("match", {"convolution": 1, "dense": 1})
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())
    with monkeypatch.context() as patch:
        patch.setattr(attempts, "run", lambda *_: pytest.fail("it compiled again"))
        program = srt.load(copy.deepcopy(net), example=x * 2)
    same(program(input=x.requires_grad_()), net(x))
    net[4].weight.data[3, 200] += 1
    same(srt.load(net, example=(x,))(x), net(x))


def test_local_sync_reads_a_large_tensor_in_place(monkeypatch):
    x = torch.randn(512, 512)
    program = srt.load(nn.ReLU().eval(), "local-sync", example=(x,))
    monkeypatch.setattr("shortrt.execution.direct.uploaded", lambda *_: pytest.fail("it was copied"))
    expected, result = x.relu(), program(x)
    x.zero_()
    same(result, expected)


def test_nested_values_writes_and_state(device):
    if device.uri == "local-sync":
        pytest.skip("it has the programs of local-task")

    def forward(self, x, cache, extra, scale=2):
        cache[1] = x[0]
        self.total += x.sum(0)
        return {"y": self.layer(x) * scale + extra["k"][0], "pair": Pair(self.total + 0, None), "rows": x.shape[0]}

    net = module(forward, layer=nn.Linear(4, 4), total=torch.ones(4))
    example = torch.randn(3, 4), torch.zeros(2, 4), {"k": [torch.randn(3, 4)]}, 2
    options = {"example": example, "dynamic_shapes": ({0: AUTO}, None, {"k": [{0: AUTO}]}, None)}
    path = srt.compile(net, device, **options)
    assert made(path).verdict == "match"
    assert net.total.tolist() == [1] * 4 and not example[1].any()
    program, caches, wanted = (
        srt.load(path, device),
        srt.zeros((3, 2, 4), np.float32, device=device),
        torch.zeros(3, 2, 4),
    )
    assert [(port.name, port.written) for port in program.main.signature.inputs] == [
        ("x", False),
        ("cache", True),
        ("extra.k.0", False),
    ]
    for slot, rows in enumerate((5, 1)):
        x, extra = torch.randn(rows, 4), {"k": [torch.randn(rows, 4)]}
        ours, theirs = program(x, caches[slot], extra=extra), net(x, wanted[slot], extra)
        same(ours["y"], theirs["y"])
        same(ours.pair.low, theirs["pair"].low)
        assert (ours.pair.high, ours.rows.item(), ours[0]) == (None, rows, ours.y)
    same(caches, wanted)
    same(pickle.loads(pickle.dumps(program))(x, caches[2], extra["k"][0]).pair[0], 1 + x[0])
    with pytest.raises(srt.ArgumentError, match="'scale' must be 2, which the program was built for, but got 3"):
        program(x, caches[0], extra, 3)
    with pytest.raises(srt.ArgumentError, match=r"'extra' must be a dict with the keys \['k'\]"):
        program(x, caches[0], {"q": 1})


def test_a_cache_and_a_counter_with_attention_of_three_axes():
    def forward(self, x, cache):
        cache.index_copy_(1, self.position, x)
        self.position = self.position + 1
        return nn.functional.scaled_dot_product_attention(x, cache, cache)

    net, wanted = module(forward, position=torch.zeros(1, dtype=torch.long)), torch.zeros(1, 5, 8)
    program, cache = srt.load(net, example=(torch.ones(1, 1, 8), wanted)), srt.asarray(wanted)
    for x in torch.randn(3, 1, 1, 8):
        same(program(x, cache), net(x, wanted))
    same(cache, wanted)


def test_just_the_sizes_that_would_take_another_branch_are_refused(tmp_path):
    from shortrt.compiler.frontends.frameworks.pytorch.conditions import holds

    def is_usual(rows, columns):
        rounded = math.ceil(rows / 4) != 3 and math.trunc(columns * 0.7) != 7 and math.floor(1.5 * columns) != 18
        return rounded and columns / rows <= 2.5 and rows % 2 == 0

    def forward(self, given):
        return given["x"][0] * 2 if is_usual(*given["x"][0].shape) else -given["x"][0]

    net, options = module(forward), {"example": ({"x": [torch.ones(6, 5)]},)}
    options["dynamic_shapes"] = ({"x": [{0: AUTO, 1: AUTO}]},)
    torch.export.save(
        torch.export.export(net, options["example"], dynamic_shapes=options["dynamic_shapes"]),
        path := tmp_path / "net.pt2",
    )
    program, saved = srt.load(net, **options), recognise(path)._interface.conditions
    for shape in itertools.product(range(2, 13, 2), range(1, 16)):
        assert all(holds(condition, [shape]) for condition in saved) == is_usual(*shape)
        if is_usual(*shape):
            same(program({"x": [torch.ones(shape)]}), torch.full(shape, 2.0))
        else:
            with pytest.raises(srt.ArgumentError, match=r"the export's condition .*given.x.0.shape\[.* does not hold"):
                program({"x": [torch.ones(shape)]})
    with pytest.raises(srt.ArgumentError, match=r"shape\[0\] % 2 == 0 does not hold"):
        program({"x": [torch.ones(7, 5)]})


def test_sizes_that_are_formulas_of_others_or_too_small_for_the_trace_are_refused():
    def forward(self, x, pairs, longer):
        return x.sum(1, keepdim=True).squeeze() + (pairs.sum() if x.shape[1] else 1) + longer.sum()

    half, shapes = torch.export.Dim("half"), [(3, 4), (6,), (7,)]
    axes = {0: AUTO, 1: AUTO}, {0: 2 * half}, {0: 2 * half + 1}
    net = module(forward)
    program = srt.load(net, example=tuple(map(torch.zeros, shapes)), dynamic_shapes=axes)
    same(program(*(given := [torch.randn(2, 1), torch.randn(2), torch.randn(3)])), net(*given))
    for shapes, condition in [
        ([(1, 4), (6,), (7,)], "x.shape[0] >= 2"),
        ([(3, 0), (6,), (7,)], "x.shape[1] >= 1"),
        ([(3, 4), (7,), (7,)], "pairs.shape[0] == 2 * "),
        ([(3, 4), (6,), (9,)], "longer.shape[0] == "),
    ]:
        with pytest.raises(srt.ArgumentError, match=re.escape(condition)):
            program(*map(torch.ones, shapes))


def test_conditions_that_an_export_tests_as_it_runs_and_random_integers():
    def forward(self, x):
        chosen = x[x > 0]
        torch._check(chosen.shape[0] > 2)
        result = chosen * 2 if chosen.shape[0] > 2 and x.shape[0] % 3 == 0 else chosen
        return result, torch.randint(2**40, 2**41, (999,))

    options = {"dynamic_shapes": ({0: AUTO},), "prefer_deferred_runtime_asserts_over_guards": True}
    program = srt.load(torch.export.export(module(forward), (torch.ones(6),), **options))
    result, numbers = program(torch.arange(9.0))
    same(result, torch.arange(1.0, 9) * 2)
    numbers = numbers.numpy()
    assert set(numbers % 8) == set(range(8)) and set(numbers >> 37) == set(range(8, 16))
    for x in (torch.arange(3.0), torch.ones(7)):
        with pytest.raises(srt.ArgumentError, match="the export's condition"):
            program(x)


def test_axes_that_may_be_one_only_together_are_allowed_that():
    from shortrt.compiler.frontends.frameworks.pytorch.conditions import holds
    from shortrt.compiler.frontends.frameworks.pytorch.running import Runner
    from shortrt.compiler.frontends.frameworks.pytorch.small_sizes import least_sizes

    net = module(lambda self, x, mask: x * mask[torch.arange(x.shape[0])])  # as transformers reads a mask
    source = recognise(net, (torch.ones(3), torch.ones(3)), ({0: AUTO}, {0: AUTO}))
    conditions = list(least_sizes(Runner(source._program, [], []), net, source._interface, []))
    allowed = [(a, b) for a in (1, 3) for b in (1, 3) if all(holds(each, [[a], [b]]) for each in conditions)]
    assert allowed == [(1, 1), (1, 3), (3, 3)]


def test_a_branch_for_one_row_tells_two_modules_apart_in_the_cache():
    def identity(forward):
        return list(recognise(module(forward), (torch.ones(3),), ({0: AUTO},)).identity())

    plain = identity(lambda self, x: x * 2)
    assert plain == identity(lambda self, x: x * 2) != identity(lambda self, x: x if x.shape[0] == 1 else x * 2)


def test_state_in_plain_attributes_is_kept_and_what_is_no_state_is_not():
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3.0)
        earlier, self.delayed = self.delayed, x * 2
        self.total = self.total + x
        self.layer.count.add_(1)
        self.shown = self.layer(x)
        written = nn.functional.dropout(self.shown, 0.5, training=False)
        written *= 3
        return self.total * self.table + self.layer.count + self.shown, earlier

    net = module(forward, layer=nn.Linear(3, 3), table=None, delayed=torch.zeros(3))
    net.total, net.layer.count = torch.ones(3), torch.zeros(())
    program = srt.load(net, example=(torch.zeros(3),))
    assert (net.table, net.total.tolist(), net.layer.count, hasattr(net, "shown")) == (None, [1] * 3, 0, False)
    for x in torch.randn(3, 3):
        for ours, theirs in zip(program(x), net(x), strict=True):
            same(ours, theirs)


def _count(self, x):
    self.notes.calls += 1
    return x * (self.notes.calls > 100)


def _remember(self, x):
    self.first = x.mean() if self.first is None else self.first
    return x - self.first


def _assign_data(self, x):
    self.total.data = self.total + x
    return self.total * 2


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (_count, r"changes notes\.calls in a call"),
        (_remember, "changes first in a call"),
        (_assign_data, r"assigns to a tensor's \.data"),
        (lambda self, x: self.rows.append(x) or sum(self.rows), r"changes rows\[\d\]"),
        (lambda self, x: self.rows[0].add_(x) * 2, r"changes rows\[0\]"),
        (lambda self, x: setattr(self, "total", torch.cat([self.total, x])) or x, "shape or type of the state total"),
        (lambda self, x: x * random.random(), "Python's or NumPy's random numbers"),
    ],
)
def test_state_that_a_program_cannot_keep_is_refused(forward, message):
    net = module(forward, total=torch.zeros(3), rows=[torch.zeros(3)], notes=types.SimpleNamespace(calls=0))
    net.register_buffer("first", None)
    before = repr(vars(net)), random.getstate()
    with pytest.raises(srt.CompileError, match=message):
        srt.load(net, example=(torch.ones(3),))
    assert (repr(vars(net)), random.getstate()) == before


def test_the_reference_computes_what_was_exported():
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    example = {"src": torch.randn(2, 4, 8), "src_key_padding_mask": torch.arange(4) >= torch.tensor([[4], [2]])}
    (found,) = recognise(net, example).run([each.numpy() for each in example.values()])
    same(found, net(**example))  # With gradients it leaves its fast path, which gives zeros for the padding.
    assert torch.backends.mha.get_fastpath_enabled()


def test_training_mode_is_no_obstacle_where_it_changes_nothing():
    net, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0), nn.LayerNorm(4), nn.GRU(4, 3)), torch.randn(5, 2, 4)
    same(srt.load(net, example=(x,))(x)[0], net(x)[0])
    assert all(each.training for each in net.modules())


def test_a_plain_function_with_what_it_refers_to():
    layer, shift, x = nn.Linear(4, 3), torch.randn(3), torch.randn(5, 4)

    def scores(rows, scale=2):
        return {"y": layer(rows).softmax(1) * scale + shift, "best": rows.max(1)}

    program = srt.load(scores, example=(x[:2],), dynamic_shapes={"rows": {0: AUTO}})
    same(program(rows=x).y, scores(x)["y"])
    same(program(x).best.indices, x.argmax(1))
    for function in (torch.tanh, functools.partial(torch.add, other=x), layer.forward):
        (found,) = recognise(function, (x,)).run([x.numpy()])
        same(found, function(x))


def test_a_tensor_that_a_call_spells_out_is_no_state():
    def shifted(x):
        return torch.tensor([1.0, 2, 3]).add_(x) * torch.tensor(2)

    program = srt.load(shifted, example=(torch.zeros(3),))
    for x in torch.randn(2, 3):
        same(program(x), shifted(x))


def test_a_function_with_state_is_refused_and_its_state_is_left_alone():
    count, total, seen, dropout = 0, torch.zeros(3), [], nn.Dropout()

    def counting(x):
        nonlocal count
        count += 1
        return x * count

    for function, message in [
        (counting, "assigns to the outer variable count"),
        (lambda x: total.add_(x) * 2, "writes to a tensor that is neither"),
        (lambda x: seen.append(x) or sum(seen), r"changes seen\[\d\]"),
        (lambda x: dropout(x) + 1, "Dropout is in training mode"),
    ]:
        with pytest.raises(srt.Error, match=message):
            srt.load(function, example=(torch.ones(3),))
    assert (count, total.tolist(), seen) == (0, [0] * 3, [])


def test_a_call_that_does_not_fit_says_how_to_load_or_to_call():
    program = srt.load(nn.ReLU(), example=(torch.ones(3),))
    with pytest.raises(srt.ArgumentError, match="To let an axis vary, load the module with dynamic_shapes="):
        program(torch.ones(4))
    with pytest.raises(srt.ArgumentError, match=re.escape("write program(**inputs)")):
        program({"input": torch.ones(3)})


def test_recurrent_layers_take_any_length():
    layers = {"a": nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True), "b": nn.GRU(12, 4, bias=False)}
    net = module(lambda self, x: (self.a(x), self.b(self.a(x)[0])), **layers)
    program = srt.load(net, example=(torch.randn(2, 7, 5),), dynamic_shapes=({0: AUTO, 1: AUTO},))
    x, flat = torch.randn(3, 11, 5), torch.utils._pytree.tree_leaves
    for ours, theirs in zip(flat(program(x)), flat(net(x)), strict=True):
        same(ours, theirs)


def test_a_saved_program_on_the_command_line_and_without_torch(tmp_path, run_python):
    net, x = module(lambda self, x: {"y": self.layer(x)}, layer=nn.Linear(4, 3)), torch.randn(5, 4)
    exported = torch.export.export(net, (torch.ones(2, 4),), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(exported, path := tmp_path / "net.pt2")
    np.save(tmp_path / "x.npy", x.numpy())
    np.save(tmp_path / "y.npy", net(x)["y"].detach().numpy())
    same(srt.load(exported, shapes={"x": (5, 4)})(x).y, net(x)["y"])
    assert str(srt.check(path)).startswith("The build by the recipe 'kernels' matches PyTorch")
    words = ["run", str(path), f"--input=@{tmp_path}/x.npy", f"--expected_output=@{tmp_path}/y.npy"]
    for start in ("", "sys.modules['torch'] = None"):
        done = run_python(f"import sys; from shortrt.cli import main\n{start}\nsys.exit(main({json.dumps(words)}))")
        assert done.returncode == 0, done.stderr
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(srt.CompileError, match=r"is not a whole \.pt2 file"):
        srt.load(path)


class Marker:
    """Unpickling it makes a file."""

    def __reduce__(self):
        return open, ("marker", "w")


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_nothing_in_a_saved_program_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = module(lambda self, x: self.layer(x) * 2 if x.shape[0] < 9 else x, layer=nn.Linear(2, 2))
    torch.export.save(torch.export.export(net, (x := torch.ones(3, 2),), dynamic_shapes=({0: AUTO},)), "plain.pt2")
    with zipfile.ZipFile("plain.pt2") as plain:
        parts = {name.removeprefix("plain/"): plain.read(name) for name in plain.namelist()}
    graph, listing, code = "models/model.json", "data/weights/model_weights_config.json", b"open('marker', 'w')"

    def read(changes):
        with zipfile.ZipFile("model.bin", "w") as archive:
            for name, content in (parts | changes).items():
                archive.writestr(f"plain/{name}", content)
        source = recognise(pathlib.Path("model.bin"))
        (result,) = source.run([x.numpy()])
        source.convert({})
        return result

    def edited(name, old, new):
        assert old in parts[name]
        return {name: parts[name].replace(old, new, 1)}

    same(read({"data/sample_inputs/model.pt": pickled(((Marker(),), {}))}), net(x))
    for changes, message in [
        ({"data/weights/model.pt": pickled({"w": Marker()})}, "pickled objects"),
        (edited(listing, b'"use_pickle": false', b'"use_pickle": true'), "the pickled object 'layer.weight'"),
        (edited(graph, b'"Symbol(', b'"' + code + b" and Symbol("), "the formula"),
        (edited(graph, b'"Symbol(', b'"Add(\\"' + code + b'\\") + Symbol('), "the formula"),
        (edited(graph, b'"guards_code": ["', b'"guards_code": ["' + code + b" and "), "a program cannot test"),
        (edited(graph, b"torch.ops.aten.mul.Tensor", b"torch.os.system"), "a call of 'torch.os.system'"),
        (edited(graph, b'"forward_arg_names": ["x', b'"forward_arg_names": ["x=' + code), "the name"),
    ]:
        with pytest.raises(srt.CompileError, match=message):
            read(changes)
    assert not pathlib.Path("marker").exists()


def test_an_export_that_computes_something_else_is_refused():
    net = module(lambda self, x: x + (1 if torch.compiler.is_exporting() else 2))
    with pytest.raises(srt.CompileError, match="does not give what PyTorch gives"):
        srt.load(net, example=(torch.ones(3),))


def test_a_random_module_is_unchecked_and_leaves_the_generator_alone():
    state = torch.get_rng_state()
    record = made(srt.compile(module(lambda self, x: x + torch.randn_like(x)), example=(torch.ones(30),)))
    assert record[2:] == ("unchecked", "'output' is made of random numbers") and torch.equal(
        state, torch.get_rng_state()
    )


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (nn.Dropout(), {}, r"Dropout is in training mode.*\nCall \.eval\(\)"),
        (nn.ReLU().eval(), {"example": None}, r"example=\(x,\)"),
        (module(lambda self, x: x if x.sum() > 0 else -x), {}, "branches or loops on a tensor's values"),
        (nn.Linear(3, 2).eval(), {"dynamic_shapes": ({0: torch.export.Dim("n")},)}, "fixes or limits an axis"),
        (nn.Linear(4, 2).eval(), {}, r"Check that module\(\*example\) runs"),
        (len, {"example": (np.ones(3),)}, r"Give tensors as example=\(x,\)\. For a function of JAX"),
        (nn.Sequential(nn.ReLU(), nn.BatchNorm1d(3)), {"example": (torch.ones(2, 3),)}, "is in training mode"),
        (module(lambda self, x: x + self.training).train(), {}, "Net is in training mode"),
        (nn.LSTM(3, 3, 2, dropout=0.5), {"example": (torch.ones(2, 3),)}, "LSTM is in training mode"),
    ],
)
def test_errors_are_short_and_have_a_remedy(net, options, message, capfd):
    with pytest.raises(srt.Error, match=message) as caught:
        srt.load(net, **{"example": (torch.ones(3),)} | options)
    assert len(str(caught.value)) < 520 and capfd.readouterr() == ("", "")
