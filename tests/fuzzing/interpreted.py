"""Runs a compiled module with the interpreter in place of its kernels' machine code."""

from unittest import mock

import numpy as np

from jax_kiln.codegen.analysis.dataflow import overwritten_inputs
from jax_kiln.codegen.cpu.target import cpu_target
from jax_kiln.codegen.loops.interpreter import interpret
from jax_kiln.codegen.loops.lowering import constants_in
from jax_kiln.codegen.loops.parser import parse
from jax_kiln.codegen.loops.text import to_text
from jax_kiln.codegen.loops.verifier import verify
from jax_kiln.hlo.ops import OPS
from tests.helpers import optimized, reference


def in_memory(array, shape):
    order = shape.minor_to_major[::-1]
    return np.array(np.asarray(array).transpose(order), order="C").reshape(-1)


def from_memory(flat, shape):
    order = shape.minor_to_major[::-1]
    return flat.reshape([shape.dims[dim] for dim in order]).transpose(np.argsort(order).tolist())


def run_fusion(fusion, programs, args):
    operands = [in_memory(x, each.shape) for x, each in zip(args, fusion.operands, strict=True)]
    shapes = fusion.shape.leaves()
    results = [np.zeros(shape.size, shape.dtype.numpy) for shape in shapes]
    for leaf, number in overwritten_inputs(fusion).items():
        results[leaf] = operands[number].copy()
    constants = [in_memory(x["literal"].array, x.shape) for x in constants_in(fusion)]
    for program in programs:
        arrays = zip(operands + results + constants, program.buffers, strict=True)
        interpret(program, [x.view(buffer.dtype.numpy) for x, buffer in arrays])
    results = tuple(map(from_memory, results, shapes))
    return results if fusion.shape.is_tuple else results[0]


def through_text(program):
    verify(again := parse(to_text(program)))
    assert len(to_text(again).splitlines()) <= len(to_text(program).splitlines())
    return again


def run_interpreted(module, args, target=None):
    """Each program also takes a trip through its text."""
    kernels = optimized(module, target or cpu_target())

    def interpreted(fusion, args, evaluate):
        programs = kernels.programs(kernels.number(fusion)) if fusion.shape.nbytes else []
        return run_fusion(fusion, map(through_text, programs), args)

    with mock.patch.object(OPS["fusion"], "reference", interpreted):
        return reference(module, args)
