"""The critic and the loss that a `Config` asks for."""

from functools import partial

from tensordict import NestedKey
from tensordict.nn import TensorDictModuleBase, TensorDictSequential

from imrl.config import Config
from imrl.envs import TaskEnv
from imrl.modules import InformationValue, MessageMemory, MosaicCritic, PriceSpread, Trunk
from imrl.modules.base import find
from imrl.nn import Waves
from imrl.objectives import MosaicPPOLoss
from imrl.training.networks import make_network, make_trunk
from imrl.training.setups import context_of, mask_of

PERIOD = 4.6  # in levels of price. A `PriceSpread`'s window is under two thirds of it


def critic_views(config: Config, env: TaskEnv) -> list[NestedKey]:
    """The views that the learner's critic reads. The first is its main one.

    A value depends on what the learner sees, which a task's own state may leave out.
    """
    state, observation = env.task.state_key, env.sets[0].observation
    native = env.on_grid and env.task.state is None and env.task.observation is None
    usual = "state" if native or env.views.joined else "both"
    if state not in env.observation_spec.keys(True):
        usual = "observation"
    views = {"observation": [observation], "state": [state], "both": [state, observation]}
    return views[config.critic_input or usual]


def make_critic(config: Config, env: TaskEnv, policy: TensorDictModuleBase) -> TensorDictModuleBase:
    """A `MosaicCritic` for `policy`, after its trunks. It shares those of the explorers."""
    sellers = {each.keys for each in find(policy, InformationValue)}
    if config.message_advantage == "explorer" and config.setup != "standard":
        sellers = set(env.sets)
    states = {keys.state for keys in sellers}
    shared = {each.key: each for each in find(policy, Trunk) if each.key in states}
    readout = partial(make_network, config, env, outputs=1, small=True, team=True, readout=True)
    explorers = [
        readout(keys.state, trunk=keys.state in shared) if keys in sellers else None
        for keys in env.sets
    ]
    source, *others = critic_views(config, env)
    own = _own_trunks(config, env, policy, others)
    context = context_of(policy) | mask_of(env)
    context |= {trunk.features: size for trunk, size in own.items()}
    critic = MosaicCritic(
        make_network(config, env, source, 1, extra=sum(context.values())),
        explorers,
        learner_key=source,
        explorer_keys=[
            shared[keys.state].features if keys.state in shared else keys.state for keys in env.sets
        ],
        context=list(context),
        adaptive=True,
        scale=env.scales_at(config.gamma).value,
        keys=env.sets,
    )
    return TensorDictSequential(*shared.values(), *own, critic) if shared or own else critic


def _own_trunks(
    config: Config, env: TaskEnv, policy: TensorDictModuleBase, views: list[NestedKey]
) -> dict[Trunk, int]:
    """What makes more context for the learner's critic, and the size of each part."""
    width = max(1, config.hidden // 4)
    trunks = {make_trunk(config, env, key, width, suffix="digest"): width for key in views}
    # A critic that is slow to read the price tells it by the purchases in the learner's memory.
    # One more purchase then looks like a cheaper episode, and so like a gain.
    for spread in find(policy, PriceSpread) if find(policy, MessageMemory) else ():
        trunks |= {Trunk(Waves(PERIOD), keys.level): Waves.size for keys in spread.sets}
    return trunks


def make_loss(
    config: Config,
    env: TaskEnv,
    policy: TensorDictModuleBase,
    critic: TensorDictModuleBase | None = None,
) -> MosaicPPOLoss:
    """The loss for `policy`, by default with a new critic."""
    return MosaicPPOLoss(
        policy,
        make_critic(config, env, policy) if critic is None else critic,
        keys=env.sets,
        gamma=config.gamma,
        lmbda=config.lmbda,
        clip_epsilon=config.clip_epsilon,
        entropy_coeff=config.entropy_coeff,
        gate_bonus_coeff=config.gate_bonus_coeff,
        hold=config.hold_coeff,
        markdown_coeff=config.markdown_coeff,
        critic_coeff=config.critic_coeff,
        trust_region=config.trust_region,
        advantage_floor=config.advantage_floor,
        message_advantage=config.message_advantage,
    )
