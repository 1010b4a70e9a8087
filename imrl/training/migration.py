"""Putting the weights of a format 1 checkpoint into today's modules, which then act as they did."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.data import Unbounded

from imrl.config import Config
from imrl.envs import Scales, TaskEnv
from imrl.envs.forms import Form
from imrl.envs.grid.tasks import COMPILED, Triple, contents_of, is_bare, is_minigrid, world
from imrl.envs.sources import layers
from imrl.errors import ImrlError
from imrl.modules import (
    ActionMemory,
    InformationValue,
    InquiryGate,
    MessageSum,
    MosaicActor,
    MosaicCritic,
    PriceSpread,
    Recurrence,
    advance_schedules,
)
from imrl.modules.base import find, keys_of
from imrl.nn import ImageEncoder, Network, VectorEncoder
from imrl.nn.standardise import PIXEL_CODE
from imrl.training import format_1
from imrl.training.folder import RunFolder
from imrl.training.setups import context_of
from imrl.training.trainer import Trainer

_GONE = {"charge", "pressure", "share", "low", "high"}  # buffers
UNTRIED = -10.0  # the logit of an action that the run did not have


class Migration:
    """The checkpoint `state` of a run that was trained with the `old` settings, on `env`."""

    def __init__(self, old: format_1.Settings, state: dict[str, Any], env: TaskEnv) -> None:
        self.old, self.state, self.env = format_1.defaults() | old, state, env
        scales = Scales(*state.get("scales", ()))
        self.unit = format_1.unit_of(self.old, state)
        env.known_scales = Scales(self.unit, max(scales.value, self.unit))
        self.buffers = {_last(key): each for key, each in state["policy"].items()}
        self.pressure = float(self.buffers.get("pressure", 0))
        price, fixed = self.old["price_scale"] * self.unit, self.old["fixed_price"]
        self.fee = self.old["channel_cost"] + price * math.expm1(self.pressure)
        self.dearest = fixed or (self.old["price_ceiling"] or 0) * self.unit or 100 * price
        on_grid = _was_grid(env)
        stated = not on_grid and env.task.state_key in env.observation_spec.keys(True)
        self.critic_input = self.old["critic_input"] or ("state" if stated else "observation")
        self.actions = int(world(env.engine.first).action_space.n) if on_grid else None

    def settings(self, config: Config) -> Config:
        """`config`, with what the weights need. A budget's last fee becomes a fixed one."""
        return format_1.for_weights(config, self.old, self.unit).replace(
            channel_cost=self.fee, critic_input=self.critic_input
        )

    @torch.no_grad()
    def fill_policy(self, policy: nn.Module) -> None:
        """Give `policy`, which was made from `settings`, the old weights."""
        if any(each.lasting for each in find(policy, InformationValue)):
            raise ImrlError(
                "this run's weights are for softplus prices, so its setup must now ask for those. "
                "The old defaults were InformationValue(form='softplus', scale=0.01, ceiling=0.05)."
            )
        _Weights(self.state["policy"], policy, self.actions).fill_all()
        # Only imrl's own gates had a unit. Under a user's setup, their sampled share marks them.
        ours = "=" not in self.old["setup"] or "share" in self.buffers
        for gate in find(policy, InquiryGate):
            prices = {keys.price for keys in keys_of(policy)}
            for net in find(gate.net, Network) if ours else ():
                columns = _columns(gate, net, policy)
                net.side.weight[:, [at for key in prices for at in columns[key]]] /= self.unit  # type: ignore[union-attr]
            heads: list[nn.Module] = [*find(gate.net, Network)] or [gate.net]
            for head in heads if self.pressure else ():
                find(head, nn.Linear)[-1].bias.sub_(self.pressure * gate.dru.sigma)
        for spread in find(policy, PriceSpread):  # whose range must hold the run's own cost
            spread.trained[1].clamp_(min=math.log(self.dearest + self.fee + 1e-30) - spread.middle)
        advance_schedules(policy, self.state["frames"])

    @torch.no_grad()
    def fill_trainer(self, trainer: Trainer) -> None:
        """Take `trainer` to the checkpoint's frame, with new episodes and new moments for Adam."""
        state = self.state
        self.fill_policy(trainer.policy)
        critic = {key: each for key, each in state["advantage"].items() if "." in key}
        _Weights(critic, trainer.loss.critic_network).fill_all()
        self.env.set_seed(trainer.config.seed + state["frames"], static_seed=True)
        self.env.reset()
        kept = {name: state[name] for name in ("frames", "episodes", "seconds", "rng")}
        trainer.load_state_dict(trainer.state_dict() | kept)

    def misreadings(self, objects: tuple[Triple, ...]) -> Iterator[str]:
        """What the run's version got wrong about its task, in which it found these `objects`."""
        env, task, first = self.env, self.env.task, self.env.engine.first
        views = [task.observation, task.state, task.message, *(task.explorers or {}).values()]
        forms = env.views.arrays().values()
        starts = {"/".join(path): np.any(start) for path, start in env.engine.starts.items()}
        sold = starts.get(str(task.message or "message")) and not all(
            form.sizes for form in forms if form.role == "reading"
        )
        if sold or (any(map(callable, views)) and any(starts.values())):
            yield "categories that do not start at 0 were shifted"
        if _read_magnitudes(env):
            yield "MiniGrid's codes were read as magnitudes, as they still are"
        if _was_grid(env) and not is_bare(first):
            spec = gymnasium.registry[task.source]
            if type(world(first)) in COMPILED and not (
                spec.additional_wrappers or spec.max_episode_steps
            ):
                yield "the task's wrappers were dropped"
            elif self.actions != env.actions:
                yield "an action was missing"
        if _was_grid(env) and not (env.engine.centred and env.objects == objects):
            yield "its networks miss things on the grid's edge, or that appear in play"
        if any(form.dtype == "float64" for form in forms):
            yield "large numbers lost their last digits"
        actions = env.engine.actions
        bounded = "low" in self.buffers or {*(actions.low or ()), *(actions.high or ())} != {None}
        if actions.endless and bounded:
            yield "the actions' bounds were not kept"
        if env.views.mask in env.views.lenses:
            yield "the action mask was not read"


