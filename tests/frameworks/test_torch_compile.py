"""The back end of torch.compile, against eager PyTorch."""

import pytest

import shortrt as srt

from torch_support import module, nn, same, torch

pytestmark = pytest.mark.needs_compiler


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_torch_compile(run_python):
    done = run_python(
        """
        import torch

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 4)
                self.register_buffer("calls", torch.zeros(()))

            def forward(self, x):
                self.calls += 1
                y = self.layer(x).reshape(x.shape[0] * 2, 2)
                return y.relu() if y.sum().item() > -1e9 else y

        net = Net().eval()
        fast = torch.compile(net, backend="shortrt")
        with torch.no_grad():
            for rows in (3, 5, 8):
                torch.testing.assert_close(fast(x := torch.randn(rows, 4)), net(x))
            net.layer.weight.data.mul_(2)
            torch.testing.assert_close(fast(x), net(x))
            net.layer.weight.data.copy_(net.layer.weight.flip(0))  # the same numbers, and the same version
            torch.testing.assert_close(fast(x), net(x))
        assert net.calls == 10
        torch.compile(net.layer, backend="shortrt")(x).sum().backward()
        """,
        600,
    )
    assert "is for inference, and computes no gradients" in done.stderr.splitlines()[-2], done.stderr


def test_torch_compile_keeps_views_strides_and_the_seed():
    def step(cache, x, other):
        row, columns = cache[1], x.t() * 2
        wide = columns[:1].expand(2, -1)
        torch._dynamo.graph_break()
        row += columns.t().view(-1)[:4]
        columns += 1
        return other * 1, wide, torch.rand(4)

    def arguments(rows, overlapping):
        cache = torch.arange(12.0).reshape(3, 4)
        return cache, torch.randn(rows, 3), cache[1] if overlapping else torch.ones(4)

    def results(function, *case, seed=1):
        torch.manual_seed(0)
        given = arguments(*case)
        torch.manual_seed(seed)
        *found, noise = function(*given)
        return [*found, *given], noise

    fast, noises = torch.compile(step, backend="shortrt", dynamic=True), []
    for case in [(5, False), (6, False), (6, True)]:
        (ours, noise), (theirs, _) = results(fast, *case), results(step, *case)
        torch.testing.assert_close(ours, theirs, check_stride=True)
        noises.append(noise)
    assert torch.equal(noises[0], noises[1]) and not torch.equal(noises[0], results(fast, 5, False, seed=2)[1])


@pytest.mark.slow
def test_autocast_and_the_default_type_are_part_of_a_program():
    net, x = nn.Linear(16, 4).eval(), torch.randn(4, 16)
    fast = torch.compile(net, backend="shortrt")
    for is_on in (True, False):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=is_on):
            torch.testing.assert_close(fast(x), net(x), **{"rtol": 0.02, "atol": 0.02} if is_on else {})
            assert srt.load(net, example=(x,))(x).dtype.name == ("bfloat16" if is_on else "float32")
    third, counts = module(lambda self, n: n / 3), torch.arange(5)
    for dtype in (torch.float64, torch.float32):
        torch.set_default_dtype(dtype)
        try:
            same(srt.load(third, example=(counts,))(counts), third(counts))
        finally:
            torch.set_default_dtype(torch.float32)


@pytest.mark.slow
def test_compile_takes_python_floats_that_change():
    x = torch.randn(3, 8)
    for epsilon in (1e-5, 0.5):
        net = nn.Sequential(nn.LayerNorm(8, eps=epsilon), nn.Dropout(0.1), nn.LeakyReLU(epsilon)).eval()
        with torch.no_grad():
            torch.testing.assert_close(torch.compile(net, backend="shortrt", dynamic=True)(x), net(x))


@pytest.mark.slow
def test_compile_takes_the_fast_path_of_an_encoder_layer():
    layers = (
        nn.TransformerEncoderLayer(8, 2, 16, activation=activation, norm_first=is_first, batch_first=True).eval()
        for activation, is_first in (("relu", False), ("gelu", True), ("relu", True))
    )
    first, second, third = layers
    padding, causal = torch.arange(5) >= torch.tensor([[3], [5]]), nn.Transformer.generate_square_subsequent_mask(5)

    def encode(x):
        return third(second(first(x), src_key_padding_mask=padding), src_mask=causal)

    with torch.no_grad():
        x = torch.randn(2, 5, 8)
        torch.testing.assert_close(torch.compile(encode, backend="shortrt", fullgraph=True)(x), encode(x))


