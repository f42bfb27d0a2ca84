"""Traces a kernel's jaxpr again, with views for its refs. Its arithmetic is bound as it was."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax._src import core, source_info_util
from jax._src.interpreters import mlir
from jax._src.state.types import AbstractRef

from jax_kiln.pallas.views import Unsupported, View

Rule = Callable[..., Any]
"""Takes the program, the equation and its operands."""

_RULES: dict[str, Rule] = {}
_HINTS = ("debug_barrier", "delay", "free_ref")


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _allocated(eqn: Any) -> Sequence[Any]:
    name = eqn.primitive.name
    if name in ("run_scoped", "run_state"):
        variables = [*eqn.params["jaxpr"].constvars, *eqn.params["jaxpr"].invars]
        return variables[len(eqn.invars) :] if name == "run_scoped" else variables
    return eqn.outvars if name in ("new_ref", "empty_ref") else ()


def temporary_refs(jaxpr: Any) -> list[Any]:
    """The variables of the refs that a kernel makes for itself."""
    return list(dict.fromkeys(x for eqn in _equations(jaxpr) for x in _allocated(eqn)))


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"kiln cannot compile {what} in a Pallas kernel, used at "
        f"{source_info_util.summarize(source_info_util.current())}. "
        "It compiles Pallas's portable API; interpret=True runs more."
    )


class Program:
    """One program of a grid, while it is being traced."""

    def __init__(
        self,
        ids: Sequence[Any],
        sizes: Sequence[Any],
        names: Sequence[Any],
        temporaries: Mapping[Any, Any],
    ) -> None:
        """The first three are for the dimensions that the kernel knows, without `vmap`'s."""
        self.ids, self.sizes, self.names, self.temporaries = ids, sizes, names, temporaries
        self.used: set[Any] = set()

    def run(self, jaxpr: Any, *args: Any) -> list[Any]:
        """`args` may leave out the constants that the jaxpr holds itself."""
        constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        variables = *jaxpr.constvars, *jaxpr.invars
        given = args if len(args) == len(variables) else (*constants, *args)
        values = dict(zip(variables, given, strict=True))
        operands = (*(x for eqn in jaxpr.eqns for x in eqn.invars), *jaxpr.outvars)
        self.used.update(x for x in operands if not isinstance(x, core.Literal))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for eqn in jaxpr.eqns:
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            traceback = eqn.source_info.traceback
            if not source_info_util.user_frame(traceback):  # In a library, the caller's line stays.
                traceback = None
            with source_info_util.user_context(traceback, name_stack=names), eqn.ctx.manager:
                try:
                    rule = _RULES.get(eqn.primitive.name, _arithmetic)
                    made = rule(self, eqn, *map(read, eqn.invars))
                except Unsupported as error:
                    raise refusal(str(error)) from None
            made = made if eqn.primitive.multiple_results else [made]
            values.update(zip(eqn.outvars, made, strict=True))
        return list(map(read, jaxpr.outvars))

    def allocate(self, variable: Any, contents: Any = 0) -> View:
        view = View.of_whole(self.temporaries[variable], is_written=True)
        view.store(contents)
        return view


def _arithmetic(program: Program, eqn: Any, *args: Any) -> Any:
    primitive = eqn.primitive
    tables = mlir._lowerings, mlir._platform_specific_lowerings["cpu"]
    has_refs = any(isinstance(x.aval, AbstractRef) for x in (*eqn.invars, *eqn.outvars))
    is_known = any(primitive in table for table in tables)
    if has_refs or eqn.effects or not is_known or primitive.name == "pallas_call":
        raise Unsupported(f"the primitive {primitive.name}")
    return primitive.bind(*args, **primitive.get_bind_params(eqn.params))


@_rule(*_HINTS)
def _hint(program: Program, eqn: Any, *args: Any) -> Any:
    return []


# The grid


@_rule("program_id")
def _program_id(program: Program, eqn: Any) -> Any:
    return program.ids[eqn.params["axis"]]


@_rule("num_programs")
def _num_programs(program: Program, eqn: Any) -> Any:
    return program.sizes[eqn.params["axis"]]


@_rule("axis_index")
def _axis_index(program: Program, eqn: Any) -> Any:
    if eqn.params["axis_name"] not in program.names:
        raise Unsupported("the primitive axis_index for an axis that is not the grid's")
    return program.ids[program.names.index(eqn.params["axis_name"])]


# Refs


def _indexed(eqn: Any, ref: View, indices: Sequence[Any]) -> View:
    return ref.transformed(eqn.params["tree"].unflatten(indices))


def _old_value(program: Program, eqn: Any, view: View) -> Any:
    """Most swaps are plain stores, and no pass would remove a load that has to stay in order."""
    return view.load() if eqn.outvars[0] in program.used else jnp.zeros(view.shape, view.dtype)


@_rule("get")
def _get(program: Program, eqn: Any, ref: View, *indices: Any) -> Any:
    return _indexed(eqn, ref, indices).load()