def migration(folder: RunFolder, state: dict[str, Any], env: TaskEnv) -> Migration | None:
    """The migration that the checkpoint `state` needs, if any. `env` is readied for its weights."""
    if (old := folder.notes().get("format_1")) is None:
        return None
    needed = None if "critic" in state else Migration(old, state, env)
    objects = _first_objects(env) if _was_grid(env) else ()
    if needed and (wrong := "; ".join(needed.misreadings(objects))):
        logging.getLogger("imrl").warning(
            "%s was trained by a version of imrl that misread its task: %s. Its results may "
            "differ now, so train it anew.",
            *(folder.path, wrong),
        )
    env.deadline = False
    if env.engine.actions.endless:  # every number was then unbounded, and clipped
        spec = Unbounded(env.action_shape, env.device)
        env.full_action_spec = env.full_action_spec.clone().set(env.sets[0].action, spec)
    if _was_grid(env):
        env.objects, env.engine.centred = objects, True
    if _read_magnitudes(env):  # the networks are chosen from these two
        env.on_grid, spec = False, env.observation_spec.clone()
        for key, form in env.views.arrays().items():
            if isinstance(form.sizes, list) and len(form.shape) == 3:
                spec[key] = Unbounded(spec[key].shape, dtype=spec[key].dtype)
        env.observation_spec = spec
    if callable(env.task.message) and env.is_one_hot(env.sets[0].message):
        _sell_the_index(env)
    return needed


def _sell_the_index(env: TaskEnv) -> None:
    """Format 1 read a message as numbers even if its function only handed a category on."""
    key, task = env.sets[0].message, replace(env.task, message=torch.clone)
    task.measured.update(env.task.measured)
    lens = env.views.lenses[key]
    form = Form(repr(key), [], "float64", role="reading")
    env.views.lenses[key] = lens._replace(forms=form)
    spec = form.spec((*env.batch_size, *lens.learners))
    env.task, env.observation_spec = task, env.observation_spec.clone().set(key, spec)


def _was_grid(env: TaskEnv) -> bool:
    """Format 1 knew MiniGrid only by an id whose observation has its image."""
    first = env.engine.first
    if not (isinstance(env.task.source, str) and is_minigrid(first)):
        return False
    return "image" in getattr(first.observation_space, "spaces", ())


def _first_objects(env: TaskEnv) -> tuple[Triple, ...]:
    return contents_of(env.engine.first, env.task.source, played=False).objects


def _read_magnitudes(env: TaskEnv) -> bool:
    return any(map(is_minigrid, layers(env.engine.first))) and not _was_grid(env)


