"""One sublayer's forward (write, coefficients, read and RMSNorm) in a CUDA graph, beside the inference engines'.

    python -m benchmarks.decoding [--peer vLLM|DeepGEMM] [--hidden 4096 7168] [--tokens 1 8 32 128]

The stack has 64 connections, whose weights exceed the L2 cache as a model's do. Nothing runs between the connections.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mhc_transformers import HyperConnection

from .peer_imports import import_deep_gemm, import_vllm
from .timing import capture_graph, describe_hardware, header, race, reserve_device, row

DEPTH, EPS, N, ROUNDS = 64, 1e-6, 4, 20
TOLERANCE = 0.05  # of the last input's relative error, after 64 sublayers in bfloat16


def create_connections(hidden_size: int, single_pass: bool) -> list[HyperConnection]:
    settings = {"hc_backend": "triton", "hc_mixing": "sinkhorn", "hc_single_pass": single_pass}
    connections = [HyperConnection(hidden_size, index, **settings) for index in range(DEPTH)]
    for connection in connections:
        connection.weight.normal_(std=0.5)
    return connections


def run_ours(connections: list[Any], norm: Any, streams: Any, y: Tensor, _: tuple) -> Tensor:
    for connection in connections:
        h, streams = connection(streams, norm)
        streams = streams + y
    return h


def run_vllm(connections: list[Any], norm: Any, x: Tensor, y: Tensor, first_write: tuple) -> Tensor:
    kernels, (post, res, pre) = import_vllm(), first_write
    for hc in connections:
        arguments = (y, x, post, res, hc.weight, hc.scale, hc.bias, EPS, EPS, EPS, 2.0, ROUNDS)
        if hc.hc_single_pass:
            x, post, res, h, pre, _ = kernels.mhc_fused_post_pre_delayed_tilelang(*arguments, pre, norm.weight)
        else:
            x, post, res, h = kernels.mhc_fused_post_pre_tilelang(*arguments, norm_weight=norm.weight)
    return h


def run_deep_gemm(connections: list[Any], norm: Any, x: Tensor, y: Tensor, first_write: tuple) -> Tensor:
    post, res, pre = first_write
    state = (x, pre[..., None], post, res)
    for hc in connections:
        settings = (hc.weight, hc.scale, hc.bias, N, EPS, EPS, 2.0, EPS, ROUNDS, norm.weight, EPS, 1.0)
        earlier, state, h = state, tuple(map(torch.empty_like, state)), torch.empty_like(y)
        import_deep_gemm().mega_mhc(y, *earlier, *settings, *state, h)
    return h


# Each peer, and the values of `hc_single_pass` that it implements.
PEERS = {"vLLM": (run_vllm, (False, True)), "DeepGEMM": (run_deep_gemm, (True,))}


def create_runs(run_peer: Callable, connections: list[Any], token_count: int) -> dict[str, Callable[[], Tensor]]:
    """Return our stack and the peer's on equal inputs. A peer starts with a write, so it gets an empty one."""
    hidden_size = connections[0].hidden_size
    norm = torch.nn.RMSNorm(hidden_size, EPS, dtype=torch.bfloat16)
    x = torch.randn(token_count, N, hidden_size, dtype=torch.bfloat16)
    identity = torch.eye(N).repeat(token_count, 1, 1)
    first_write = (torch.zeros(token_count, N, 1), identity, identity[:, 0].contiguous())
    inputs = (connections, norm, x, 0.1 * torch.randn_like(x[:, 0]), first_write)
    runs = {"ours": partial(run_ours, *inputs), "peer": partial(run_peer, *inputs)}
    ours, theirs = (run().float() for run in runs.values())
    if not (error := (ours - theirs).norm() / theirs.norm()) < TOLERANCE:
        raise AssertionError(f"The outputs differ by {error:.1%} at {token_count} tokens of size {hidden_size}.")
    return runs


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", choices=PEERS, default="vLLM")
    parser.add_argument("--hidden", nargs="+", type=int, default=[4096, 7168])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 32, 128])
    args = parser.parse_args()
    torch.set_default_device("cuda")
    (run_peer, variants), cases = PEERS[args.peer], {}
    for hidden_size in args.hidden:
        for single_pass in variants:
            connections = create_connections(hidden_size, single_pass)
            cases |= {(hidden_size, single_pass, n): create_runs(run_peer, connections, n) for n in args.tokens}
    with reserve_device():
        print(describe_hardware())
        header("Hidden", "Single-pass", "Tokens", "Ours, µs", f"{args.peer}, µs", "Times as fast")
        for case, runs in cases.items():
            ours, theirs = race({name: capture_graph(run) for name, run in runs.items()}, burst=0.02).values()
            row([*case, ours / DEPTH * 1e6, theirs / DEPTH * 1e6, theirs / ours])


if __name__ == "__main__":
    main()