@_rule("swap")
def _swap(program: Program, eqn: Any, ref: View, value: Any, *indices: Any) -> Any:
    view = _indexed(eqn, ref, indices)
    old = _old_value(program, eqn, view)
    view.store(value)
    return old


@_rule("addupdate")
def _add_update(program: Program, eqn: Any, ref: View, value: Any, *indices: Any) -> Any:
    _indexed(eqn, ref, indices).store(value, combiner="add")
    return []


@_rule("masked_load")
def _masked_load(program: Program, eqn: Any, *args: Any) -> Any:
    ref, transforms, mask, other = eqn.params["args_tree"].unflatten(args)
    loaded = ref.transformed(transforms).load()
    if mask is None:
        return loaded
    return jnp.where(mask, loaded, jnp.asarray(0 if other is None else other, loaded.dtype))


@_rule("masked_swap")
def _masked_swap(program: Program, eqn: Any, *args: Any) -> Any:
    ref, transforms, value, mask = eqn.params["args_tree"].unflatten(args)
    view = ref.transformed(transforms)
    old = _old_value(program, eqn, view)
    view.store(value, mask)
    return old if mask is None else jnp.where(mask, old, value)


@_rule("atomic_rmw")
def _atomic_update(program: Program, eqn: Any, *args: Any) -> Any:
    """Programs that touch one element take turns anyway, so it is an ordinary update."""
    ref, transforms, value, mask = eqn.params["args_tree"].unflatten(args)
    view, kind = ref.transformed(transforms), eqn.params["atomic_type"].value
    if eqn.outvars[0] in program.used and any(jnp.ndim(each.start) for each in view.walks):
        raise Unsupported("the result of the primitive atomic_rmw at an array of indices")
    old = _old_value(program, eqn, view)
    view.store(value, mask, {"xchg": None, "max": "maximum", "min": "minimum"}.get(kind, kind))
    return old


@_rule("atomic_cas")
def _compare_and_swap(program: Program, eqn: Any, ref: View, expected: Any, value: Any) -> Any:
    old = ref.load()
    ref.store(value, old == expected)
    return old


@_rule("run_scoped")
def _run_scoped(program: Program, eqn: Any, *args: Any) -> Any:
    if eqn.params["collective_axes"]:
        raise Unsupported("the primitive run_scoped with collective axes")
    return program.run(eqn.params["jaxpr"], *args, *map(program.allocate, _allocated(eqn)))


@_rule("run_state")
def _run_state(program: Program, eqn: Any, *args: Any) -> Any:
    given = iter(args)
    starts = [next(given) if is_given else 0 for is_given in eqn.params["is_initialized"]]
    pairs = zip(_allocated(eqn), starts, strict=True)
    refs = [x if isinstance(x, View) else program.allocate(variable, x) for variable, x in pairs]
    program.run(eqn.params["jaxpr"], *refs)
    return [x if isinstance(x, View) else ref.load() for x, ref in zip(starts, refs, strict=True)]


@_rule("new_ref", "empty_ref")
def _new_ref(program: Program, eqn: Any, *contents: Any) -> Any:
    return program.allocate(eqn.outvars[0], *contents)


@_rule("freeze")
def _freeze(program: Program, eqn: Any, ref: View) -> Any:
    return ref.load()


# Calls and control flow. Their bodies close over the views.


@_rule("jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call")
def _call(program: Program, eqn: Any, *args: Any) -> Any:
    return program.run(eqn.params.get("call_jaxpr") or eqn.params["jaxpr"], *args)


@_rule("cond")
def _cond(program: Program, eqn: Any, index: Any, *args: Any) -> Any:
    branches = [lambda each=each: program.run(each, *args) for each in eqn.params["branches"]]
    if (platforms := eqn.params.get("branches_platforms")) is None:
        return lax.switch(index, branches)
    pairs = list(zip(platforms, branches, strict=True))
    named = {name: branch for names, branch in pairs for name in names or ()}
    return lax.platform_dependent(default=dict(pairs).get(None), **named)


@_rule("while")
def _while(program: Program, eqn: Any, *args: Any) -> Any:
    first = eqn.params["cond_nconsts"]
    last = first + eqn.params["body_nconsts"]
    return lax.while_loop(
        lambda state: program.run(eqn.params["cond_jaxpr"], *args[:first], *state)[0],
        lambda state: program.run(eqn.params["body_jaxpr"], *args[first:last], *state),
        list(args[last:]),
    )


@_rule("scan")
def _scan(program: Program, eqn: Any, *args: Any) -> Any:
    params = eqn.params
    if "ft_in" in params:
        first, count, _ = (len(list(each)) for each in params["ft_in"].update(args).unpack())
    else:
        first, count = params["num_consts"], params["num_carry"]
    if any(isinstance(x, View) for x in args[first:]):
        raise Unsupported("the primitive scan along a ref")

    def step(state: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = program.run(params["jaxpr"], *args[:first], *state, *slices)
        return results[:count], results[count:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    state, stacked = lax.scan(
        step, list(args[first : first + count]), list(args[first + count :]), **options
    )
    return [*state, *stacked]
