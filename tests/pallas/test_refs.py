"""Loads and stores: every way to index a ref, and what happens out of range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.pallas import primitives
from jax.experimental import pallas as pl

from tests.pallas.calls import check, check_kernel, like, rows, whole_numbers

CUBE = np.arange(6 * 8 * 10, dtype=np.float32).reshape(6, 8, 10)
PICKS = np.int32([4, 0, 3])
INDICES = {
    "an element": lambda picks: (2, 3, 4),
    "from the end": lambda picks: (-1, slice(None), -2),
    "data from the end": lambda picks: (picks - 5, picks[1] - 1),
    "strided": lambda picks: (slice(1, None, 2), slice(None), slice(0, 9, 3)),
    "an array": lambda picks: (slice(None), picks),
    "arrays side by side": lambda picks: (slice(1, 5), picks, picks[::-1]),
    "arrays apart": lambda picks: (picks, slice(2, 7), picks),
    "an array and a number": lambda picks: (1, slice(None), picks),
    "crossed arrays": lambda picks: (picks[:, None], picks[None, :]),
    "a number from data": lambda picks: (picks[2], Ellipsis),
}


@pytest.mark.parametrize("name", INDICES)
def test_a_ref_is_indexed_as_numpy_would(name):
    def load(x, picks, out):
        out[...] = x[INDICES[name](picks[...])]

    def store(x, picks, out):
        out[...] = x[...]
        out[INDICES[name](picks[...])] = -x[INDICES[name](picks[...])]

    stored, index = CUBE.copy(), INDICES[name](PICKS)
    stored[index] *= -1
    check_kernel(load, (CUBE, PICKS), CUBE[index])
    check_kernel(store, (CUBE, PICKS), stored)


def test_views_of_views():
    def kernel(x, picks, out):
        view = x.at[1:, pl.ds(picks[2], 4)].at[picks[...]].at[1:, :, ::2]
        out[...] = jnp.zeros_like(out)
        out.at[1].at[:, 1:][...] = view[:, 1:]

    wanted = np.zeros((2, 2, 4, 5), np.float32)
    wanted[1, :, 1:] = CUBE[1:, 3:7][PICKS][1:, 1:, ::2]
    check_kernel(kernel, (CUBE, PICKS), wanted)


def test_a_ref_may_be_reshaped_transposed_and_bitcast():
    def kernel(x, out):
        turned = x.reshape(48, 10).transpose((1, 0)).bitcast(jnp.int32)
        out.bitcast(jnp.int32)[...] = turned[2:5, 8:] ^ jnp.int32(-(2**31))

    check_kernel(kernel, (CUBE,), -CUBE.reshape(48, 10).T[2:5, 8:])


def test_masks_guard_a_slice_that_hangs_over_the_end():
    def kernel(x, out):
        part = pl.ds(pl.program_id(0) * 16, 16)
        places = pl.program_id(0) * 16 + jnp.arange(16)
        loaded = primitives.load(x, part, mask=places % 3 > 0, other=-1.0)
        primitives.store(out, part, loaded, mask=places < 37)

    x = whole_numbers(40)
    wanted = np.where(np.arange(40) < 37, np.where(np.arange(40) % 3, x, -1), x)
    check_kernel(kernel, (x,), wanted, grid=(3,), input_output_aliases={0: 0})


@pytest.mark.parametrize("start", [-(2**31), -9, -3, 0, 5, 8, 2**31 - 1])
def test_outside_its_block_a_load_gives_zero_and_a_store_is_dropped(start):
    def load(start, x, out):
        out[...] = x[pl.ds(start[0], 6)]

    def store(start, x, out):
        out[pl.ds(start[0], 6)] = jnp.full(6, 99.0)

    x, starts = np.arange(1, 25, dtype=np.float32), np.int32([start])
    specs = [pl.BlockSpec(), middle := pl.BlockSpec((8,), lambda: (1,))]
    places = start + np.arange(6)
    is_inside = (places >= 0) & (places < 8)
    check_kernel(load, (starts, x), x[8:16][places % 8] * is_inside, in_specs=specs)
    stored = x.copy()
    stored[8 + places[is_inside]] = 99
    options = {"in_specs": specs, "out_specs": middle, "input_output_aliases": {1: 0}}
    check_kernel(store, (starts, x), stored, **options)


def test_arrays_of_wild_indices_touch_nothing():
    def kernel(places, x, out):
        out[...] = jnp.zeros_like(out)
        out[places[...], :] = x[places[...][::-1], :] + 1

    x, places = whole_numbers(5, 3), np.int32([2**31 - 1, 1, -6, 5, 4, -(2**31), 0, 1 << 20])
    wanted = np.zeros_like(x)
    wanted[1], wanted[4], wanted[0] = x[0] + 1, 1, x[1] + 1
    check_kernel(kernel, (places, x), wanted)


@pytest.mark.parametrize("step", [-1, 3, 2**29])
def test_a_block_outside_its_array_reads_zeros_and_is_not_written(step):
    def kernel(x, _, out):
        out[...] = x[...] + 1

    x, wild = whole_numbers(16), pl.BlockSpec((8,), lambda i: (i * step,))
    options = {"grid": (2,), "input_output_aliases": {1: 0}}
    wanted = np.float32([*(x[:8] + 1), *[1] * 8])
    check_kernel(kernel, (x, x), wanted, in_specs=[wild, rows(8)], out_specs=rows(8), **options)
    wanted[8:] = x[8:]
    check_kernel(kernel, (x, x), wanted, in_specs=[rows(8), wild], out_specs=wild, **options)


def test_blocks_by_element_may_overlap_and_have_padding():
    def kernel(x, out):
        out[...] = x[:-2] + x[1:-1] + x[2:]

    x, halo = whole_numbers(30), pl.BlockSpec((pl.Element(10, (1, 3)),), lambda i: (8 * i,))
    wanted = np.convolve(x, np.ones(3, np.float32), "same")
    check_kernel(kernel, (x,), wanted, grid=(4,), in_specs=[halo], out_specs=rows(8))


def test_a_load_keeps_its_value_when_the_ref_changes():
    def kernel(x, out):
        out[...] = x[...]
        before = out[...]
        out[...] = before[::-1, :].T
        old = jax.ref.swap(out, ..., out[...] * 2)
        out[1:, :] += (before + old)[:-1]

    x = whole_numbers(24, 24)
    wanted = 2 * x[::-1].T
    wanted[1:] += (x + x[::-1].T)[:-1]
    check_kernel(kernel, (x,), wanted)


def test_adding_to_a_repeated_index_counts_each_time():
    def kernel(places, out):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out[...] = jnp.zeros_like(out)

        jax.ref.addupdate(out, places[...], jnp.ones(32, np.int32))

    places = abs(whole_numbers(96, dtype=np.int32))
    wanted = np.bincount(places, minlength=9).astype(np.int32)
    check_kernel(kernel, (places,), wanted, grid=(3,), in_specs=[rows(32)])


def test_writing_to_an_input_leaves_the_callers_array_alone():
    def kernel(x, out):
        pl.when(x[0] == x[0])(lambda: x.__setitem__(..., x[...] + 1))
        out[...] = x[...] * 2

    x = jnp.arange(8.0)
    check_kernel(kernel, (x,), np.arange(8, dtype=np.float32) * 2 + 2)
    check(x, np.arange(8, dtype=np.float32))


def test_a_kernel_makes_refs_of_its_own():
    def kernel(x, out):
        def scoped(spare):
            for n in range(4):
                spare[3 - n] = x[n]
            total = jax.new_ref(jnp.zeros(16))
            lax.fori_loop(0, 4, lambda n, _: jax.ref.addupdate(total, ..., spare[n] * n), None)
            return total[...]

        out[...] = pl.run_scoped(scoped, pl.ANY((4, 16), jnp.float32))

    x = whole_numbers(3, 4, 16)
    specs = {"in_specs": [rows(None, 4, 16)], "out_specs": rows(None, 16)}
    check_kernel(kernel, (x,), np.float32([3, 2, 1, 0]) @ x, grid=(3,), **specs)


@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint16, jnp.int4, np.float16, jnp.bfloat16, np.complex64]
)
def test_refs_of_any_type(dtype):
    def kernel(x, out, spare):
        spare[...] = x[...]
        out[...] = spare[...][::-1]

    x = (whole_numbers(12, 5) % 7).astype(dtype)
    wanted = np.concatenate([x[7::-1], np.zeros((4, 5), dtype)])
    specs = {"in_specs": [rows(8, 5)], "out_specs": rows(8, 5)}
    check_kernel(kernel, (x,), wanted, grid=(2,), scratch_shapes=[pl.ANY((8, 5), dtype)], **specs)


def test_refs_without_dimensions_or_elements():
    def kernel(scalar, empty, out, nothing):
        out[...] = scalar[...] + empty[...].sum()
        nothing[...] = empty[...]

    scalar, empty = np.float32(3), np.zeros((0, 4), np.float32)
    got = jax.jit(pl.pallas_call(kernel, (like(scalar), like(empty))))(scalar, empty)
    check(got[0], scalar)
    check(got[1], empty)


def test_indices_of_64_bits_do_not_wrap():
    def kernel(places, x, out):
        out[...] = x[places[...]] + x[places[0]]

    with jax.enable_x64():
        check_kernel(kernel, (np.int64([2**32 + 1, 2]), np.arange(4.0)), np.float64([0, 2]))


def test_tritons_atomic_updates():
    triton = pytest.importorskip("jax.experimental.pallas.triton")

    def kernel(x, _, out, lock):
        triton.atomic_add(out, (0, abs(x[...]) % 4), x[...])
        triton.atomic_max(out, (1, slice(None)), x[:4], mask=x[4:] > 0)
        ticket = triton.atomic_add(out, (2, 0), 1)
        out[2, 1 + ticket] = triton.atomic_cas(lock, 0, pl.program_id(0) + 7)

    x, start = whole_numbers(3, 8, dtype=np.int32), np.zeros((3, 4), np.int32)
    wanted = start.copy()
    np.add.at(wanted[0], abs(x) % 4, x)
    wanted[1:] = np.max(x[:, :4] * (x[:, 4:] > 0), 0, initial=0), [3, 0, 7, 7]
    options = {"in_specs": [rows(None, 8), pl.BlockSpec()], "input_output_aliases": {1: 0}}
    check_kernel(
        kernel, (x, start), wanted, grid=(3,), scratch_shapes=[pl.ANY((), x.dtype)], **options
    )


@pytest.mark.parametrize("start", [-40, -1, 0, 9, 10, 11, 42])
def test_a_large_slice_is_right_at_the_edges_of_where_it_needs_no_mask(start):
    def kernel(start, x, out):
        out[...] = x[pl.ds(start[0], 32), :].T

    x, columns = whole_numbers(42, 40), pl.BlockSpec((42, 16), lambda i: (0, i))
    wanted = np.pad(x, ((50, 50), (0, 0)))[50 + start : 82 + start].T
    specs = {"in_specs": [pl.BlockSpec(), columns], "out_specs": rows(16, 32)}
    check_kernel(kernel, (np.int32([start]), x), wanted, grid=(3,), **specs)
