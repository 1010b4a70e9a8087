"""Every setting of a run. The flags, their help and the components' defaults come from here."""

import inspect
import math
import os
import re
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from imrl.errors import ImrlError, suggestion

Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Frames = Annotated[int, Field(ge=0, le=10**12)]
Interval = Annotated[int, Field(ge=1, le=10**12)]
Width = Annotated[int, Field(ge=1, le=4096)]
Episodes = Annotated[int, Field(ge=1, le=1_000_000)]

BASELINES = ("standard", "complete", "random")
SETUPS = (*BASELINES, "immarl")
PAYMENTS = ("fixed_price", "channel_cost")  # settings, of which a baseline pays neither
MAX_ENVS = 65_536
MAX_BATCH = 2**20
MAX_PROCESSES = 256

# Settings that do not change what a run learns.
BOOKKEEPING = frozenset(
    "out log_every eval_every eval_episodes final_episodes checkpoint_every device compile threads "
    "env_processes wandb wandb_project wandb_entity wandb_group wandb_tags".split()
)
# Those that a resumed run may change, besides its length.
MOVABLE = frozenset({"device", "compile", "threads", "env_processes", "wandb"})

PAPER = {
    "encoder": "cnn",
    "share_trunk": False,
    "dru": "relaxed",
    "impatience": 0.0,
    "price_form": "softplus",
    "price_scale": 1.0,
    "message_advantage": "explorer",
    "trust_region": 0.0,
}


