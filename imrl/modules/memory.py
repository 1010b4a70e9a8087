"""The learner's memory, so that one purchase can serve many steps.

Each module reads its memory at a key, and writes it under `"next"`. The environment carries it to
the following step, and clears it when an episode ends.
"""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec, Unbounded
from torchrl.envs import TensorDictPrimer
from torchrl.modules import GRUModule, set_recurrent_mode

from imrl.errors import ImrlError
from imrl.keys import KEYS, Keys, beside, key_sets, read, upcoming
from imrl.modules.actor import offers, received
from imrl.modules.base import MosaicModule, second_input
from imrl.modules.message import ExplorerMessage

HALF_LIVES = (1, 4, 16)  # steps


def _primer(
    specs: dict[Any, TensorSpec], learners: tuple[int, ...], keys: Keys
) -> TensorDictPrimer:
    primers = Composite({} if keys.group is None else {keys.group: Composite(shape=learners)})
    return TensorDictPrimer(primers.update(specs), expand_specs=True)


class MessageMemory(MosaicModule):
    """Keeps `"message_kept"` `[*B, k + 3]`: the last message bought, then its age.

    The age is three traces that halve every 1, 4 and 16 steps. All is 0 before an episode's first
    purchase. Put it between the message and the actor, and give that key as `context` to the gate
    and the actor.

    Args:
        size: k, the numbers in a message.
        learners: `(N,)` for a group.
        source, state_spec: a learned message's module, and the spec of one environment's state.
            The state of the last purchase is then kept too, out of the learner's sight, so that
            the message learns from every step that it serves.
    """

    decay: Tensor

    def __init__(
        self,
        size: int,
        source: ExplorerMessage | None = None,
        state_spec: TensorSpec | None = None,
        *,
        learners: tuple[int, ...] = (),
        keys: Keys = KEYS,
    ) -> None:
        super().__init__()
        self.size, self.source, self.learners, self.keys = size, source, learners, keys
        decay = torch.cat([torch.ones(size), 0.5 ** (1 / torch.tensor(HALF_LIVES))])
        self.register_buffer("decay", decay, persistent=False)
        self.specs = {keys.kept: Unbounded((*learners, len(decay)))}
        self.state_key = beside(keys.kept, "state")
        if source is not None and state_spec is not None:
            if learners and (isinstance(keys.state, str) or keys.state[0] != keys.group):
                raise ImrlError(
                    f"learners buy at different steps, so keeping a message needs {keys.state!r} "
                    "to be each learner's own. Use Task(..., shared_state=False)."
                )
            self.specs[self.state_key] = state_spec
        state = [keys.state] if self.state_key in self.specs else []
        self.in_keys = [keys.message, keys.inquiry, *state, *self.specs]
        self.out_keys = [upcoming(key) for key in self.specs]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return _primer(self.specs, self.learners, self.keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.keys
        (kept,) = second_input(tensordict, [], [keys.kept])
        bought = read(tensordict, keys.inquiry) > 0
        fresh = nn.functional.pad(read(tensordict, keys.message), (0, len(HALF_LIVES)), value=1)
        tensordict.set(upcoming(keys.kept), torch.where(bought, fresh, kept) * self.decay)
        if self.state_key in self.specs:
            where, state = bought.squeeze(-1), read(tensordict, self.state_key).clone()
            state[where] = read(tensordict, keys.state)[where]
            tensordict.set(upcoming(self.state_key), state)
        return tensordict

    def replay(self, tensordict: TensorDictBase) -> None:
        if self.source is not None and self.state_key in self.specs:
            age = read(tensordict, self.keys.kept)[..., self.size :]
            held, state = age[..., -1] > 0, read(tensordict, self.state_key).clone()
            # The blanks before a first purchase would skew an encoder's running moments.
            state[~held] = read(tensordict, self.keys.state)[~held]
            message = self.source.of(state) * held.unsqueeze(-1)
            tensordict.set(self.keys.kept, torch.cat([message, age], -1))


class Recurrence(MosaicModule):
    """TorchRL's GRU on what the learner has seen and received. It writes `"history"`.

    Put it between the message and the actor, and give the actor `"history"` as `context`. The gate
    comes before this step's message, so give it `"history_before"`. The loss then takes
    sequences, and `PPOUpdate` draws them.

    Args:
        net: maps `(observation, received)` to the GRU's input, `[*B, hidden]`.
        informed: `False` for a learner that receives nothing, which calls `net(observation)`.
        learners: `(N,)` for a group.
    """

    def __init__(
        self,
        net: nn.Module,
        hidden: int,
        *,
        informed: bool = True,
        learners: tuple[int, ...] = (),
        keys: Keys | Sequence[Keys] = KEYS,
    ) -> None:
        super().__init__()
        sets = key_sets(keys)
        self.net, self.hidden, self.learners = net, hidden, learners
        self.keys, self.sets = sets[0], sets if informed else ()
        # In a list, so that a collector does not prime its inner keys.
        self.rnn = [GRUModule(hidden, hidden, in_key="input", out_key="output")]
        self.gru = self.rnn[0].gru
        self.history, self.before = self.keys.own("history"), self.keys.own("history_before")
        self.in_keys = [self.keys.observation, *offers(self.sets), self.before]
        self.out_keys = [self.history, upcoming(self.before)]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return _primer(
            {self.before: Unbounded((*self.learners, self.hidden))}, self.learners, self.keys
        )

    def _run(self, tensordict: TensorDictBase, *, along_time: bool) -> Tensor:
        second = second_input(tensordict, received(tensordict, self.sets), ())
        inputs = self.net(read(tensordict, self.keys.observation), *second)
        (before,) = second_input(tensordict, [], [self.before])
        time = tensordict.ndim - 1 if along_time else -2  # behind the learners of a group
        inputs, before = inputs.movedim(time, -2), before.movedim(time, -2)
        steps = {
            "input": inputs,
            "recurrent_state": before.unsqueeze(-2),
            "is_init": ~before.any(-1, keepdim=True),  # only a reset leaves all zeros
        }
        with set_recurrent_mode(along_time):
            return self.rnn[0](TensorDict(steps, inputs.shape[:-1]))["output"].movedim(-2, time)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        history = self._run(tensordict, along_time=False)
        return tensordict.set(self.history, history).set(upcoming(self.before), history)

    def replay(self, tensordict: TensorDictBase) -> None:
        tensordict.set(self.history, self._run(tensordict, along_time=True))
