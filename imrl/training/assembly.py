"""The networks and modules that a `Config` asks for."""

import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase, TensorDictSequential

from imrl.config import Config
from imrl.envs import MiniGridBatch, make_env
from imrl.errors import ImrlError
from imrl.modules import (
    ExplorerMessage,
    FixedPrice,
    InformationValue,
    InquiryGate,
    MosaicActor,
    MosaicCritic,
    RandomGate,
)
from imrl.nn import DRU, ConvEncoder, GridEncoder, Network
from imrl.objectives import MosaicPPOLoss


def make_network(
    config: Config,
    env: MiniGridBatch,
    key: str,
    outputs: int,
    *,
    small: bool = False,
    **options: Any,
) -> Network:
    """A default network that reads `key`, which is `"observation"` or `"state"`."""
    shape = env.observation_spec[key].shape[1:]
    hidden, depth = config.hidden, 2
    if small and config.small_heads:
        hidden, depth = max(1, hidden // 4), 1
    encoder: ConvEncoder | GridEncoder
    if key == "state" and config.encoder == "cnn":
        encoder = ConvEncoder(shape, env.objects, hidden)
    else:
        encoder = GridEncoder(shape, env.objects, hidden, centred=key == "state")
    return Network(encoder, outputs, hidden=hidden, depth=depth, **options)


def make_policy(
    config: Config, env: MiniGridBatch, gate: TensorDictModuleBase | None = None
) -> TensorDictSequential:
    """The policy of `config.setup`: price, gate, message and actor, or the actor alone.

    Given a `gate`, it is `immarl` with that gate: the usual body of a factory of your own.
    """
    if gate is None and config.factory:
        policy = load_factory(config.factory)(config.replace(setup="immarl"), env)
        if not isinstance(policy, TensorDictModuleBase):
            raise ImrlError(f"{config.factory} must return a policy, not {type(policy).__name__}.")
        return policy
    setup = config.setup if gate is None else "immarl"
    informed = setup != "standard"
    received = config.message_size + 1 if informed else 0
    net = make_network(config, env, "observation", env.actions, extra=received)
    actor = MosaicActor(net, env.action_spec, informed=informed)
    if not informed:
        return TensorDictSequential(actor)
    net = make_network(config, env, "state", config.message_size, gain=1.0)
    message = ExplorerMessage(net)
    if setup != "immarl":
        coin = RandomGate(1.0 if setup == "complete" else config.inquiry_rate)
        return TensorDictSequential(FixedPrice(0.0), coin, message, actor)
    price = _make_price(config, env)
    if gate is None:
        net = make_network(config, env, "observation", 1, small=True, extra=1)
        gate = InquiryGate(net, DRU(config.dru, config.dru_noise))
    return TensorDictSequential(price, gate, message, actor)


def _make_price(config: Config, env: MiniGridBatch) -> TensorDictModuleBase:
    if config.fixed_price is not None:
        return FixedPrice(config.fixed_price, warmup=config.warmup, ramp=config.ramp)
    return InformationValue(
        make_network(config, env, "state", 1, small=True),
        scale=config.price_scale,
        noise=config.price_noise,
        ceiling=config.price_ceiling,
        warmup=config.warmup,
        ramp=config.ramp,
    )


def load_factory(name: str) -> Callable[[Config, MiniGridBatch], TensorDictSequential]:
    """Import `package.module:factory`."""
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ImrlError(f"cannot import the setup {name!r}: {error}") from error
    if not callable(factory):
        raise ImrlError(f"the setup {name!r} must be a function of a config and an environment.")
    return factory


def forked_streams() -> AbstractContextManager[None]:
    """A context that puts PyTorch's random streams back as it found them, and wakes no GPU."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return torch.random.fork_rng(devices)


def open_env(config: Config, num_envs: int, seed: int) -> MiniGridBatch:
    """The task of `config`, on its device."""
    if config.device == "cpu":
        return make_env(config.env, num_envs, seed)
    if (torch.device(config.device).index or 0) >= torch.cuda.device_count():
        raise ImrlError(f"PyTorch finds no device {config.device!r}. Use the device 'cpu'.")
    return make_env(config.env, num_envs, seed).to(config.device)


def make_loss(config: Config, env: MiniGridBatch, policy: TensorDictSequential) -> MosaicPPOLoss:
    """The loss for `policy`, with a new critic."""
    learner = make_network(config, env, config.critic_input, 1)
    explorer_learns = any(isinstance(module, InformationValue) for module in policy.modules()) or (
        config.message_advantage == "explorer" and config.setup != "standard"
    )
    explorer = make_network(config, env, "state", 1, small=True) if explorer_learns else None
    return MosaicPPOLoss(
        policy,
        MosaicCritic(learner, explorer, learner_key=config.critic_input),
        gamma=config.gamma,
        lmbda=config.lmbda,
        clip_epsilon=config.clip_epsilon,
        entropy_coeff=config.entropy_coeff,
        gate_bonus_coeff=config.gate_bonus_coeff,
        critic_coeff=config.critic_coeff,
        trust_region=config.trust_region,
        advantage_floor=config.advantage_floor,
        message_advantage=config.message_advantage,
    )
