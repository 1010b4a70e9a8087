"""A user's own policy factory and critic: how a run checks, names and asks again for them."""

import re
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any
from zlib import crc32

from tensordict.nn import TensorDictModuleBase
from torch import nn

from imrl.config import SETUPS, Config, env_name, is_lost
from imrl.envs import TaskEnv
from imrl.errors import ImrlError
from imrl.modules.actions import actions_of
from imrl.training.environments import TRUST
from imrl.training.folder import RunFolder
from imrl.training.rollouts import Rollouts
from imrl.training.setups import Factory, checked, mask_of


def setup_name(factory: Factory) -> str:
    """The setting `setup` for `factory`, as `name=package.module:factory`."""
    named = factory if hasattr(factory, "__qualname__") else getattr(factory, "func", type(factory))
    place = re.sub(r"[^\w.:]", "", f"{named.__module__}:{named.__qualname__}")
    name = re.split(r"[.:]", place)[-1]
    words = ["own" if name in (*SETUPS, "lambda") else name]
    if isinstance(factory, partial):  # or a report would average unlike ones as seeds
        given = [*factory.args, *chain(*sorted(factory.keywords.items()))]
        words += [str(each) for each in given if isinstance(each, Real | str)]
    name = "-".join(words).replace("=", "-")
    if len(name) > 64:
        name = f"{name[:55]}-{crc32(name.encode()):08x}"
    return f"{name}={place}"


def own_critic(
    given: Any, config: Config, env: TaskEnv, policy: TensorDictModuleBase
) -> TensorDictModuleBase:
    """The critic that `train` was given, or that a function which it was given makes."""
    makes = callable(given) and not isinstance(given, nn.Module)
    critic = given(config, env, policy) if makes else given
    if not isinstance(critic, TensorDictModuleBase):
        raise ImrlError(
            "critic must be a TensorDict module, such as MosaicCritic(net), or a function that "
            f"returns one, not {type(critic).__name__}."
        )
    return critic


def require_legal(rollouts: Rollouts, steps: int) -> None:
    """Refuse an actor that ignores an action mask, as an untrained one soon shows."""
    env, keys = rollouts.env, rollouts.env.sets[0]
    if mask_of(env):
        batch, rollouts.now = rollouts.take(steps), env.reset()
        choices = actions_of(env.action_spec).to(env.device)
        illegal = choices.code(batch.get(keys.action)).bool() & ~batch.get(keys.mask)
        if (illegal & batch.get(keys.active, True)).any():
            raise ImrlError(
                f"the policy took an action that {keys.mask!r} forbids. Give its actor a "
                "MaskedCategorical that reads that key, or use Task(..., mask=False)."
            )


def objects(factory: Factory | None, critic: Any) -> list[str]:
    """The arguments of `train` that a folder has no name to import by."""
    lost = factory and is_lost(env_name(factory))
    return ["setup"] * bool(lost) + ["critic"] * (critic is not None)


def stored_factory(
    folder: RunFolder, config: Config, given: Factory | None, allow_import: bool
) -> Factory | None:
    """What makes a stored run's policy, if not its settings. A folder's word imports nothing."""
    if given is not None:
        if not config.factory:
            raise ImrlError(f"this run's setup is {config.setup!r}. Leave out: setup.")
        return checked(given)
    if "setup" in folder.notes().get("objects", ()):
        raise ImrlError(
            f"this run's policy came from the function {config.factory}, which its folder cannot "
            "import. Pass it again in Python, as in imrl.load(folder, setup=...)."
        )
    if config.factory and not allow_import:
        raise ImrlError(f"this run would import and call {config.factory!r}. {TRUST}")
    return None


def require_critic(folder: RunFolder, given: Any) -> None:
    """Refuse to resume with a critic of the user's own unless the run began so, and the reverse."""
    if (had := "critic" in folder.notes().get("objects", ())) != (given is not None):
        raise ImrlError(
            "this run was given a critic as an object. Pass it again in Python, as in "
            "imrl.train(resume=folder, critic=...)."
            if had
            else "a resumed run keeps its critic. Leave out: critic."
        )