class Config(BaseModel):
    """The settings of one run. A bad value raises `ImrlError`, which names it."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    env: str = "MiniGrid-MemoryS11-v0"
    """The task: a MiniGrid or Gymnasium id, or your own as package.module:name."""
    setup: str = "immarl"
    """The rule for asking, where immarl learns when to pay. Compare with standard (never), complete
    (always), random (a coin), or your own, as name=package.module:factory."""
    preset: Literal["default", "paper"] = "default"
    """`paper` has the paper's game and networks. Settings that you give override it."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the weights, the sampling and the levels. Compare setups over several."""
    frames: Interval = 1_000_000
    """Steps to train for, over all environments, rounded up to whole batches. Raise it first if a
    result is poor."""
    out: Annotated[str, Field(min_length=1)] | None = None
    """The run's folder. By default, a new one under runs/."""

    fixed_price: Weight | None = None
    """What one message costs, in the task's reward, if you know it. Otherwise the explorer learns
    a price. Either way, the run can be evaluated at any price afterwards."""
    budget: Annotated[float, Field(gt=0, le=1)] | None = None
    """The most inquiries per step that the trained learner may make. Evaluations use the lowest
    price that keeps it. The `random` setup asks at this rate."""
    channel_cost: Weight = 0.0
    """A fee on top of the price, for a cost of sending that the explorer does not earn."""
    price_ceiling: Positive | None = None
    """The most that the explorer may charge, in the task's reward, for a regulated market."""
    spread: bool = True
    """Train across a range of prices, as a budget needs. Turn it off only to study a learner that
    meets one price."""
    free_frames: Frames | None = None
    """Frames over which free episodes, which give messages their meaning, fall from all to a
    tenth. Raise it if the learner never asks. By default, 40% of the run."""
    price_form: Literal["log", "softplus"] = "log"
    """`log` learns and reads prices by their logarithm. `softplus` is the paper's form."""
    price_scale: Positive | None = None
    """Where the learned price starts, in the task's reward. By default, a small share of a typical
    return. Set it if you know roughly what a message is worth."""
    price_noise: Positive = 0.5
    """How widely the explorer tries prices around its own. With less, it finds its price more
    slowly; with more, it charges less."""
    dru: Literal["binary", "relaxed"] = "binary"
    """The gate in training: a noisy yes or no, or the paper's `relaxed` share of a message, to
    study that."""
    dru_noise: Positive = 2.0
    """The deviation of the gate's noise. With more, the gate tries both choices for longer."""
    impatience: Weight = 2.0
    """How fast a gate with a memory lowers its bar in execution mode, while it waits. Raise it if
    the learner asks in training but not in evaluation; 0 is a plain threshold."""
    inquiry_rate: Share = 0.5
    """The chance that `random` asks. Match it to another run's EQ, for a fair baseline."""
    message_size: Width = 8
    """Numbers in a learned message. Raise it if the learner needs many facts at once."""
    message_advantage: Literal["learner", "explorer"] = "learner"
    """Whose reward trains the message. `explorer` is the paper's choice."""
    trust_region: Weight = 0.1
    """How hard a message and an early price are held near those collected. Raise it if a solved
    run gets worse again."""

    encoder: Literal["embedding", "cnn"] = "embedding"
    """How a MiniGrid state is read: embeddings centred on the learner, or the paper's slower
    CNN."""
    share_trunk: bool = True
    """Let networks that read one view share their first layer. Turn it off for the paper's separate
    ones."""
    raw_readings: bool = False
    """Leave a sensor's numbers unstandardised, if they already lie near [-1, 1]."""
    small_heads: bool = False
    """Shrink the networks of the price, the gate and the explorer's critic, for speed."""
    hidden: Width = 64
    """Units in a hidden layer. Raise it for large observations."""
    critic_input: Literal["observation", "state", "both"] | None = None
    """What the learner's critic sees. By default the observation and any state, or the state alone
    if it is known to hold the observation. Choose `state` for speed, if yours does."""
    keep_message: bool = False
    """Let the learner remember its last message, that message's age, and its actions since. Turn it
    on if a message stays useful for more than one step. The binary gate keeps sensors' readings
    anyway."""
    recurrent: bool = False
    """Give the learner a GRU, which is slower. Turn it on if it must remember what it saw."""
    share_parameters: bool = True
    """Let a team's learners share networks. Turn it off if their roles differ."""

    num_envs: Annotated[int, Field(ge=1, le=MAX_ENVS)] = 128
    """Environments stepped together. Lower it if each takes much memory."""
    steps: Interval = 32
    """Steps of each environment in a batch. Raise it if a GRU must remember for longer."""
    epochs: Annotated[int, Field(ge=1, le=1000)] = 3
    """Passes over each batch. Raise it if frames are costly, or rewards rare."""
    minibatch: Interval = 512
    """Frames in one gradient step. Lower it for more steps from each batch."""
    lr: Positive = 1.5e-3
    """Adam's learning rate. Lower it if the return swings, or the loss is not finite."""
    anneal_start: Frames | None = None
    """The frame at which the learning rate starts to fall. By default, half of `anneal_end`. Lower
    it for a longer, calmer finish."""
    anneal_end: Interval | None = None
    """The frame at which the learning rate reaches 0. By default, `frames`. Raise it if you plan to
    extend the run."""
    max_grad_norm: Positive = 0.5
    """The gradient's norm is clipped to this. Lower it if single updates do harm."""
    gamma: Share = 0.98
    """The discount. Raise it if rewards come long after the actions that earn them."""
    lmbda: Share = 0.8
    """GAE's lambda. Raise it to trust observed rewards more, and the critic less. Unless it is 0,
    it is 1 in a batch with a reward on under one step in a thousand."""
    clip_epsilon: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """PPO's clip range. Lower it for more careful updates."""
    entropy_coeff: Weight = 0.03
    """Weight of the action's entropy, which falls with the learning rate. Raise it if the learner
    settles early on doing nothing."""
    gate_bonus_coeff: Weight = 0.003
    """Weight of the bonus that keeps the gate trying both choices. Raise it if the gate sticks open
    or shut."""
    hold_coeff: Weight = 0.03
    """How firmly a sure choice is kept from turning unsure in one update. Raise it if a solved run
    gets worse again."""
    markdown_coeff: Weight = 0.1
    """How hard the explorer lowers its price where nobody buys. Raise it if the price is stuck
    above what a message is worth."""
    critic_coeff: Positive = 0.5
    """Weight of the critics' squared error. Lower it if that error dwarfs the other losses."""
    advantage_floor: Weight = 0.06
    """Keeps noise from being amplified once a task is solved. Raise it if a solved run gets worse
    again."""

    log_every: Interval = 20_000
    """Frames between rows of metrics. Lower it for finer curves."""
    eval_every: Interval = 200_000
    """Frames between evaluations. Raise it if episodes are slow."""
    eval_episodes: Episodes = 64
    """Episodes in a periodic evaluation. Raise it for smoother curves."""
    final_episodes: Episodes = 1000
    """Episodes in the last evaluation. Lower it for a quick trial."""
    checkpoint_every: Interval = 200_000
    """Frames between checkpoints. Lower it if runs get killed."""
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] = "cpu"
    """Where the networks run: cpu, cuda or cuda:N. A GPU is for large networks."""
    compile: bool | None = None
    """Compile training, which is fastest after a minute or two's wait on a new task. By default on
    a CPU with a C++ compiler, runs of a million frames or more are compiled; with a GRU, which
    takes minutes, of four million or more. Others of 40,000 or more are traced. Your own setup or
    critic is neither."""
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """PyTorch's threads, in training and evaluation. More help only the CNN or wide layers."""
    env_processes: Annotated[int, Field(ge=1, le=MAX_PROCESSES)] = 1
    """Processes that step Gymnasium environments with no vector form. Raise it, up to your cores,
    if a step takes 5 microseconds or more. Each is a fork, with its own copy of anything that the
    environments share."""

    wandb: Literal["offline", "online", "disabled"] | None = None
    """The W&B mode. By default WANDB_MODE, or else offline. Only `online` uploads."""
    wandb_project: str | None = None
    """The W&B project. By default WANDB_PROJECT, or else imrl."""
    wandb_entity: str | None = None
    """The W&B team or user, if not your account's default."""
    wandb_group: str | None = None
    """The W&B group, to show runs together. A sweep's default is its folder's name."""
    wandb_tags: tuple[Annotated[str, Field(min_length=1, max_length=64)], ...] = ()
    """W&B tags, to filter runs by."""

    @property
    def batch(self) -> int:
        """Frames collected between updates."""
        return self.num_envs * self.steps

    @property
    def cores(self) -> int:
        """The most that a run keeps busy."""
        return max(self.threads, self.env_processes)

    @property
    def setup_name(self) -> str:
        """The setup, without the factory of a user's own."""
        return self.setup.partition("=")[0]

    @property
    def factory(self) -> str:
        """The `package.module:factory` of a user's own setup, or nothing."""
        return self.setup.partition("=")[2]

    def __init__(self, **settings: Any) -> None:
        given = set(settings)
        if settings.get("preset") == "paper":
            # A budget is kept by a price, so its gate must have met several.
            settings = PAPER | {"spread": settings.get("budget") is not None} | settings
        if not isinstance(env := settings.get("env", ""), str):
            settings["env"] = env_name(env)
            if is_unnamed(settings["env"]):
                raise ImrlError(
                    f"env cannot be {env!r} here. Give an id, a function at the top of a module, "
                    "or 'package.module:name'. Only train, load and make_env take an object."
                )
        if isinstance(settings.get("out"), os.PathLike):
            settings["out"] = os.fspath(settings["out"])
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ImrlError(" ".join(map(_explain, error.errors()))) from None
        self.model_fields_set.intersection_update(given)  # so that `replace` derives the rest anew
        for name, wanted in settings.items():
            # Pydantic would read "0.1" as a number, and true as 1.
            value = getattr(self, name)
            if any(isinstance(wanted, kind) != isinstance(value, kind) for kind in (str, bool)):
                raise ImrlError(
                    f"{name} cannot be {wanted!r}: its type must be {type(value).__name__}."
                )
        if self.setup not in SETUPS and not re.fullmatch(r"[^=]{1,64}=[\w.]+:[\w.]+", self.setup):
            raise ImrlError(
                f"unknown setup {self.setup!r}.{suggestion(self.setup, SETUPS)} The setups are "
                f"{', '.join(SETUPS)}, and name=package.module:factory."
            )
        if self.factory and self.setup_name in SETUPS:
            raise ImrlError(f"the setup name {self.setup_name!r} is taken. Choose another.")
        if self.setup == "complete" and (self.budget or 1) < 1:
            raise ImrlError("'complete' always inquires, so it cannot keep a budget under 1.")
        if self.keep_message and self.dru == "relaxed":
            raise ImrlError("keep_message needs the binary dru: a relaxed gate half buys.")
        if self.batch > MAX_BATCH:
            raise ImrlError(f"num_envs x steps is {self.batch:,}; the limit is {MAX_BATCH:,}.")
        start, end = self.anneal
        if end < self.frames:
            raise ImrlError(f"frames after anneal_end ({end}) would learn nothing, at a rate of 0.")
        if start >= end:
            raise ImrlError(f"anneal_start ({start}) must come before anneal_end ({end}).")

    def replace(self, **changes: Any) -> "Config":
        """A checked copy, with the settings that were given here and `changes` on top."""
        return Config(**self.model_dump(exclude_unset=True) | changes)

    @property
    def anneal(self) -> tuple[int, int]:
        """The frames between which the learning rate falls to 0."""
        end = self.anneal_end or self.frames
        return end // 2 if self.anneal_start is None else self.anneal_start, end

    @property
    def free_end(self) -> int:
        """The frame by which free episodes have fallen to their last share."""
        return self.frames * 2 // 5 if self.free_frames is None else self.free_frames

    @property
    def schedules(self) -> dict[str, int]:
        """The settings that follow from the length unless they are given, as they come out."""
        start, end = self.anneal
        return {"anneal_start": start, "anneal_end": end, "free_frames": self.free_end}

    def learning_rate(self, frames: int) -> float:
        """The learning rate after `frames` frames."""
        start, end = self.anneal
        return self.lr * min(1.0, max(0.0, (end - frames) / (end - start)))

    def extended(self, frames: int) -> "Config":
        """This run, made longer. An anneal that would end too soon stretches with it."""
        start, end = self.anneal
        frames = whole("frames", frames, most=10**12)
        if frames < self.frames:
            raise ImrlError(f"frames can only grow: this run has {self.frames}, not {frames}.")
        if frames > end:
            start, end = start * frames // end, frames
        return self.replace(
            frames=frames, anneal_start=start, anneal_end=end, free_frames=self.free_end
        )


