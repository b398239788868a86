"""The executor against kernels with known answers, and each check against a planted fault."""

import re

import pytest
import torch
import triton
import triton.language as tl

from tools import ptxrun
from tools.ptxrun import counters


@pytest.fixture(params=["sm_80", "sm_90"])
def gpu(request):
    torch.manual_seed(0)
    with ptxrun.gpu(request.param) as device:
        yield device


@triton.jit
def add(pair, bias, out, n, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(pair[0] + i, i < n) + scale * tl.load(pair[1] + i, i < n)
    tl.store(out + i, total if bias is None else total + tl.load(bias), i < n)


@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + i, i < n, float("-inf")).to(tl.float32)
    e = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * n + i, e / tl.sum(e), i < n)


@triton.jit
def matmul(a, b, out, M, N, K, am, ak, bk, bn, TILE: tl.constexpr, PRECISION: tl.constexpr, SQUARE: tl.constexpr):
    m = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])[:, None]
    n = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])[None, :]
    total = tl.zeros((m + n).shape, tl.float32)
    for start in range(0, K, TILE[2]):
        k = start + tl.arange(0, TILE[2])
        left = tl.load(a + m * am + k[None, :] * ak, (m < M) & (k[None, :] < K), 0.0)
        right = tl.load(b + k[:, None] * bk + n * bn, (n < N) & (k[:, None] < K), 0.0)
        left, right = left * left if SQUARE == "a" else left, right * right if SQUARE == "b" else right
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(out + m * N + n, total, (m < M) & (n < N))


@triton.jit
def transpose(x, out, ROWS: tl.constexpr, COLS: tl.constexpr):
    i, j = tl.arange(0, ROWS), tl.arange(0, COLS)
    tl.store(out + j[:, None] * ROWS + i[None, :], tl.load(x + i[:, None] * COLS + j[None, :]).T)


@triton.jit
def scan(x, out, AXIS: tl.constexpr):
    i = tl.arange(0, 16)[:, None] * 256 + tl.arange(0, 256)[None, :]
    tl.store(out + i, tl.cumsum(tl.load(x + i), AXIS))


@triton.jit
def elementwise(x, y, out, FUNCTION: tl.constexpr):
    i = tl.arange(0, 512)
    tl.store(out + i, FUNCTION(tl.load(x + i), tl.load(y + i)))


