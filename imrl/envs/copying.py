"""Copies of an environment object that share nothing with it, not even their luck."""

import copy
import gc
import random
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.utils import EzPickle

from imrl.envs.actions import actions_of_space
from imrl.envs.sources import layers
from imrl.errors import ImrlError, require_memory

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_TABLE = 256  # a longer list or dict holds data, and is slow to look through
_ADVICE = "Give a factory: a function that makes a new one at each call."


def copied(env: Any, among: int = 1) -> Any:
    """A deep copy, less three faults of `deepcopy`, if there is room for a batch of `among`.

    That shares functions, whose variables would go on naming the original. It builds an `EzPickle`
    anew from its arguments, losing any later change. And it repeats each generator's numbers.
    """
    parts = list(_parts(env))
    memo: dict[int, Any] = {id(each): each for each in parts if isinstance(each, ModuleType)}
    cells = {id(each): each for each in parts if isinstance(each, CellType)}
    memo |= {key: CellType() for key in cells}
    functions = [each for each in parts if isinstance(each, FunctionType)]
    inside = {id(each) for each in parts if not isinstance(each, ModuleType | FunctionType | type)}
    named = {id(each): _globals_among(each, inside) for each in functions}
    for old in functions:
        scope = dict(old.__globals__) if named[id(old)] else old.__globals__
        closure = tuple(memo[id(cell)] for cell in old.__closure__ or ())
        memo[id(old)] = FunctionType(old.__code__, scope, old.__name__, None, closure)
    rebuilt = [each for each in parts if isinstance(each, EzPickle)]
    memo |= {id(each): object.__new__(type(each)) for each in rebuilt}
    try:
        for each in rebuilt:
            vars(memo[id(each)]).update(copy.deepcopy(vars(each), memo))
        for key, cell in cells.items():
            for value in gc.get_referents(cell):  # none, if the cell is empty
                memo[key].cell_contents = copy.deepcopy(value, memo)
        for old in functions:
            new, own = memo[id(old)], (old.__defaults__, old.__kwdefaults__, vars(old))
            new.__defaults__, new.__kwdefaults__, new.__dict__ = copy.deepcopy(own, memo)
            new.__globals__.update(copy.deepcopy(named[id(old)], memo))
        made = copy.deepcopy(env, memo)
    except Exception as error:
        raise ImrlError(f"this environment cannot be copied ({error}). {_ADVICE}") from error
    for each in list(memo.values()):
        if isinstance(each, _GENERATORS):
            reseed(each, random.getrandbits(63))
    size = sum(map(_bytes, memo.values()))
    require_memory(
        2 * among * size,  # an evaluation has a batch of its own
        f"copies of this environment, of {size / 1e6:,.0f} MB each,",
        "Give a factory whose environments share their data, as in lambda: MyEnv(table).",
    )
    return made


def _bytes(part: Any) -> int:
    """The size of a pandas table would count its strings, which copies share."""
    tabular = hasattr(type(part), "memory_usage")
    return int(np.sum(part.memory_usage())) if tabular else sys.getsizeof(part)


def require_apart(env: gymnasium.Env, *, masked: bool) -> None:
    """Refuse `env` if a copy still reaches it, as through a method that names a global variable.

    A copy plays while the original is emptied, so that any use of the original fails. If its
    actions are `masked`, it only resets.
    """
    control, trial = copied(env), copied(env)
    _try_out(control, masked)
    kept = [(vars(layer), dict(vars(layer))) for layer in layers(env)]
    try:
        for attributes, _ in kept:
            attributes.clear()
        _try_out(trial, masked)
    except Exception as error:
        raise ImrlError(f"a copy of this environment still uses the original. {_ADVICE}") from error
    finally:
        for attributes, values in kept:
            attributes.clear()
            attributes.update(values)


def own_generators(envs: list[Any]) -> list[Any]:
    """The generators that belong to one of `envs` each. A seed for `reset` does not reach them.

    One that several share is the user's, as one of a lone environment may be.
    """
    found = [each for env in envs for each in _parts(env) if isinstance(each, _GENERATORS)]
    owners = Counter(map(id, found))
    standard = {id(vars(layer).get("_np_random")) for env in envs for layer in layers(env)}
    own = [each for each in found if owners[id(each)] == 1 and id(each) not in standard]
    return own if len(envs) > 1 else []


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator of NumPy's, Python's or PyTorch's, in place."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)


def _try_out(env: gymnasium.Env, masked: bool) -> None:
    actions = actions_of_space(env.action_space)
    with closing(env):
        seen, info = env.reset(seed=0)
        masked |= any(isinstance(each, dict) and "action_mask" in each for each in (seen, info))
        if not masked:
            env.step(actions.decoded(actions.sample(np.random.default_rng(0), (1,), None))[0])


def _parts(env: Any) -> Iterator[Any]:
    """Each object that `env` holds, through attributes, containers and functions' own variables."""
    pending, seen = [env], {id(env)}
    while pending:
        yield (part := pending.pop())
        if isinstance(part, FunctionType):
            held: list[Any] = [*(part.__closure__ or ()), part.__defaults__, part.__kwdefaults__]
        elif isinstance(part, MethodType):
            held = [part.__self__]
        elif isinstance(part, (type, ModuleType, *_GENERATORS)) or (
            isinstance(part, list | tuple | dict | set) and len(part) > _TABLE
        ):
            continue
        else:
            held = gc.get_referents(part)
        for each in held:
            if id(each) not in seen and not isinstance(each, str | int | float | None):
                seen.add(id(each))
                pending.append(each)


def _globals_among(function: FunctionType, inside: set[int]) -> dict[str, Any]:
    """The global variables of `function` that name a part of the environment."""
    codes, scope = [function.__code__], function.__globals__
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, type(code))]
    names = {name for code in codes for name in code.co_names} & scope.keys()
    return {name: scope[name] for name in names if id(scope[name]) in inside}