@pytest.fixture
def compiled(monkeypatch):
    """The programs that the back end loads. It has not warned of anything yet."""
    from shortrt.tools import dynamo

    programs = []
    monkeypatch.setattr(dynamo, "load", lambda *a, **k: programs.append(srt.load(*a, **k)) or programs[-1])
    dynamo._warn_once.cache_clear()
    return programs


@pytest.mark.slow
def test_an_operator_that_is_lacking_runs_eagerly_between_compiled_pieces(compiled, recwarn):
    def forward(self, x, cache):
        y = self.first(x).t()
        middle, where = y.median(0)
        cache[0] = middle[0]
        return self.second(y.t() - middle.view(x.shape[0], 1)), where, y

    net = module(forward, first=nn.Linear(4, 5), second=nn.Linear(5, 2))
    fast = torch.compile(net, backend="shortrt", dynamic=True, fullgraph=True)
    for rows in (3, 7):
        x, ours, theirs = torch.randn(rows, 4), torch.zeros(2), torch.zeros(2)
        with torch.no_grad():
            torch.testing.assert_close((fast(x, ours), ours), (net(x, theirs), theirs), check_stride=True)
    assert len(compiled) == 2
    assert [str(each.message)[:30] for each in recwarn if "shortrt" in str(each.message)] == [
        "shortrt cannot compile median,"
    ]


@pytest.mark.slow
def test_lacking_operators_on_weights_alone_and_those_that_only_write(compiled, recwarn):
    @torch.library.custom_op("example::bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        x += 1

    def forward(self, x):
        y = x * self.layer.weight.abs().median()
        bump(y)
        return y * 2

    net, x = module(forward, layer=nn.Linear(4, 5)), torch.randn(3)
    with torch.no_grad():
        same(torch.compile(net, backend="shortrt")(x), net(x))
    said = [str(each.message) for each in recwarn if "shortrt" in str(each.message)]
    assert (len(compiled), said) == (2, ["shortrt cannot compile bump, median, so PyTorch runs that eagerly."])


@pytest.mark.slow
def test_a_graph_that_fails_its_check_runs_eagerly(monkeypatch, compiled):
    def refuse(*_, **__):
        raise srt.CompileError("No build agrees.")

    monkeypatch.setattr(srt, "load", refuse)
    with pytest.warns(UserWarning, match="runs a whole graph eagerly.*No build agrees"):
        same(torch.compile(lambda x: x.exp() + 1, backend="shortrt")(x := torch.randn(3)), x.exp() + 1)


@pytest.mark.slow
def test_autocast_within_the_compiled_code():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = self.layer(x.relu())
        return y, self.layer(x)

    net, x = module(forward, layer=nn.Linear(16, 4)), torch.randn(4, 16)
    with torch.no_grad():
        (narrow, wide), expected = torch.compile(net, backend="shortrt")(x), net(x)
    torch.testing.assert_close(narrow, expected[0], rtol=0.02, atol=0.02)
    torch.testing.assert_close(wide, expected[1])
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.slow
def test_a_pipeline_and_a_sentence_transformer_compile_once(compiled, recwarn):
    from sentence_transformers import SentenceTransformer
    from transformers import pipeline

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["Short.", "One that is a little longer.", "A third one."]
    extractor, encoder = pipeline("feature-extraction", name), SentenceTransformer(name)
    for model, call, cases in [
        (extractor.model, extractor, texts),
        (encoder, encoder.encode, [texts[:2], texts, texts[::2] * 3]),
    ]:
        expected = list(map(call, cases))
        compiled.clear()
        model.compile(backend="shortrt", dynamic=True)
        for case, values in zip(cases, expected, strict=True):
            same(torch.tensor(call(case)), torch.tensor(values))
        assert len(compiled) == 1
    assert not [each for each in recwarn if "shortrt" in str(each.message)]
