"""Telling whether the weights of a graph from `torch.compile` have changed."""

import os

import pytest

from shortrt.hal import pages

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("is_watched", [True, False])
def test_every_change_gives_another_fingerprint(is_watched, monkeypatch):
    from shortrt.tools import fingerprints

    if not is_watched:
        monkeypatch.setitem(pages._trackers, os.getpid(), None)
    net = torch.nn.Linear(300, 300)
    net.register_buffer("columns", torch.randn(300, 600)[:, ::2])
    net.register_buffer("turns", torch.randn(3, dtype=torch.complex64))
    early, optimiser = net.weight.detach().numpy().reshape(-1), torch.optim.SGD(net.parameters(), 0.1, foreach=True)

    def step():
        net(torch.ones(300)).sum().backward()
        optimiser.step()

    changes = [
        *(lambda at=at: early.__setitem__(at, 7) for at in (0, 1500, 45_000, -1)),
        lambda: net.weight.data.add_(1),
        lambda: net.bias.data[-1].zero_(),
        lambda: net.columns.data[-1, -1].zero_(),
        lambda: net.turns.data.mul_(2),
        step,
        lambda: net.load_state_dict({name: 2 * x for name, x in net.state_dict().items()}),
        lambda: setattr(net.weight, "data", net.weight.data.t()),
        *[lambda: setattr(net, "weight", torch.nn.Parameter(torch.randn(300, 300)))] * 3,
        lambda: net.weight.share_memory_().data.neg_(),
        lambda: net.weight.data[150].zero_(),
    ]
    graphs, seen, read, digest = [fingerprints.Fingerprints() for _ in range(2)], set(), [], fingerprints._digest
    monkeypatch.setattr(fingerprints, "_digest", lambda weight: read.append(weight.numel()) or digest(weight))
    for change in [int, *changes]:
        change()
        weights = list(net.state_dict().values())
        (found,) = {graph.of(weights) for graph in graphs}
        assert found not in seen
        seen.add(found)
        read.clear()
        assert graphs[0].of(weights) == found and read == [3]
    assert graphs[0].of([weight.clone() for weight in weights]) == found


def test_a_snapshot_notices_every_bit(monkeypatch):
    """It is for weights on a GPU, but works on any device."""
    from shortrt.tools import fingerprints

    monkeypatch.setattr(fingerprints, "_JOINED_BYTES", 100)
    weights = [torch.zeros(3, 5, requires_grad=True), torch.full((), torch.nan), torch.zeros(6, 4)[:, ::2].T]
    weights += [torch.zeros(3, dtype=dtype) for dtype in (torch.bfloat16, torch.float64, torch.complex64)]
    for weight in weights:
        snapshot = fingerprints.Snapshot(weights, range(len(weights)))
        assert snapshot.still_holds(weights)
        weight.data[(-1,) * weight.ndim] = -0.0
        assert not snapshot.still_holds(weights)
