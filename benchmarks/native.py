"""Models with mHC of their own, with and without `apply_kernels`: bytes moved, activations saved, and time on a CPU.

    TRITON_INTERPRET=1 python -m benchmarks.native [--only counts|times]

Attention and MLPs return their input, so all that is measured belongs to the connections, the norms and the head.
`benchmarks/traffic.py` has the unit and the method of the counts.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import torch

from .timing import describe_hardware, header, race, row
from .tiny import Hollow, replace_sublayers
from .traffic import TOKENS, Allocations, hollow_model, model_traffic

FAMILIES = ("deepseek_v4", "hy_v4")  # glm5_next has the connection of the first, and hy_v4_vl that of the second
HIDDEN, LAYERS = 2048, 16


def saved_per_sublayer(family: str, hidden: int = HIDDEN, **options: Any) -> float:
    """C, with the input that each sublayer keeps."""

    def saved(layers: int) -> int:
        model = hollow_model(hidden, layers, family=family, **options)
        x = torch.randn(1, TOKENS, hidden, dtype=torch.bfloat16, requires_grad=True)
        with Allocations() as seen:
            output = model(inputs_embeds=x, use_cache=False)
        assert output.last_hidden_state.requires_grad
        return seen.alive()

    return (saved(3) - saved(2)) / (2 * 2 * hidden * TOKENS)


class Same(Hollow):
    def forward(self, hidden_states: torch.Tensor, **_: Any) -> Any:
        return self.returned(hidden_states)


def step(family: str, tokens: int, hidden: int, stock: bool) -> Callable[[], object]:
    """Four layers in float32. One token is forward only."""
    model = hollow_model(hidden, 4, torch.float32, family, stock, hc_backend="torch")
    replace_sublayers(model, Same)
    x = torch.randn(tokens, 1, hidden, requires_grad=True)

    def forward() -> torch.Tensor:
        return model(inputs_embeds=x, use_cache=False).last_hidden_state

    return torch.no_grad()(forward) if tokens == 1 else lambda: forward().sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["counts", "times"])
    only = parser.parse_args().only
    if only != "times":
        header("Family", "Stock moves, C", "Kernels move", "Stock saves, C", "Kernels save", "PyTorch backend saves")
        for family in FAMILIES:
            moved = [model_traffic(HIDDEN, LAYERS, family=family, stock=stock)[1] for stock in (True, False)]
            row(
                [
                    family,
                    *moved,
                    *(saved_per_sublayer(family, **o) for o in ({"stock": True}, {}, {"hc_backend": "torch"})),
                ]
            )
    if only != "counts":
        print(f"\n{describe_hardware()}")
        header("Family", "Tokens", "Hidden", "Stock, ms", "Times as fast")
        for family, shape in itertools.product(FAMILIES, [(1, 4096), (131, 896), (512, 4096)]):
            stock, ours = race({name: step(family, *shape, name == "stock") for name in ("stock", "ours")}, 3).values()
            row([family, *shape, stock * 1e3, stock / ours])


if __name__ == "__main__":
    main()
