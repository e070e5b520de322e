"""Nested tuples, lists and dicts, whose leaves are everything else."""

import copy
from collections.abc import Callable, Iterator
from typing import Any


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same form, with `function` applied to each leaf."""
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for key, branch in tree.items():
            result[key] = mapped(function, branch)
        return result
    if isinstance(tree, (tuple, list)):
        branches = [mapped(function, branch) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return function(tree)


def by_path(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with the subscripts that lead to it, such as `['layers'][0]`."""
    if isinstance(tree, (dict, tuple, list)):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from by_path(branch, f"{path}[{key!r}]")
    else:
        yield path, tree


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, (dict, tuple, list)):
        branches = tree.values() if isinstance(tree, dict) else tree
        return [leaf for branch in branches for leaf in leaves(branch)]
    return [tree]


def refilled(tree: Any, new_leaves: list[Any]) -> Any:
    remaining = iter(new_leaves)
    return mapped(lambda _: next(remaining), tree)
