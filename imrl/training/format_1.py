"""The settings of format 1, and what they are today. `migration` has its weights."""

from typing import Any

from imrl.config import Config

Settings = dict[str, Any]

_DEFAULTS: Settings = {
    "fixed_price": None, "budget": None, "channel_cost": 0.0, "reward_scale": None,
    "price_scale": 0.01, "price_noise": 0.5, "price_ceiling": 0.05, "warmup": 250_000,
    "ramp": 100_000, "dru": "binary", "dru_noise": 2.0, "gate_sampling": None, "inquiry_rate": 0.5,
    "message_size": 8, "message_advantage": "learner", "trust_region": 0.1, "encoder": "embedding",
    "small_heads": True, "hidden": 64, "critic_input": None, "keep_message": False,
    "recurrent": False, "share_parameters": True, "num_envs": 64, "steps": 64, "epochs": 3,
    "minibatch": 512, "lr": 0.0015, "max_grad_norm": 0.5, "gamma": 0.99, "lmbda": 0.95,
    "clip_epsilon": 0.2, "entropy_coeff": 0.02, "gate_bonus_coeff": 0.003, "critic_coeff": 0.5,
    "advantage_floor": 0.06,
}  # fmt: skip
_PAPER = {
    "encoder": "cnn", "small_heads": False, "dru": "relaxed", "price_scale": 1.0,
    "price_ceiling": None, "message_advantage": "explorer", "trust_region": 0.0, "warmup": 0,
    "ramp": 0,
}  # fmt: skip
_PRICES = ("price_scale", "price_ceiling")  # which were in a unit that was measured
# Today's settings that a run of format 1 lacked, or had in another unit.
RESTATED = {*_PRICES, *"share_trunk raw_readings spread free_frames price_form impatience".split()}
_GONE = ("reward_scale", "warmup", "ramp", "gate_sampling")


def defaults(preset: Any = None, frames: int = 1_000_000) -> Settings:
    """What a run of that preset and length had, where it was given nothing."""
    short = {"warmup": frames // 4, "ramp": frames // 10} if frames < 1_000_000 else {}
    return _DEFAULTS | (_PAPER if preset == "paper" else short)


def lasting(old: Settings) -> Settings:
    """The settings that mean today what they did."""
    return {name: value for name, value in (_DEFAULTS | old).items() if name not in _GONE + _PRICES}


def unit_of(old: Settings, state: dict[str, Any]) -> float:
    """That of the prices of a run with the `old` settings, whose checkpoint is `state`."""
    return old["reward_scale"] or state.get("scales", [1.0])[0]


def for_weights(config: Config, old: Settings, unit: float) -> Config:
    """`config`, with the networks and the prices of a run whose `old` prices were in `unit`."""
    return config.replace(
        share_trunk=False,
        raw_readings=True,
        price_form="softplus",
        impatience=0.0,
        # Rounded, so that each equals the product as a user would write it.
        **{name: old[name] and float(f"{old[name] * unit:.12g}") for name in _PRICES},
        free_frames=old["warmup"] + old["ramp"],
        # After a spread, a gate of the user's own would read a level where it learned a price.
        spread=config.preset != "paper" and not config.factory,
    )
