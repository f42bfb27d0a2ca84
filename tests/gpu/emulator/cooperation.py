"""Instructions that reach memory or other threads, tensor cores included."""

import re

import numpy as np

from tests.gpu.emulator.parser import Fault
from tests.gpu.emulator.state import TYPES, bits_of

U16, U32, U64, S32, PRED = (TYPES[name] for name in ("u16", "u32", "u64", "s32", "pred"))


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _space(i):
    """Only local memory is ever reached through a generic address."""
    return "local" if i.modifiers[0] in TYPES else i.modifiers[0].partition("::")[0]


def load(s, i):
    targets, dtype = _listed(i.operands[0]), TYPES[i.modifiers[-1]]
    if _space(i) == "param":
        s.write(targets[0], s.registers[i.operands[1].strip("[]")])
        return
    rows = np.zeros((s.count, len(targets) * dtype.itemsize), np.uint8)
    rows[s.active] = s.load(_space(i), s.address(i.operands[1])[s.active], rows.shape[1], s.active)
    for target, column in zip(targets, rows.view(dtype).T, strict=True):
        s.write(target, column)


def store(s, i):
    columns = [s.read(x, TYPES[i.modifiers[-1]]) for x in _listed(i.operands[1])]
    if _space(i) == "param":
        s.write(i.operands[0].strip("[]"), *columns)
        return
    rows = np.stack(columns, -1).view(np.uint8)
    s.store(_space(i), s.address(i.operands[0])[s.active], rows[s.active], s.active)


def copy_to_shared(s, i):
    if i.modifiers[1] in ("commit_group", "wait_group"):  # Copies here finish at once.
        return
    target, source, size, wanted = [*i.operands, i.operands[2]][:4]
    rows, reads = np.zeros((s.count, int(size, 0)), np.uint8), s.active & (s.read(wanted, U32) > 0)
    rows[reads] = s.load("global", s.address(source)[reads], rows.shape[1], reads)
    s.store("shared", s.address(target)[s.active], rows[s.active], s.active)


def update_atomically(s, i):
    """It does not return the old values, which kiln's kernels never read."""
    name, dtype = i.modifiers[-2], TYPES[i.modifiers[-1]]
    if "global" not in i.modifiers or dtype.kind not in "iu":
        raise Fault("only atomics on integers in global memory are emulated")
    addresses, turns = np.unique(s.address(i.operands[-2])[s.active], return_inverse=True)
    totals = s.load("global", addresses, dtype.itemsize, None).view(dtype)
    _operation(name).at(totals[:, 0], turns, s.read(i.operands[-1], dtype)[s.active])
    s.store("global", addresses, totals.view(np.uint8), None)


def _operation(name):
    names = {"add": "add", "min": "minimum", "max": "maximum"}
    return getattr(np, names.get(name, f"bitwise_{name}"))


def shuffle(s, i):
    target, value, amount, clamp, _ = i.operands
    amount, clamp = s.read(amount, S32) & 31, s.read(clamp, S32)
    segment, mode = clamp >> 8 & 31, i.modifiers[1]
    first = s.lane & segment
    bound = first | (clamp & 31 & ~segment)
    lanes = {
        "up": s.lane - amount,
        "down": s.lane + amount,
        "bfly": s.lane ^ amount,
        "idx": first | (amount & ~segment),
    }[mode]
    lanes = np.where(lanes >= bound if mode == "up" else lanes <= bound, lanes, s.lane)
    s.write(target, s.read(value, U32)[s.thread - s.lane + lanes])


def reduce_in_warp(s, i):
    if (s.read(i.operands[2], S32)[s.active] != -1).any():
        raise Fault("only whole warps are emulated")
    name, dtype = i.modifiers[1], TYPES[i.modifiers[2]]
    totals = _operation(name).reduce(s.read(i.operands[1], dtype).reshape(-1, 32), 1, dtype=dtype)
    s.write(i.operands[0], np.repeat(totals, 32))