def unused_by(settings: Mapping[str, Any]) -> set[str]:
    """The settings that change nothing in a run with this `setup`, and any `budget`."""
    setup = settings["setup"]
    unused = {*PAYMENTS, "free_frames"} if setup in BASELINES else set()
    unused |= {"budget"} if setup in ("standard", "complete") else set()
    at_its_rate = setup == "random" and settings.get("budget") is None
    return unused | ({"inquiry_rate"} if setup in SETUPS and not at_its_rate else set())


def env_name(env: Any) -> str:
    """How a run's folder names its environment: as it is imported, or else `<Label>`."""
    if isinstance(env, str):
        return env
    name = getattr(env, "__qualname__", None)
    if name and "<" not in name and not inspect.ismethod(env):
        return f"{env.__module__}:{name}"
    source = inspect.getattr_static(env, "source", env)
    if inspect.isclass(source) or inspect.isfunction(source):
        source = source.__name__.strip("<>")
    elif not isinstance(source, str):
        # A TorchRL batch that has not started would start, or fail, at any attribute that it lacks.
        spec = None if getattr(source, "is_closed", False) else getattr(source, "spec", None)
        name = getattr(spec, "id", None)
        source = name if isinstance(name, str) else type(source).__name__
    return f"<{source}>"


def is_unnamed(env: str) -> bool:
    """Whether `env` is the label of an object, which a folder cannot build again."""
    return env.startswith("<")


