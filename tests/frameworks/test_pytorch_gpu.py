"""Modules that are on a GPU. All but the first test need a build of PyTorch that has one."""

import pytest

import shortrt as srt

torch = pytest.importorskip("torch")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = torch.nn.Conv1d(64, 8, 3, padding=1), torch.nn.Linear(16, 4)

    def forward(self, x, log):
        y = self.linear(self.convolution(x)) + torch.arange(4, device=x.device)
        log.add_(1)
        return y, y.to("cpu").sum().to(x.device)


def test_a_graph_that_was_traced_on_a_gpu_is_converted_and_left_as_it_was():
    """PyTorch traces on tensors without values, for which it needs no GPU."""
    from shortrt.compiler.frontends.frameworks import recognise

    net, hollow, x = Net().eval(), Net().eval(), torch.randn(3, 64, 16)
    with torch._subclasses.FakeTensorMode(), torch.device("cuda:1"), torch.no_grad():
        for layer in hollow.children():
            for name, weight in list(layer.named_parameters()):
                setattr(layer, name, torch.nn.Parameter(torch.empty(weight.shape), requires_grad=False))
        fakes = torch.empty(x.shape), torch.empty(2)
        traced = torch.export.export(hollow, fakes, dynamic_shapes=({0: torch.export.Dim.AUTO}, None))
    traced.state_dict.update(net.named_parameters())
    traced.example_inputs = (x, torch.zeros(2)), {}
    before = str(traced)

    assert recognise(traced).home == "cuda://1"
    y, total = srt.load(traced, "local-sync")(x[:2], torch.zeros(2))
    torch.testing.assert_close((torch.from_dlpack(y), torch.from_dlpack(total)), net(x[:2], torch.zeros(2)))
    assert str(traced) == before and "cuda" in before
    with torch.autocast("cpu"), pytest.raises(srt.CompileError, match="Turn autocast off"):
        srt.load(traced, "local-sync")


@pytest.fixture
def net(device):
    if device.uri not in ("cuda", "hip") or not torch.cuda.is_available():
        pytest.skip("PyTorch and shortrt have no GPU in common")
    return Net().eval().cuda()


def expected(net, x):
    from shortrt.compiler.frontends.frameworks.pytorch.devices import true_float32

    with torch.no_grad(), true_float32():
        return net(x, torch.zeros(2, device="cuda"))[0]


def test_load_follows_the_module_and_shares_its_tensors(device, net):
    log = torch.zeros(2, device="cuda")
    model = srt.load(net, example=(torch.randn(3, 64, 16, device="cuda"), log))
    assert model.device is device
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            x = torch.randn(3, 64, 16, device="cuda")
            y = torch.from_dlpack(model(x, log)[0])
            torch.testing.assert_close(y, expected(net, x), atol=1e-4, rtol=1e-4)
    assert not log.any()
    shared = srt.from_dlpack(log)
    model(x, shared)
    assert log.tolist() == [1, 1] and torch.from_dlpack(shared).data_ptr() == log.data_ptr()


def test_torch_compile_follows_its_weights(net):
    from shortrt.tools.dynamo import backend

    fast, x, log = torch.compile(net, backend=backend), torch.randn(3, 64, 16, device="cuda"), torch.zeros(2).cuda()
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(fast(x, log)[0], expected(net, x), atol=1e-4, rtol=1e-4)
        net.linear.bias.data.add_(1)
    assert log.tolist() == [2, 2]