def move_matrices(s, i):
    """Matrix n has its eight rows at the addresses of lanes 8n to 8n + 7.

    A thread holds two neighbours.
    """
    is_load, group, place = i.opcode == "ldmatrix", s.lane // 4, s.lane % 4
    registers, address = i.operands if is_load else i.operands[::-1]
    for n, register in enumerate(registers):
        row_starts = s.address(address).reshape(-1, 32)[:, 8 * n : 8 * n + 8]
        pair = np.arange(2) + 2 * place[:, None]
        rows, columns = (pair, group[:, None]) if "trans" in i.modifiers else (group[:, None], pair)
        addresses = (row_starts[s.thread[:, None] // 32, rows] + 2 * columns)[s.active]
        threads = s.thread[s.active, None]
        if is_load:
            words = np.zeros(s.count, U32)
            words[s.active] = s.load("shared", addresses, 2, threads).reshape(-1, 4).view(U32)[:, 0]
            s.write(register, words)
        else:
            s.store(
                "shared",
                addresses,
                s.read(register, U32)[s.active].view(np.uint8).reshape(-1, 2, 2),
                threads,
            )


def _as_factor(x, type_name):
    """Tensor cores ignore the bits of an f32 that TF32 lacks."""
    return ((bits_of(x) & 0xFFFFE000).view(np.float32) if type_name == "tf32" else x).astype(
        np.float64
    )


def _from_registers(s, registers, type_name, rows):
    """One [rows, k] matrix for each warp. Four neighbouring threads share a row."""
    dtype = TYPES[type_name]
    words = np.stack([s.read(x, U64 if dtype.itemsize == 8 else U32) for x in registers], -1)
    parts = _as_factor(words.view(dtype), type_name).reshape(
        s.count // 32, 8, 4, -1, rows // 8, words.itemsize // dtype.itemsize
    )
    return parts.transpose(0, 4, 1, 3, 2, 5).reshape(s.count // 32, rows, -1)


def _add_to_registers(s, targets, sources, factors, dtype, keeps):
    left, right = factors
    product = (left @ right.mT).reshape(s.count // 32, -1, right.shape[1])
    warps, rows, _ = product.shape
    if s.memory.tally:
        s.memory.tally.product_flops += 2 * product[s.active[::32]].size * left.shape[2]
    parts = (
        product.reshape(warps, rows // 8, 8, -1, 4, 2)
        .transpose(0, 2, 4, 3, 1, 5)
        .reshape(s.count, -1)
    )
    totals = [
        np.where(keeps, s.read(x, dtype), 0) + part
        for x, part in zip(sources, parts.T, strict=True)
    ]
    for target, total in zip(targets, totals, strict=True):
        s.write(target, (total.astype(np.int64) if dtype.kind == "i" else total).astype(dtype))


def multiply_in_warp(s, i):
    rows, (left, right, total) = int(re.match(r"m(\d+)", i.modifiers[2])[1]), i.modifiers[-3:]
    targets, a, b, sources = i.operands
    factors = _from_registers(s, a, left, rows), _from_registers(s, b, right, 8)
    _add_to_registers(s, targets, sources, factors, TYPES[total], True)


def _from_shared(s, descriptor, type_name, rows, depth, is_transposed):
    """One [rows, depth] matrix for each group of four warps, as its descriptor lays it out."""
    dtype, words = TYPES[type_name], s.read(descriptor, U64)[::128, None, None]
    start, leading, stride = ((words >> shift & 0x3FFF).astype(int) << 4 for shift in (0, 16, 32))
    groups = s.active[::128]
    width = [16, 128, 64, 32][int(words[groups].flat[0] >> 62)]
    row, k = np.ogrid[:rows, :depth]
    line, along = (k, row * dtype.itemsize) if is_transposed else (row, k * dtype.itemsize)
    if is_transposed and width == 16:
        leading, stride = stride, leading
    addresses = (
        start + line // 8 * stride + line % 8 * width + along // width * leading + along % width
    )
    addresses ^= (addresses >> 7 & (width // 16 - 1)) << 4
    matrices = np.zeros(addresses.shape, dtype)
    matrices[groups] = s.load(
        "shared", addresses[groups], dtype.itemsize, s.thread[::128][groups, None, None]
    ).view(dtype)[..., 0]
    return _as_factor(matrices, type_name)


def multiply_in_warp_group(s, i):
    if i.modifiers[0] != "mma_async":  # Fences and waits: products here finish at once.
        return
    columns, depth = map(int, re.fullmatch(r"m64n(\d+)k(\d+)", i.modifiers[3]).groups())
    targets, a, b, keeps, *options = i.operands  # Two signs, and then two transposes.
    *_, flips_a, flips_b = [False, False, *(x == "1" for x in options[2:])]
    total, left_type, right_type = i.modifiers[-3:]
    if isinstance(a, list):
        left = _from_registers(s, a, left_type, 16).reshape(-1, 64, depth)
    else:
        left = _from_shared(s, a, left_type, 64, depth, flips_a)
    right = _from_shared(s, b, right_type, columns, depth, flips_b)
    _add_to_registers(s, targets, targets, (left, right), TYPES[total], s.read(keeps, PRED))


def wait(s, i):
    """Nothing: the scheduler has brought all threads here."""


# Threads must arrive at these together.
CONVERGENT = {
    "bar": wait, "barrier": wait, "shfl": shuffle, "redux": reduce_in_warp,
    "ldmatrix": move_matrices, "stmatrix": move_matrices,
    "mma": multiply_in_warp, "wgmma": multiply_in_warp_group,
}  # fmt: skip
HANDLERS = CONVERGENT | {"ld": load, "st": store, "cp": copy_to_shared, "fence": wait}
HANDLERS |= dict.fromkeys(["atom", "red"], update_atomically)
