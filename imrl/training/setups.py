"""The policy that a `Config` asks for."""

from collections.abc import Callable
from typing import Any

from tensordict import NestedKey
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import nn

from imrl.config import Config
from imrl.envs import TaskEnv
from imrl.errors import ImrlError, imported
from imrl.keys import Keys
from imrl.modules import (
    ActionMemory,
    ChannelFee,
    Clock,
    ExplorerMessage,
    FixedPrice,
    Impatience,
    InformationValue,
    InquiryGate,
    MessageMemory,
    MessageSum,
    MosaicActor,
    PriceSpread,
    RandomGate,
    Recurrence,
    SensorReading,
)
from imrl.modules.actions import actions_of
from imrl.modules.base import find
from imrl.modules.spread import MIDDLE
from imrl.nn import DRU
from imrl.nn.standardise import moments
from imrl.training.networks import make_network, make_trunk

Chain = list[TensorDictModuleBase]
Factory = Callable[[Config, TaskEnv], TensorDictModuleBase]


def make_policy(
    config: Config, env: TaskEnv, gate: TensorDictModuleBase | None = None
) -> TensorDictSequential:
    """The policy of `config.setup`: trunks, prices, gates, messages, memory and actor, as it needs.

    Given a `gate`, it is `immarl` with that gate: the usual body of a factory of your own.
    Call `env.carry(policy)` before collecting.
    """
    if gate is None and config.factory:
        return checked(load_factory(config.factory))(config, env)
    builder = _Builder(config if gate is None else config.replace(setup="immarl"), env, gate)
    return TensorDictSequential(*builder.trunks.values(), *builder.chain())


class _Builder:
    """Builds one policy's modules."""

    def __init__(self, config: Config, env: TaskEnv, gate: TensorDictModuleBase | None) -> None:
        self.config, self.env, self.gate, self.keys = config, env, gate, env.sets[0]
        self.sold = () if config.setup == "standard" else env.sets
        self.scale = env.scales_at(config.gamma).value
        self.keeps = config.keep_message or (bool(env.prices) and config.dru == "binary")
        self.paid = config.setup == "immarl"
        self.fixed = {
            keys: env.prices.get(keys.explorer)
            if config.fixed_price is None
            else config.fixed_price
            for keys in env.sets
        }
        # The views that have several readers. A learned price comes with a critic.
        views = [keys.state for keys in env.sets if self.paid and self.fixed[keys] is None]
        views += [self.keys.observation] * (config.recurrent or (self.paid and gate is None))
        shared = dict.fromkeys(views if config.share_trunk else ())
        self.trunks = {key: make_trunk(config, env, key, config.hidden) for key in shared}

    def chain(self) -> Chain:
        config, env = self.config, self.env
        received = sum(self.size(keys) + 1 for keys in self.sold)
        messages = [each for keys in self.sold for each in self.message(keys)]
        spec = env.full_action_spec[self.keys.action]
        kept = self.sold if self.keeps else ()
        actions = [ActionMemory(spec, learners=env.learners, keys=keys) for keys in kept]
        recurrence = [self.recurrence(received)] if config.recurrent else []
        prices = self.prices()
        known = context_of(nn.ModuleList([*prices, *messages, *actions, *recurrence]))
        known |= mask_of(env)
        gates = self.gates(known)
        context = {
            self.keys.own("history") if key == self.keys.own("history_before") else key: size
            for key, size in known.items()
        }
        outputs, extra = actions_of(spec).inputs, received + sum(context.values())
        actor = MosaicActor(
            **self.head(self.keys.observation, outputs, extra=extra),
            action_spec=spec,
            informed=bool(self.sold),
            context=list(context),
            keys=env.sets,
        )
        clock = [Clock(learners=env.learners, keys=self.keys)] if kept or env.deadline else []
        urges = self.urges(gates) if config.impatience else []
        return [*prices, *gates, *messages, *recurrence, actor, *actions, *urges, *clock]

    def head(self, key: NestedKey, outputs: int, **options: Any) -> dict[str, Any]:
        """A module's `net` and `view`."""
        trunk = self.trunks.get(key)
        net = make_network(self.config, self.env, key, outputs, trunk=trunk is not None, **options)
        return {"net": net, "view": key if trunk is None else trunk.features}

    def size(self, keys: Keys) -> int:
        given = self.env.observation_spec.get(keys.message, None)
        return self.config.message_size if given is None else given.shape[-1]

    def prices(self) -> Chain:
        """Every price comes before any gate, so that each gate can see them all."""
        config, env = self.config, self.env
        if not self.paid:
            return [FixedPrice(0.0, keys=keys) for keys in self.sold]
        chain = [self.price(keys) for keys in env.sets]
        if config.channel_cost:
            chain.append(ChannelFee(config.channel_cost, keys=self.keys))
        if config.spread:
            slope = {} if config.price_form == "log" else {"slope": 0.0}
            chain.append(
                PriceSpread(
                    self.scale,
                    free_frames=config.free_end,
                    **slope,
                    learners=env.learners,
                    keys=env.sets,
                )
            )
        return chain

    def price(self, keys: Keys) -> TensorDictModuleBase:
        config = self.config
        if (fixed := self.fixed[keys]) is not None:
            return FixedPrice(fixed, keys=keys)
        return InformationValue(
            **self.head(keys.state, 1, small=True, readout=True),
            scale=config.price_scale
            or min(MIDDLE * self.scale, config.price_ceiling or float("inf")),
            noise=config.price_noise,
            ceiling=config.price_ceiling,
            form=config.price_form,
            learners=self.env.learners,
            keys=keys,
        )

    def gates(self, known: dict[NestedKey, int]) -> Chain:
        """Each sees every price, and what the gates before it bought, so as not to buy twice."""
        config, sets = self.config, self.sold
        if self.gate is not None:
            return [self.gate]
        if not self.paid:
            rate = config.budget / max(len(sets), 1) if config.budget else config.inquiry_rate
            return [
                RandomGate(1.0 if config.setup == "complete" else rate, keys=keys) for keys in sets
            ]
        raw = sets if config.price_form == "softplus" or not config.spread else ()
        gates: Chain = []
        for at, keys in enumerate(sets):
            context = (
                dict.fromkeys(
                    [*(each.price for each in raw), *(each.inquiry for each in sets[:at])], 1
                )
                | known
            )
            del context[keys.level if config.spread else keys.price]  # which a gate reads unasked
            head = self.head(keys.observation, 1, small=True, extra=1 + sum(context.values()))
            gates.append(
                InquiryGate(
                    **head, dru=DRU(config.dru, config.dru_noise), context=list(context), keys=keys
                )
            )
        return gates

    def urges(self, gates: Chain) -> Chain:
        """A look can wait only for a gate that reads a memory."""
        return [
            Impatience(self.config.impatience, learners=self.env.learners, keys=gate.keys)
            for gate in find(nn.ModuleList(gates), InquiryGate)
            if gate.decides and {gate.keys.kept, self.keys.own("history_before")} & {*gate.context}
        ]

    def message(self, keys: Keys) -> Chain:
        """What makes or reads one explorer's message, and any memory of it."""
        config, env, size = self.config, self.env, self.size(keys)
        chain: Chain = []
        source, state = None, None
        if env.observation_spec.get(keys.message, None) is None:
            chain.append(ExplorerMessage(**self.head(keys.state, size, gain=1.0), keys=keys))
            trunks = [self.trunks[keys.state]] if keys.state in self.trunks else []
            source, state = (
                TensorDictSequential(*trunks, *chain),
                env.observation_spec[keys.state][0],
            )
        elif not (config.raw_readings or env.is_one_hot(keys.message)):
            sample = env.random_play.views[keys.message].reshape(-1, size)
            chain.append(SensorReading(*moments(sample), keys=keys))
        if self.keeps:
            chain.append(MessageMemory(size, source, state, learners=env.learners, keys=keys))
        if self.keeps and source is None:  # a reading may be noisy
            chain.append(MessageSum(size, learners=env.learners, keys=keys))
        return chain

    def recurrence(self, received: int) -> Recurrence:
        config, env = self.config, self.env
        if env.learners and not config.share_parameters:
            raise ImrlError("recurrent learners share one GRU, so they need share_parameters.")
        head = self.head(self.keys.observation, config.hidden, extra=received, gain=1.0)
        return Recurrence(
            **head,
            hidden=config.hidden,
            informed=received > 0,
            learners=env.learners,
            keys=env.sets,
        )


