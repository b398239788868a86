"""One token on a CPU through a converted stack with empty sublayers, beside a loop of `DeepseekV4HyperConnection`.

    python -m benchmarks.one_token

Our side is a converted Llama's whole `forward`, masks included. The peer's is a bare loop. Neither has norms.
"""

from collections.abc import Callable

import torch

from . import peers
from .native import Same
from .timing import describe_hardware, header, race, row
from .tiny import replace_sublayers
from .traffic import hollow_model, without_norms

LAYER_COUNT = 12


def create_steps(hidden_size: int) -> dict[str, Callable[[], object]]:
    model = hollow_model(hidden_size, LAYER_COUNT, torch.float32).eval()
    model.hc_stack.settings.hc_backend = "torch"
    replace_sublayers(model, Same)
    without_norms(model)
    peer, x = peers.DeepSeek(hidden_size, 2 * LAYER_COUNT, torch.float32, norm=False), torch.randn(1, 1, hidden_size)
    streams = x.unsqueeze(2).repeat(1, 1, peers.N, 1)
    return {"peer": lambda: peer(streams), "ours": lambda: model(inputs_embeds=x, use_cache=False)}


@torch.no_grad()
def main() -> None:
    print(describe_hardware())
    header("Hidden", "DeepSeek-V4, µs per sublayer", "Ours", "Times as fast")
    for hidden_size in (576, 2048, 4096):
        peer, ours = race(create_steps(hidden_size), rounds=21).values()
        row([hidden_size, peer / LAYER_COUNT / 2 * 1e6, ours / LAYER_COUNT / 2 * 1e6, peer / ours])


if __name__ == "__main__":
    main()