@triton.jit
def integers(a, b):
    return (a // b) ^ (a % b) ^ (a >> 3) ^ (a * b) ^ (a // 7) ^ tl.where(a < b, tl.abs(a), tl.maximum(a << 2, b))


@triton.jit
def floats(a, b):
    return tl.log(tl.abs(a)) + tl.rsqrt(b * b + 1) + tl.sigmoid(a) + tl.floor(b) + (9 * a).to(tl.int32)


@triton.jit
def swapped_halves(a, b):
    text: tl.constexpr = "{.reg .b16 l, h; mov.b32 {l, h}, $1; mov.b32 $0, {h, l};}"
    return tl.inline_asm_elementwise(text, "=r,r", [a], tl.int32, True, 1)


@triton.jit
def ragged_sums(x, out, total):
    value = tl.zeros((128,), tl.float32)
    for row in range(tl.program_id(0)):
        value += tl.load(x + row * 128 + tl.arange(0, 128))
    if tl.program_id(0) % 3 == 1:
        value = value * 0 + tl.sum(value)
    tl.store(out + tl.program_id(0) * 128 + tl.arange(0, 128), value)
    tl.atomic_add(total + tl.arange(0, 128), value)


def run_add(n=1000, size=1000):
    a, b, out = torch.randn(size), torch.randn(size), torch.zeros(size)
    add[(triton.cdiv(n, 512),)]((a, b), None, out, n, 2.0, 512)
    assert torch.equal(out, a + 2 * b)


def run_matmul(dtype=torch.bfloat16, tile=(64, 64, 32), turn=(), precision="tf32", square="", warps=4):
    a, b, out = torch.randn(80, 208).to(dtype), torch.randn(208, 144).to(dtype), torch.zeros(80, 144)
    a, b = (t.T.contiguous().T if name in turn else t for name, t in (("a", a), ("b", b)))
    grid, sizes = (triton.cdiv(80, tile[0]), triton.cdiv(144, tile[1])), (80, 144, 208, *a.stride(), *b.stride())
    matmul[grid](a, b, out, *sizes, tile, precision, square, num_stages=3, num_warps=warps)
    a, b = a * a if square == "a" else a, b * b if square == "b" else b
    if dtype == torch.float32 and precision == "tf32":
        a, b = ((t.view(torch.int32) & -8192).view(dtype) for t in (a, b))
    torch.testing.assert_close(out, (a.double() @ b.double()).float(), atol=1e-4, rtol=1e-5)


def run_transpose(dtype=torch.float32, rows=64, cols=32):
    x, out = (100 * torch.randn(rows, cols)).to(dtype), torch.zeros(cols, rows, dtype=dtype)
    transpose[(1,)](x, out, rows, cols)
    assert torch.equal(out, x.T)


def test_add(gpu):
    run_add()
    run_add(1024, 1024)
    traffic = gpu.launches[-1].traffic
    assert traffic == {"bytes_read": 8192, "sectors_read": 256, "bytes_written": 4096, "sectors_written": 128}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_softmax(gpu, dtype):
    x, out = torch.randn(70, 777).to(dtype), torch.zeros(70, 777, dtype=dtype)
    softmax[(70,)](x, out, 777, 1024)
    torch.testing.assert_close(out, x.float().softmax(1).to(dtype), atol=1e-7, rtol=8 * torch.finfo(dtype).eps)
    assert gpu.launches[0].instructions["shuffle"] >= 70 * 4 * 10


@pytest.mark.parametrize("turn", ["", "a", "b"])
@pytest.mark.parametrize("tile", [(64, 16, 16), (64, 32, 32), (128, 128, 64)], ids=str)  # each of the three swizzles
def test_matmul_layouts(gpu, tile, turn):
    run_matmul(tile=tile, turn=turn, warps=8 if tile[0] == 128 else 4)
    assert gpu.launches[0].instructions["tensor"] and gpu.launches[0].instructions["copy"]


@pytest.mark.parametrize("square", ["", "a"])  # which keeps the left operand in registers
@pytest.mark.parametrize("precision", ["float16", "tf32", "tf32x3", "ieee"])
def test_matmul_precisions(gpu, precision, square):
    if precision == "float16":
        run_matmul(torch.float16, square=square)
    else:
        run_matmul(torch.float32, (64, 32, 16), "b", precision, square)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64])
def test_transpose(gpu, dtype):
    run_transpose(dtype)


@pytest.mark.parametrize("axis", [0, 1])
def test_scan(gpu, axis):
    x, out = torch.randint(-99, 99, (16, 256), dtype=torch.int32), torch.zeros(16, 256, dtype=torch.int32)
    scan[(1,)](x, out, axis)
    assert torch.equal(out, x.cumsum(axis).int())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers(gpu, dtype):
    a, b = (torch.randint(-(2**31), 2**31, (512,)).to(dtype) * scale | 1 for scale in (12345, 1))
    b[::2] >>= 20
    b, out = b | 1, torch.zeros_like(a)
    elementwise[(1,)](a, b, out, integers)
    quotients = a.div(b, rounding_mode="trunc") ^ a.fmod(b) ^ a.div(7, rounding_mode="trunc")
    assert torch.equal(out, quotients ^ (a >> 3) ^ (a * b) ^ torch.where(a < b, a.abs(), torch.maximum(a << 2, b)))


def test_floats_and_inline_assembly(gpu):
    a, b, out = torch.randn(3, 512)
    elementwise[(1,)](a, b, out, floats)
    torch.testing.assert_close(out, a.abs().log() + (b * b + 1).rsqrt() + a.sigmoid() + b.floor() + (9 * a).trunc())
    elementwise[(1,)](a.view(torch.int32), b, out.view(torch.int32), swapped_halves)
    assert torch.equal(out.view(torch.int16).view(-1, 2), a.view(torch.int16).view(-1, 2).flip(1))


