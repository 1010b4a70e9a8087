"""The networks and modules that a `Config` asks for."""

from tensordict.nn import TensorDictSequential

from imrl.config import Config
from imrl.envs import MiniGridBatch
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
    **options: float,
) -> Network:
    """A default network that reads `key`, which is `"observation"` or `"state"`."""
    shape = env.observation_spec[key].shape[1:]
    hidden, depth = config.hidden, 2
    if small and config.encoder != "cnn":
        hidden, depth = max(1, hidden // 4), 1
    if key == "state" and config.encoder == "cnn":
        encoder = ConvEncoder(shape, hidden)
    else:
        encoder = GridEncoder(shape, env.objects, hidden, centred=key == "state")
    return Network(encoder, outputs, hidden=hidden, depth=depth, **options)


def make_policy(config: Config, env: MiniGridBatch) -> TensorDictSequential:
    """The policy of `config.setup`: price, gate, message and actor, or the actor alone."""
    informed = config.setup != "standard"
    received = config.message_size + 1 if informed else 0
    net = make_network(config, env, "observation", env.actions, extra=received)
    actor = MosaicActor(net, env.action_spec, informed=informed)
    if not informed:
        return TensorDictSequential(actor)
    net = make_network(config, env, "state", config.message_size, gain=1.0)
    message = ExplorerMessage(net, norm=config.message_norm)
    if config.setup != "immarl":
        gate = RandomGate(1.0 if config.setup == "complete" else config.inquiry_rate)
        return TensorDictSequential(FixedPrice(0.0), gate, message, actor)

    if config.fixed_price is None:
        price = InformationValue(
            make_network(config, env, "state", 1, small=True),
            scale=config.price_scale,
            noise=config.price_noise,
            ceiling=config.price_ceiling,
            warmup=config.warmup,
            ramp=config.ramp,
        )
    else:
        price = FixedPrice(config.fixed_price, warmup=config.warmup, ramp=config.ramp)
    net = make_network(config, env, "observation", 1, small=True, extra=1)
    gate = InquiryGate(net, DRU(config.dru, config.dru_noise))
    return TensorDictSequential(price, gate, message, actor)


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
        gate_entropy_coeff=config.gate_entropy_coeff,
        critic_coeff=config.critic_coeff,
        trust_region=config.trust_region,
        advantage_floor=config.advantage_floor,
        message_advantage=config.message_advantage,
    )
