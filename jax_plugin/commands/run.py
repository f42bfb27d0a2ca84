"""`kiln run`."""

import statistics
import time
from argparse import Namespace

import numpy as np

from jax_kiln.commands import reading
from jax_kiln.commands.convert import write_array
from jax_kiln.hlo import dtypes
from jax_kiln.hlo.comparison import difference
from jax_kiln.hlo.evaluator import evaluate, leaves
from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.shape import Shape
from jax_kiln.reports.table import duration
from jax_kiln.runtime.executables import Executable
from jax_kiln.runtime.loading.direct import Runner
from jax_kiln.support.errors import InvalidArgument, KilnError


def summary(array: Array) -> str:
    dtype = dtypes.BY_NUMPY[array.dtype]
    first = ", ".join(map(str, array.flat[:6].astype(dtype.wide.numpy)))
    return f"{Shape(dtype, array.shape)} {{{first}{', ...' * (array.size > 6)}}}"


def _expected(arguments: Namespace, contents: reading.Contents, args: list[Array]) -> list[Array]:
    if arguments.check == "reference":
        return leaves(evaluate(contents.module().entry, args))
    if contents.results is None or arguments.arguments:
        raise InvalidArgument("Only a snapshot, run on its own arguments, has recorded results.")
    return contents.results


def main(arguments: Namespace) -> None:
    contents = reading.read(arguments.file)
    reading.find_jaxs_handlers()
    if contents.executable and not arguments.target:
        executable = Executable.deserialize(contents.executable)
    else:
        executable = Executable.compile(contents.blueprint(), arguments.target)
    runner = Runner(executable.binary)
    args = reading.arguments_for(contents, arguments.arguments, runner.parameter_shapes)
    results, times = [x for x in runner(args) if x.dtype.itemsize], []
    with runner.uploaded(args) as call:
        for _ in range(arguments.repeat):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    for number, array in enumerate(results):
        print(f"result {number}: {summary(array)}")
        if arguments.output:
            is_numpys = dtypes.BY_NUMPY[array.dtype].is_numpys
            path = arguments.output / f"result{number}.{'npy' if is_numpys else 'pb'}"
            write_array(array, path, "npy" if is_numpys else "proto")
    median, best = duration(statistics.median(times)), duration(min(times))
    print(f"time: {median} (the median of {len(times)}; best {best})")
    if arguments.check:
        expected = [np.asarray(x) for x in _expected(arguments, contents, args) if x.dtype.itemsize]
        if wrong := difference(results, expected, arguments.tolerance):
            raise KilnError(f"The {arguments.check} results differ: {wrong}.")
        print(f"The {arguments.check} results agree.")