def test_programs_that_part_ways(gpu):
    x, out, total = torch.randint(9, (70, 128)).float(), torch.zeros(70, 128), torch.zeros(128)
    ragged_sums[(70,)](x, out, total)
    expected = x.cumsum(0) - x
    expected[1::3] = expected[1::3].sum(1, keepdim=True)
    assert torch.equal(out, expected) and torch.equal(total, expected.sum(0))


@pytest.mark.parametrize(
    "size, step, expected", [(4, 4, 1), (4, 0, 1), (4, 8, 2), (4, 128, 32), (2, 2, 1), (16, 16, 4), (16, 128, 32)]
)
def test_bank_conflicts(size, step, expected):
    lanes = ptxrun.counters.LANES
    assert counters.wavefronts(lanes, lanes * step, size, merge=True)[0] == expected


def plant(gpu, pattern, replacement="", count=0):
    def rewrite(ptx):
        edited, found = re.subn(pattern, replacement, ptx, count=count)
        assert found
        return edited

    gpu.rewrite = rewrite


def test_load_past_the_end(gpu):
    with pytest.raises(ptxrun.OutOfBounds, match="ld.global.*test_ptxrun.py"):
        run_add(1001)


@pytest.mark.parametrize(
    "run, pattern, replacement, fault, message",
    [
        (run_add, r"(ld\.global.*)\+ 0", r"\1+ 2", ptxrun.Misaligned, "multiple of 4"),
        (run_add, r"(st\.global.*)\+ 0", r"\1+ -4", ptxrun.OutOfBounds, "st.global"),
        (run_add, r"fma\.rn|add\.f32", "fma.rz", ptxrun.Unsupported, "unknown instruction"),
        (run_transpose, r"(mov\.b32\s+(%r\d+), global_smem;)", r"\1 add.s32 \2, \2, 16;", ptxrun.OutOfBounds, "shared"),
        (run_transpose, r"bar\.sync\s+0;", "", ptxrun.Race, "another wrote"),
        (run_transpose, r"\s(st\.shared|stmatrix)[^;]*;", "", ptxrun.Undefined, "unwritten"),
        (run_matmul, r"cp\.async\.wait_group\s+\d+;", "", (ptxrun.Undefined, ptxrun.Race), "not waited for|may still"),
        (run_matmul, r"(cp\.async\.wait_group\s+)2;", r"\g<1>3;", (ptxrun.Undefined, ptxrun.Race), "waited|may still"),
        (run_matmul, r"(cp\.async\.wait_group\s+2;(?:.|\n)*?)bar\.sync\s+0;", r"\1", ptxrun.Race, "another wrote"),
    ],
)
def test_planted_faults(gpu, run, pattern, replacement, fault, message):
    plant(gpu, pattern, replacement)
    with pytest.raises(fault, match=message):
        run()


def test_each_barrier_of_a_softmax_is_missed(gpu):
    x, out, faults = torch.randn(2, 777), torch.zeros(2, 777), []
    ptx = softmax[(2,)](x, out, 777, 1024).asm["ptx"]
    for barrier in re.finditer(r"bar\.sync\s+0;", ptx):
        gpu.rewrite = lambda ptx, at=barrier: ptx[: at.start()] + ptx[at.end() :]
        with pytest.raises(ptxrun.Race) as fault:
            softmax[(2,)](x, out, 777, 1024)
        faults.append(str(fault.value))
    assert any("overwrites" in fault for fault in faults) and any("reads" in fault for fault in faults)


@pytest.mark.parametrize(
    "square, pattern, replacement, message",
    [
        ("b", r"fence\.proxy[^;]*;", "", "proxy fence"),
        ("", r"(wgmma\.wait_group\S+\s+)1;", r"\g<1>9;", "may still read"),
    ],
)
def test_planted_faults_around_wgmma(square, pattern, replacement, message):
    with ptxrun.gpu("sm_90") as gpu, pytest.raises(ptxrun.Race, match=message):
        plant(gpu, pattern, replacement)
        run_matmul(square=square)


def test_limits_of_the_device(gpu):
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        run_matmul(tile=(64, 64, 512))
    with pytest.raises(ptxrun.Fault, match="grid"):
        transpose[(1, 65536)](torch.zeros(64, 32), torch.zeros(32, 64), 64, 32)
