"""`jit`, `grad` and `value_and_grad`."""

import functools
import numbers
import operator
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from ..errors import InvalidInputError, UnsupportedError
from . import plain, trees
from .program import Program
from .tape import ACTIVE, Node, Tape, check_integers, refusal
from .tracer import Tracer, active_tape, position_of, record, traced

Function = Callable[..., Any]

# A loaded program holds device memory, so the least recently used one makes room.
MOST_PROGRAMS = 32


class Jitted:
    """A function that runs on a device. `jit`, `grad` and `value_and_grad` make these."""

    def __init__(self, function: Function, device: str) -> None:
        if not callable(function):
            raise InvalidInputError(f"expected a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._device = function, device
        self._programs: dict[Any, Program] = {}
        self._dropped_compiles = 0
        self._lock = threading.Lock()

    @property
    def compiles(self) -> int:
        """How many models it has built. The runtime's own rescaling of one is not counted."""
        with self._lock:
            return self._dropped_compiles + sum(program.compiles for program in self._programs.values())

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if plain.IS_RUNNING.get():
            return plain.call(self._function, args, keywords)
        if ACTIVE.get() is not None:
            return self._trace(args, keywords)
        return self._run(args, keywords)[0]

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _trace(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        args, keywords = trees.mapped(_argument, (args, keywords))
        before = trees.leaves((args, keywords))
        result = self._function(*args, **keywords)
        after = trees.leaves((args, keywords))
        if len(before) != len(after) or any(map(operator.is_not, before, after)):
            raise refusal("an in-place change to a list or dict argument", "return a new one")
        return result

    def _run(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Program | None]:
        # Tracing every call costs microseconds for each op, and nothing that the function reads goes stale.
        tape = Tape()
        token = ACTIVE.set(tape)
        try:
            result = self._trace(args, keywords)
            positions = [position_of(leaf) for leaf in trees.leaves(result) if _is_traced(leaf)]
        finally:
            ACTIVE.reset(token)
        results = tuple(at for at in positions if at not in tape.data)
        program = self._program(tape, results) if results else None
        outputs = tape.data | (program.run(tape.data) if program else {})
        for at, source, dtype in tape.integers:
            if at in outputs:
                check_integers(outputs[at], source, dtype)

        def finished(leaf: Any) -> Any:
            if not isinstance(leaf, Tracer):
                return leaf
            array = outputs[leaf.position].astype(leaf.dtype).reshape(leaf.shape)
            return array if leaf.shape else array[()]

        return trees.mapped(finished, result), program

    def _program(self, tape: Tape, results: tuple[int, ...]) -> Program:
        key = (tuple(tape.nodes), tuple(tape.integers), results)
        with self._lock:
            program = self._programs.pop(key, None) or Program(tape, results, self._device)
            self._programs[key] = program
            if len(self._programs) > MOST_PROGRAMS:
                self._dropped_compiles += self._programs.pop(next(iter(self._programs))).compiles
            return program


def _argument(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return traced(leaf, "argument")
    if hasattr(type(leaf), "__array__") and not isinstance(leaf, (Tracer, np.generic)):
        raise refusal(f"an argument of type {type(leaf).__name__}", "convert it with np.asarray")
    return leaf


def _is_traced(leaf: Any) -> bool:
    if not isinstance(leaf, (Tracer, np.ndarray, np.generic, numbers.Number, str, bytes, type(None))):
        raise refusal(f"a result of type {type(leaf).__name__}", "return arrays in tuples, lists and dicts")
    return isinstance(leaf, Tracer)


def jitted(function: Function, inner: Function, device: str | None) -> Jitted:
    """Without a device of its own, `function` takes that of the `inner` one that it wraps."""
    if device is None:
        device = inner._device if isinstance(inner, Jitted) else "auto"
    return Jitted(function, device)


@overload
def jit(function: Function, *, device: str | None = None) -> Jitted: ...
@overload
def jit(*, device: str | None = None) -> Callable[[Function], Jitted]: ...
def jit(function: Function | None = None, *, device: str | None = None) -> Any:
    """Makes a function of numpy arrays run on `device`, which is "auto" unless given.

    Arguments and results may be nested in tuples, lists and dicts. The function is traced at each call, and
    compiled once for each choice of shapes and types. What cannot be traced raises `UnsupportedError`.
    """
    if function is None:
        return functools.partial(jit, device=device)
    return jitted(function, function, device)


def value_and_grad(
    function: Function, argnums: int | Sequence[int] = 0, *, device: str | None = None
) -> Jitted:
    """As `grad`, but the new function gives `(value, gradient)`."""

    @functools.wraps(function, updated=())
    def both(*args: Any, **keywords: Any) -> Any:
        return _differentiate(function, argnums, args, keywords)

    return jitted(both, function, device)


def grad(function: Function, argnums: int | Sequence[int] = 0, *, device: str | None = None) -> Jitted:
    """Makes a function that gives the gradient of `function`, which must return one float.

    The gradient has the nesting, shapes and types of the argument at `argnums`. Several positions give a
    tuple. It runs on `device` as with `jit`, and can itself be used under `jit` and `grad`.
    """

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **keywords: Any) -> Any:
        return _differentiate(function, argnums, args, keywords)[1]

    return jitted(gradient, function, device)


def _differentiate(function: Function, argnums: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if plain.IS_RUNNING.get():
        raise UnsupportedError("numpy has no gradients to compare with", "compare the function without grad")
    is_one = not isinstance(argnums, Sequence)
    positions = [argnums] if is_one else list(argnums)
    if not all(isinstance(at, int) and -len(args) <= at < len(args) for at in positions):
        raise InvalidInputError(f"argnums is {argnums!r}, but the call has {len(args)} positional arguments")
    variables = {at % len(args): trees.mapped(_variable, args[at]) for at in positions}
    chosen = tuple(variables[at % len(args)] for at in positions)
    # The function gets its own containers, so that it cannot change which arrays are differentiated.
    own = trees.mapped(lambda leaf: leaf, variables)
    value = _loss(function(*(own.get(at, argument) for at, argument in enumerate(args)), **keywords))
    wrt, tape = trees.leaves(chosen), active_tape()
    among = tape.add(
        Node("gradients", (("of", position_of(value)), ("wrt", tuple(map(position_of, wrt)))), ())
    )
    found = [
        Tracer(tape, tape.add(Node("gradient", (("among", among),), (("index", index),))), x.shape, x.dtype)
        for index, x in enumerate(wrt)
    ]
    gradients = trees.refilled(chosen, found)
    return value, gradients[0] if is_one else gradients


def _variable(leaf: Any) -> Tracer:
    x = traced(leaf, "argument")
    if x.dtype.kind != "f":
        raise InvalidInputError(f"an argument of type {x.dtype} has no gradient", "pass floats")
    # A value of its own keeps other uses of the same array out of this gradient.
    return record("identity", x.shape, x.dtype, x=x)


def _loss(result: Any) -> Tracer:
    if isinstance(result, (Tracer, float, np.floating)):
        value = traced(result)
        if not value.shape and value.dtype.kind == "f":
            return value
    found = repr(result) if isinstance(result, Tracer) else f"a {type(result).__name__}"
    raise InvalidInputError(
        f"grad needs a function that returns one float, not {found}", "take a sum or mean"
    )