def is_lost(name: str) -> bool:
    """Whether another process could not import what `env_name` called `name`."""
    return is_unnamed(name) or name.startswith("__main__:")


def number(
    name: str, value: Any, *, least: float = 0, above: float | None = None, most: float = math.inf
) -> Any:
    """`value`, if it is a finite number in its range. That starts at 0 by default."""
    real = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (real and least <= value <= most and (above is None or value > above)):
        start = f"of {least:g} or more" if above is None else f"over {above:g}"
        end = f", up to {most:,}" if most < math.inf else ""
        raise ImrlError(f"{name} cannot be {value!r}: it must be a finite number {start}{end}.")
    return value


def whole(name: str, value: Any, *, least: int = 1, most: float = math.inf) -> int:
    """`value` as an integer, if it is a whole number in its range."""
    if number(name, value, least=least, most=most) % 1:
        raise ImrlError(f"{name} cannot be {value!r}: it must be a whole number.")
    return int(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> Any:
    """`value`, if it is among `choices`."""
    if value not in choices:
        raise ImrlError(f"{name} cannot be {value!r}: it must be one of {', '.join(choices)}.")
    return value


def _explain(error: Any) -> str:
    name = error["loc"][0]
    if error["type"] == "extra_forbidden":
        return f"unknown setting {name!r}.{suggestion(name, Config.model_fields)}"
    return f"{name} cannot be {error['input']!r}: {error['msg'].replace('Input', 'it', 1)}."


DEFAULTS = Config()
