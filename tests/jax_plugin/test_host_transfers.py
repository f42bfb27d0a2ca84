"""send, recv, infeed and outfeed. JAX emits the first two only for TPUs, and the others never."""

import jax
import numpy as np
import pytest
from jax._src import callback
from jax._src.interpreters import mlir
from jax.extend.core import Primitive
from jaxlib.mlir.dialects import stablehlo

from jax_kiln import feeds


def primitive(lower):
    made = Primitive("transfer")
    made.def_abstract_eval(lambda x: x)
    mlir.register_lowering(made, lower)
    return jax.jit(lambda x: made.bind(x + 1) * 2)


def through_feeds(ctx, x):
    token = stablehlo.outfeed([x], stablehlo.create_token())
    return stablehlo.InfeedOp([x.type, token.type], token).results[:1]


def test_a_program_waits_for_its_infeed_after_its_outfeed():
    result = primitive(through_feeds)(np.float32([1, 2]))
    (sent,) = feeds.take_outfeed(timeout=60)
    assert sent.tolist() == [2, 3] and not result.is_ready()
    feeds.put_infeed([sent * 10])
    assert result.tolist() == [40, 60]
    with pytest.raises(TimeoutError):
        feeds.take_outfeed(timeout=0)


def test_an_infeed_of_the_wrong_shape_is_an_error():
    feeds.put_infeed([np.zeros(3, np.float32)])
    with pytest.raises(Exception, match=r"takes \(f32\[2\]\), but got \(float32\[3\]\)"):
        primitive(through_feeds)(np.float32([1, 2])).block_until_ready()
    feeds.take_outfeed(timeout=60)


def test_send_and_recv_reach_jaxlibs_callbacks():
    def lower(ctx, x):
        shapes = [callback._aval_to_xla_shape(aval) for aval in ctx.avals_in]
        return callback._emit_tpu_python_callback(
            ctx.module_context.get_backend(), ctx, lambda x: (x[::-1].copy(),), None, [x],
            ctx.avals_in, shapes, ctx.avals_out, shapes, returns_token=True,
        )[0]  # fmt: skip

    assert primitive(lower)(np.float32([1, 2])).tolist() == [6, 4]