def context_of(policy: nn.Module) -> dict[NestedKey, int]:
    """The size of each thing that a learner knows before it decides, besides its observation."""
    return (
        {keys.level: 1 for each in find(policy, PriceSpread) for keys in each.sets}
        | {each.keys.kept: len(each.decay) for each in find(policy, MessageMemory)}
        | {each.key: each.size for each in find(policy, MessageSum)}
        | {each.keys.since: each.size for each in find(policy, ActionMemory)}
        | {each.key: each.size for each in find(policy, Clock)}
        | {each.before: each.hidden for each in find(policy, Recurrence)}
    )


def mask_of(env: TaskEnv) -> dict[NestedKey, int]:
    """The size of any action mask. Where there is no choice, a look is worth nothing."""
    key = env.sets[0].mask
    return {key: env.observation_spec[key].shape[-1]} if key in env.views.lenses else {}


def checked(factory: Factory) -> Factory:
    """A user's `factory`, which gets the config of `immarl` and must return a policy."""
    if isinstance(factory, TensorDictModuleBase):
        raise ImrlError("setup takes a function from (config, env) to a policy, not the policy.")

    def make(config: Config, env: TaskEnv) -> Any:
        policy = factory(config.replace(setup="immarl"), env)
        if not isinstance(policy, TensorDictModuleBase):
            raise ImrlError(f"setup must return a policy, not {type(policy).__name__}.")
        return policy

    return make


def load_factory(name: str) -> Factory:
    """Import `package.module:factory`."""
    if not callable(factory := imported(name, "setup")):
        raise ImrlError(f"the setup {name!r} must be a function of a config and an environment.")
    return factory
