"""Hyper-connections around blocks of your own: python examples/own_block.py"""

import torch
from torch import Tensor, nn

from mhc_transformers import HyperConnection, collapse_streams, expand_streams, parameter_groups


class Network(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.connections = nn.ModuleList(HyperConnection(width, index) for index in range(depth))
        self.norms = nn.ModuleList(nn.RMSNorm(width, eps=1e-6) for _ in range(depth))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        streams = expand_streams(x)
        for connection, norm, block in zip(self.connections, self.norms, self.blocks, strict=True):
            h, streams = connection(streams, norm)  # in place of x = x + block(norm(x))
            streams = streams + block(h)
        return collapse_streams(streams)


torch.manual_seed(0)
network, x = Network(width=32, depth=4), torch.randn(128, 32)
optimizer = torch.optim.AdamW(parameter_groups(network, learning_rate=3e-3))
for step in range(101):
    loss = nn.functional.mse_loss(network(x), x.roll(1, -1).sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