def _last(key: str) -> str:
    return key.rpartition(".")[2]


class _Weights:
    """Deals the tensors of an old state dict to `root`, in order among those of one name."""

    def __init__(self, old: dict[str, Tensor], root: nn.Module, actions: int | None = None) -> None:
        self.queue = [(_last(key), each) for key, each in old.items()]
        self.root, self.actions = root, actions

    def fill_all(self) -> None:
        self.fill(self.root, None)
        if left := [name for name, _ in self.queue if name not in _GONE]:
            raise ValueError(f"no module takes {left}")

    def take(self, name: str) -> Tensor:
        for at, (found, _) in enumerate(self.queue):
            if found == name:
                return self.queue.pop(at)[1]
        raise ValueError(f"{name!r} is missing")

    def fill(self, module: nn.Module, owner: InquiryGate | MosaicActor | None) -> None:
        if isinstance(module, Network):
            self.network(module, self.take("dense"), owner)
            self.fill(module.encoder, None)
        elif isinstance(module, VectorEncoder):
            table, moments = self.take("weight"), self.take("moments")
            standardise, layer = module
            state = dict(zip(("mean", "deviation", "narrowest"), moments, strict=True))
            standardise.load_state_dict(state | {"momentum": self.take("momentum")})
            layer.load_state_dict({"weight": table[:-1].T, "bias": table[-1]})
        elif isinstance(module, ImageEncoder):
            for moment in ("mean", "deviation"):
                module.get_buffer(moment).copy_(self.take(moment))
            module.farthest.fill_(PIXEL_CODE)
            self.fill(module.layers, None)
        elif isinstance(module, MosaicCritic):  # its own buffers are new, and start neutral
            self.fill(module.nets, None)
            module.origins.fill_(1e-30)  # 0 would mark it as not yet fitted
        elif not isinstance(module, PriceSpread):
            own = [name for name in module.state_dict() if "." not in name]
            module.load_state_dict({name: self.take(name) for name in own}, strict=False)
            for child in module.children():
                self.fill(child, module if isinstance(module, InquiryGate | MosaicActor) else owner)

    def network(self, net: Network, dense: Tensor, owner: InquiryGate | MosaicActor | None) -> None:
        """`dense` has the second input's weights, each middle layer's with its bias, the head's."""
        *middle, head = find(net.layers, nn.Linear)
        hidden, outputs = net.hidden, head.out_features
        if isinstance(owner, MosaicActor):
            outputs = min(outputs, self.actions or outputs)
        sizes = [(hidden + 1) * hidden] * len(middle) + [outputs * hidden, outputs]
        side, *tables, weight, bias = dense.split([len(dense) - sum(sizes), *sizes])
        for layer, table in zip(middle, tables, strict=True):
            rows = table.view(-1, hidden)
            layer.load_state_dict({"weight": rows[:-1].T, "bias": rows[-1]})
        head.weight.zero_()[:outputs] = weight.view(outputs, hidden)
        head.bias.fill_(UNTRIED)[:outputs] = bias
        side = side.view(-1, hidden).T
        kept = list(range(net.extra)) if side.numel() else []
        if owner is not None and side.shape[1] != net.extra:
            kept = [at for each in _columns(owner, net, self.root).values() for at in each]
        if side.shape[1] != len(kept):
            raise ValueError(f"a network had {side.shape[1]} second inputs, not {len(kept)}")
        if net.side is not None:
            net.side.weight.zero_()[:, kept] = side


def _columns(
    owner: InquiryGate | MosaicActor, net: Network, policy: nn.Module
) -> dict[NestedKey, range]:
    """Where each old second input of `net` now is, in the old order. The own price came first."""
    keys, sizes = owner.keys, context_of(policy)
    sizes |= {each.history: each.hidden for each in find(policy, Recurrence)}
    sizes |= {each.keys.mask: each.actions.inputs for each in find(policy, MosaicActor)}
    levels = {keys.level for each in find(policy, PriceSpread) for keys in each.sets}
    new = levels | {keys.mask} | {each.keys.since for each in find(policy, ActionMemory)}
    new |= {each.key for each in find(policy, MessageSum)}
    end, columns = net.extra, {}
    for key in reversed(owner.context):
        columns[key] = range(end - sizes.get(key, 1), end)
        end = columns[key].start
    first = {keys.price: columns.get(keys.price, range(end))}  # an actor's is what it received
    return first | {key: columns[key] for key in owner.context if key not in new}
