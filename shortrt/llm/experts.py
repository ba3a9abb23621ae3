"""A mixture of experts in place of a decoder's MLP."""

from collections.abc import Callable, Sequence

from shortrt.llm.decoder import MLP
from shortrt.llm.layers import Routes, mixture
from shortrt.llm.settings import Settings
from shortrt.llm.stored import Stored
from shortrt.llm.tensors import Tensor
from shortrt.llm.weights import Weights

_MOST_EXPERTS = 4096


def gguf_names(module: str) -> dict[str, str]:
    return {f"{module}.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "down", "gate_up")}


class Experts:
    def __init__(self, s: Settings, count: str, chosen: str, width: str) -> None:
        """It takes the keys of its sizes."""
        self.count, self.width = s.size(count, most=_MOST_EXPERTS), s.size(width, multiple=2)
        self.chosen = s.size(chosen, most=self.count)

    def router(self, x: Tensor, w: Weights) -> Tensor:
        """A slight error here would pick another expert."""
        return w.matrix(self.count, x.shape[-1], role="exact")(x)

    def gather(self, w: Weights, source: Weights, names: Sequence[str] = MLP) -> None:
        """A checkpoint may have a module for each expert, in `source`."""
        for ours, theirs in zip(MLP, names, strict=True):
            found = [stored for at in range(self.count) if (stored := (source / f"{at}.{theirs}").find())]
            if found:
                (w / ours).offer(Stored.stack(found))

    def __call__(
        self,
        x: Tensor,
        w: Weights,
        shares: Tensor,
        chosen: Tensor,
        gated: Callable[[Tensor, Tensor], Tensor],
        is_biased: bool = False,
    ) -> Tensor:
        if not (w / "gate_proj").find():
            w.split("gate_up_proj", gate_proj=self.width, up_proj=self.width)

        def linear(rows: Tensor, routes: Routes, name: str, columns: int) -> Tensor:
            bias = routes.own((w / name).floats(self.count, columns, part="bias")) if is_biased else 0
            return (w / name).matrix(self.count, columns, rows.shape[-1])(rows, routes.table) + bias

        def expert(rows: Tensor, routes: Routes) -> Tensor:
            gate, up = (linear(rows, routes, name, self.width) for name in MLP[:2])
            return linear(gated(gate, up), routes, "down_proj", x.shape[-1])

        return mixture(x, shares, chosen, expert)
