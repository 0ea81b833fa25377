"""A pass as one sealed operation, whose inside is traced only when it is compiled.

That serves two ends. A branch of `auto` for another platform costs nothing. And kernels and loops can run
inside a `shard_map`, although they keep no record of the mesh axes along which their values vary.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array

from pallas_kernels.private_jax import check_varying_axes

_sealed_p = Primitive("rtcwm_sealed")
_sealed_p.multiple_results = True
_sealed_p.def_impl(lambda *leaves, function, types: function(*leaves))
_sealed_p.def_abstract_eval(lambda *leaves, function, types: types)


def _lower(context: Any, *leaves: Any, **parameters: Any) -> Any:
    with check_varying_axes(False):
        return mlir.lower_fun(_sealed_p.impl)(context, *leaves, **parameters)


mlir.register_lowering(_sealed_p, _lower)


def run_sealed(function: Callable[..., Any], types: Any, *arguments: Any) -> Any:
    """`function(*arguments)`, whose results have `types`. It must be pure, and is not differentiated."""
    leaves, tree = jax.tree.flatten(arguments)
    result_types, result_tree = jax.tree.flatten(types)

    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves)))

    return jax.tree.unflatten(result_tree, _sealed_p.bind(*leaves, function=flat, types=tuple(result_types)))


def vary_alike(tree: Any) -> Any:
    """Marks every array as varying wherever any does. The gradient of a shared one is then summed."""

    def axes_of(leaf: Array) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(tree)))
    return jax.tree.map(lambda leaf: lax.pcast(leaf, tuple(sorted(axes - axes_of(leaf))), to="varying"), tree)
