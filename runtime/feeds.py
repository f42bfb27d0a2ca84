"""Each device's queues for a program's `infeed` and `outfeed`."""

import collections
import queue
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_kiln.hlo.literal import Array
from jax_kiln.hlo.shape import Shape
from jax_kiln.support.errors import InvalidArgument

_Queues = collections.defaultdict[int, queue.SimpleQueue[list[Array]]]

infeeds: _Queues = collections.defaultdict(queue.SimpleQueue)
"""By the device's number within its process."""
outfeeds: _Queues = collections.defaultdict(queue.SimpleQueue)


def infeed(device: int, results: Sequence[Shape], args: Sequence[Any]) -> list[Any]:
    arrays, wanted = infeeds[device].get(), results[:-1]
    if [(x.dtype, x.shape) for x in arrays] != [(x.dtype.numpy, x.dims) for x in wanted]:
        given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)
        raise InvalidArgument(f"The infeed takes ({', '.join(map(str, wanted))}), not ({given}).")
    return [*arrays, None]


def outfeed(device: int, results: Sequence[Shape], args: Sequence[Any]) -> list[Any]:
    outfeeds[device].put([np.asarray(x) for x in args[:-1]])
    return [None]


HANDLERS = {"kiln_infeed": infeed, "kiln_outfeed": outfeed}
"""The last argument and the last result of each is a token."""
