"""Device functions that change how values lie in registers, and not the values."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def join_tiles(tiles: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """COUNT tiles, a power of two, along new last axes of size 2. The last tile pads the others."""
    if STEP == COUNT:
        return tiles[FIRST if len(tiles) > FIRST else len(tiles) - 1]
    else:
        return tl.join(join_tiles(tiles, FIRST, 2 * STEP, COUNT), join_tiles(tiles, FIRST + STEP, 2 * STEP, COUNT))


@triton.jit
def split_tiles(joined: tl.tensor) -> tl.tuple:
    """[rows, columns, COUNT] as COUNT tiles."""
    COUNT: tl.constexpr = joined.shape[2]
    if COUNT == 1:
        return (joined.reshape(joined.shape[0], joined.shape[1]),)
    else:
        left, right = tl.split(joined.reshape(joined.shape[0], joined.shape[1], COUNT // 2, 2))
        even, odd = split_tiles(left), split_tiles(right)
        tiles: tl.tuple = ()
        for i in tl.static_range(COUNT // 2):
            tiles += (even[i], odd[i])
        return tiles


@triton.jit
def keep_latest(a: tl.tensor, b: tl.tensor, next_a: tl.tensor, next_b: tl.tensor) -> tl.tuple:
    return next_a, next_b


@triton.jit
def pin_layout(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """a and b, both in the layout that loads give.

    Left alone, the compiler spreads a dot's layout over the arithmetic around it, or does that arithmetic twice. A scan
    that keeps the latest element changes no value and costs no instruction, and no layout is carried through it.
    """
    if not INTERPRETED:
        a, b = tl.associative_scan((a, b), len(a.shape) - 1, keep_latest)
    return a, b


@triton.jit
def stacked(tiles: tl.tuple, NP: tl.constexpr) -> tl.tensor:
    """The streams' tiles as one operand [tokens, NP · channels], so that one dot serves them all."""
    BT: tl.constexpr = tiles[0].shape[0]
    BC: tl.constexpr = tiles[0].shape[1]
    joined = join_tiles(tiles, 0, 1, NP)
    return pin_layout(joined, joined)[0].reshape(BT, BC, NP).permute(0, 2, 1).reshape(BT, NP * BC)


@triton.jit
def add_stacked(tiles: tl.tuple, product: tl.tensor, NP: tl.constexpr) -> tl.tuple:
    """tiles + product, where `product` is laid out as `stacked(tiles)`."""
    BT: tl.constexpr = tiles[0].shape[0]
    BC: tl.constexpr = tiles[0].shape[1]
    joined = join_tiles(tiles, 0, 1, NP)
    joined, product = pin_layout(joined, product.reshape(BT, NP, BC).permute(0, 2, 1).reshape(joined.shape))
    return split_tiles((joined + product).reshape(BT, BC, NP))


@triton.jit
def in_dot_order(tile: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Columns renumbered so that the RUN that a thread has loaded are those that a TF32 dot wants from that thread.

    The operand then goes to the tensor cores straight from registers. The other operand gets the same order.
    """
    groups = tile.reshape(tile.shape[0], tile.shape[1] // (4 * RUN), 4, RUN)
    return groups.permute(0, 1, 3, 2).reshape(tile.shape)


@triton.jit
def interleaved_rows(tile: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """The rows cut into PARTS, and taken eight from each part in turn.

    A warp loads eight rows from each half of a tile, and a dot wants sixteen together. Half the tile's eights undo it.
    """
    eights = tile.reshape(PARTS, tile.shape[0] // (8 * PARTS), 8, tile.shape[1])
    return eights.permute(1, 0, 2, 3).reshape(tile.shape)


@triton.jit
def lane_sums(tile: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """[tokens, channels / RUN]: the sum of each RUN channels, which one thread holds."""
    return tl.sum(tile.reshape(tile.shape[0], tile.shape[1] // RUN, RUN), 2)


@triton.jit
def swap_columns(tile: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """Column l gets column l ^ BIT. In integers, a pair's sum less one of the two compiles to one shuffle."""
    pairs = tile.to(tl.int32, bitcast=True).reshape(tile.shape[0], tile.shape[1] // (2 * BIT), 2, BIT)
    return (tl.sum(pairs, 2, keep_dims=True) - pairs).reshape(tile.shape).to(tl.float32, bitcast=True)


@triton.jit
def fold_row_sums(tiles: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """One tile whose column l holds a share of the row sums of tiles[FIRST + l % COUNT]. The last tile pads the others.

    Each exchange between lanes serves two sums, so 16 sums over 16 lanes take 15 shuffles in place of 64.
    One thread must have computed each element. Copies that several threads summed differ in their last bits, and
    `swap_columns` would add that difference to the bits of another number.
    """
    if COUNT == 1:
        return tiles[FIRST if len(tiles) > FIRST else len(tiles) - 1]
    else:
        low, high = fold_row_sums(tiles, FIRST, COUNT // 2), fold_row_sums(tiles, FIRST + COUNT // 2, COUNT // 2)
        upper = tl.arange(0, low.shape[1])[None, :] & (COUNT // 2) != 0
        return tl.where(upper, high, low) + swap_columns(tl.where(upper, low, high), COUNT // 2)
