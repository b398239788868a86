"""Grids, buffers and the library's matrix products for the gated kernels. `fused/tilings.py` has the legend of sizes.

A product whose operands and result must be in memory anyway is left to cuBLAS. The kernels compute the others, so that
the gates' logits, the gradient of U and the backward's U never reach memory.
"""

from typing import Any

import torch
from torch import Tensor

from ..fused.builds import launch
from ..fused.gated_backward import (
    gated_logits_backward_kernel,
    gated_mix_backward_kernel,
    gated_streams_backward_kernel,
    gated_weights_backward_kernel,
)
from ..fused.gated_forward import gated_activate_kernel, gated_mix_kernel, gated_normalize_kernel
from ..fused.launch import cdiv, choose_share_count, create_scratch
from ..fused.tilings import Tile
from ..spec import GatedSpec, count_gated_logits
from ..state import cast


class GatedLauncher:
    """One read's parameters and sizes. The arguments are those of `ops.gated_read`."""

    def __init__(
        self,
        x: Tensor,
        gain: Tensor,
        read_gain: Tensor,
        down: Tensor,
        up: Tensor,
        write: Tensor | None,
        gate_eps: float,
        value_eps: float | None,
        operand_dtype: torch.dtype,
        is_decoding: bool = False,
    ) -> None:
        n, channels, rank = (int(size) for size in (*x.shape[-2:], down.shape[0]))
        self.spec, self.device = GatedSpec(n, channels, rank, operand_dtype, is_decoding), x.device
        self.token_count, self.width = x.numel() // (n * channels), count_gated_logits(n, rank)
        self.gain, self.read_gain, self.down, self.up, self.write = gain, read_gain.contiguous(), down, up, write
        self.epsilons, self.up_operand = (gate_eps, value_eps), cast(up, operand_dtype).contiguous()

    def create_operand(self, *shape: int) -> Tensor:
        return self.up_operand.new_empty(shape)

    def pack_weights(self) -> Tensor:
        """Return down | write | zeros, of shape `[P, n·C]`, so that one product gives all logits."""
        n, channels, rank = self.spec[:3]
        weights = self.create_operand(self.width, n * channels)
        weights[:rank], weights[rank:] = self.down, 0
        if self.write is not None:
            weights[rank : rank + n] = self.write
        return weights

    def launch_by_tokens(self, kernel: Any, *arguments: Any) -> None:
        def create_arguments(tile: Tile, _: int) -> tuple:
            return (cdiv(self.token_count, tile["BT"]), 1, 1), (self.token_count,)

        launch(kernel, self.spec, self.device, arguments, create_arguments)

    def launch_by_tiles(self, kernel: Any, *arguments: Any, sums: tuple[str, ...] = ()) -> tuple:
        """Return the kernel's partial `sums`: of "columns" as `[blocks, n, C]`, and of "rows" as `[slices, T, n]`."""
        (n, channels), token_count = self.spec[:2], self.token_count

        def create_arguments(tile: Tile, _: int) -> tuple:
            blocks, slices = cdiv(token_count, tile["BT"]), cdiv(channels, tile["BC"])
            shapes = {"columns": (blocks, n, channels), "rows": (slices, token_count, n)}
            return (blocks * slices, 1, 1), (*(create_scratch(self.gain, *shapes[name]) for name in sums), token_count)

        return launch(kernel, self.spec, self.device, arguments, create_arguments)[:-1]

    def compute_activations(self, logits: Tensor, post: Tensor) -> Tensor:
        """Fill `post`, and return silu(down · vec(U) / n)."""
        activations = self.create_operand(self.token_count, self.spec.rank)
        self.launch_by_tokens(gated_activate_kernel, logits, activations, post)
        return activations

    def compute_weight_gradients(
        self, x: Tensor, writes: tuple, mean_squares: Tensor, dlogits: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of the packed `weights` and of the gain, in float32."""
        n, channels = self.spec[:2]

        def create_arguments(tile: Tile, program_count: int) -> tuple:
            tile_count = cdiv(self.width, tile["BK"]) * cdiv(channels, tile["BC"])
            group_counts = range(1, cdiv(program_count, n * tile_count) + 1)
            group_count = choose_share_count(
                n * tile_count, cdiv(self.token_count, tile["BT"]), group_counts, program_count
            )
            dweights = create_scratch(x, group_count, *weights.shape)
            dgain = create_scratch(x, group_count * cdiv(self.width, tile["BK"]), n, channels)
            return (tile_count, n, group_count), (dweights, dgain, self.token_count)

        arguments = (x, writes, self.gain, mean_squares, self.epsilons[0], dlogits, weights)
        dweights, dgain, _ = launch(gated_weights_backward_kernel, self.spec, self.device, arguments, create_arguments)
        return dweights[0] if len(dweights) == 1 else dweights.sum(0), dgain.sum(0)

    def run_forward(
        self,
        x: Tensor,
        writes: tuple,
        out: Tensor,
        post: Tensor,
        mean_squares: Tensor,
        logits: Tensor,
        stored: Any = None,
    ) -> None:
        (n, channels, rank, *_), token_count = self.spec, self.token_count
        u = self.create_operand(token_count, n, channels)
        self.launch_by_tokens(gated_normalize_kernel, x, writes, self.gain, self.epsilons[0], stored, u, mean_squares)
        if self.spec.is_decoding:  # the weights are far larger than U, so they are not copied
            logits[0, :, :rank], logits[0, :, rank:] = u.flatten(1) @ self.down.T, 0
            if self.write is not None:
                logits[0, :, rank : rank + n] = u.flatten(1) @ cast(self.write, u.dtype).T
        else:  # the backward needs each stream's share of the logits, for the gradient of that stream's rms
            torch.bmm(u.transpose(0, 1), self.pack_weights().view(-1, n, channels).permute(1, 2, 0), out=logits)
        source = (x, writes) if stored is None else (stored, ())
        activations = self.compute_activations(logits, post)
        arguments = (activations, self.up_operand, self.read_gain, mean_squares, self.epsilons[1], out)
        self.launch_by_tiles(gated_mix_kernel, *source, *arguments)

    def run_backward(
        self,
        x: Tensor,
        writes: tuple,
        last_write: tuple,
        mean_squares: Tensor,
        logits: Tensor,
        g: Tensor,
        dout: Tensor,
        dpost: Tensor,
    ) -> list[Tensor]:
        (n, channels, rank, *_), token_count = self.spec, self.token_count
        activations = self.compute_activations(logits, torch.empty_like(dpost))
        shared = (x, writes, activations, self.up_operand, self.read_gain, mean_squares, self.epsilons[1], dout)
        dgates = self.create_operand(token_count, n * channels)
        dread_gain, value_sums = self.launch_by_tiles(
            gated_mix_backward_kernel, *shared, dgates, sums=("columns", "rows")
        )
        dup, dactivations = dgates.T @ activations, dgates @ self.up_operand
        del dgates
        dlogits, radial = self.create_operand(token_count, self.width), torch.empty_like(dpost)
        arguments = (logits, dactivations, dpost, value_sums.sum(0), mean_squares, *self.epsilons, dlogits, radial)
        self.launch_by_tokens(gated_logits_backward_kernel, *arguments)
        weights = self.pack_weights()
        dweights, dgain = self.compute_weight_gradients(x, writes, mean_squares, dlogits, weights)
        dx, dy = x.new_empty(x.shape), torch.empty_like(last_write[0]) if last_write else None
        inputs = (self.gain, self.epsilons[0], g, int(g.stride(-2) != 0), dlogits, weights, radial, last_write)
        (dlast_post,) = self.launch_by_tiles(gated_streams_backward_kernel, *shared, *inputs, dx, dy, sums=("rows",))
        grads = [dx, dgain, dread_gain.sum(0), cast(dweights[:rank], self.down.dtype), cast(dup, self.up.dtype)]
        if self.write is not None:
            grads.append(dweights[rank : rank + n].to(self.write.dtype, copy=True))
        return grads if dy is None else [*grads, dy, dlast_post.sum(0)]
