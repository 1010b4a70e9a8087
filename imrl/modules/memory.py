"""The learner's memory, so that one purchase can serve many steps.

Each module reads its memory at a key, and writes it under `"next"`. The environment carries it to
the following step, and clears it when an episode ends.
"""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import expand_right
from torch import Tensor, nn
from torchrl.data import TensorSpec
from torchrl.envs import TensorDictPrimer

from imrl.errors import ImrlError
from imrl.keys import KEYS, Keys, beside, inquiry_of, key_sets, path_of, read, upcoming
from imrl.modules.actions import actions_of
from imrl.modules.actor import offers, received
from imrl.modules.base import UNCARRIED, MosaicModule, run_net
from imrl.modules.message import message_of

HALF_LIVES = (1, 4, 16)  # steps
LAST_ACTIONS = 4


def _where(condition: Tensor, chosen: Any, other: Any) -> Any:
    """Between two views, which may be dicts."""
    if isinstance(chosen, TensorDictBase):
        return chosen.apply(lambda *pair: _where(condition, *pair), other)
    return chosen.where(expand_right(condition, chosen.shape), other)


def _require_state_alone(source: TensorDictModuleBase, state: NestedKey) -> None:
    """The loss would give it any other entry as that is now, and not as it was when bought."""
    whole = path_of(state)
    if others := [key for key in source.in_keys if path_of(key)[: len(whole)] != whole]:
        raise ImrlError(
            f"source must make the message from {state!r} alone, but reads {others}. Put any "
            "trunk in it, with TensorDictSequential."
        )


class MessageMemory(MosaicModule):
    """Keeps `"message_kept"` `[*B, k + 3]`: the last message bought, then its age.

    The age is three traces that halve every 1, 4 and 16 steps. All is 0 before an episode's first
    purchase. Put it between the message and the actor, and give that key as `context` to the gate
    and the actor.

    Args:
        size: k, the numbers in a message.
        source, state_spec: what makes a learned message from the state, and the spec of one
            environment's state. The state of the last purchase is then kept too, out of the
            learner's sight, so that the message learns from every step that it serves.
        learners: `(N,)` for a group.
    """

    decay: Tensor

    def __init__(
        self,
        size: int,
        source: TensorDictModuleBase | None = None,
        state_spec: TensorSpec | None = None,
        *,
        learners: tuple[int, ...] = (),
        keys: Keys = KEYS,
    ) -> None:
        super().__init__()
        self.size, self.learners, self.keys = size, learners, keys
        self.source = None if state_spec is None else source
        decay = torch.cat([torch.ones(size), 0.5 ** (1 / torch.tensor(HALF_LIVES))])
        self.register_buffer("decay", decay, persistent=False)
        self.specs: dict[NestedKey, Any] = {keys.kept: len(decay)}
        self.state_key = beside(keys.kept, "state")
        if self.source is not None:
            _require_state_alone(self.source, keys.state)
            if learners and (isinstance(keys.state, str) or keys.state[0] != keys.group):
                raise ImrlError(
                    f"learners buy at different steps, so keeping a message needs {keys.state!r} "
                    "to be each learner's own. Use Task(..., shared_state=False)."
                )
            self.specs[self.state_key] = state_spec
        state = [] if self.source is None else [keys.state]
        self.in_keys = [keys.message, keys.inquiry, *state, *self.specs]
        self.out_keys = [upcoming(key) for key in self.specs]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return self.primer(self.specs, self.learners, self.keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.keys
        kept = read(tensordict, keys.kept, UNCARRIED)
        bought = inquiry_of(tensordict, keys, (*kept.shape[:-1], 1)) > 0
        fresh = nn.functional.pad(message_of(tensordict, keys), (0, len(HALF_LIVES)), value=1)
        tensordict.set(upcoming(keys.kept), torch.where(bought, fresh, kept) * self.decay)
        if self.source is not None:
            states = read(tensordict, keys.state), read(tensordict, self.state_key)
            tensordict.set(upcoming(self.state_key), _where(bought.squeeze(-1), *states))
        return tensordict

    def rescore(self, tensordict: TensorDictBase) -> None:
        if self.source is not None:
            keys = self.keys
            kept = read(tensordict, keys.kept)
            age, held = kept[..., self.size :], (kept != 0).any(-1)  # an age can fade to 0
            # The blanks before a first purchase would skew an encoder's running moments.
            state = _where(held, read(tensordict, self.state_key), read(tensordict, keys.state))
            message = self.source(tensordict.copy().set(keys.state, state)).get(keys.message)
            tensordict.set(keys.kept, torch.cat([message * held.unsqueeze(-1), age], -1))


class MessageSum(MosaicModule):
    """Keeps `"message_sum"` `[*B, size]`: a fading sum of the readings that were bought.

    So a learner can average a noisy sensor. It adds a quarter of each, and halves every 16 steps.
    It goes where a `MessageMemory` does, but no gradient passes through it to a learned message.

    Args:
        learners: `(N,)` for a group.
    """

    def __init__(self, size: int, *, learners: tuple[int, ...] = (), keys: Keys = KEYS) -> None:
        super().__init__()
        self.size, self.learners, self.keys = size, learners, keys
        self.key = beside(keys.message, "sum")
        self.in_keys, self.out_keys = [keys.message, keys.inquiry, self.key], [upcoming(self.key)]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return self.primer({self.key: self.size}, self.learners, self.keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        old = read(tensordict, self.key, UNCARRIED)
        bought = inquiry_of(tensordict, self.keys, (*old.shape[:-1], 1)) > 0
        new = old + message_of(tensordict, self.keys).where(bought, 0) / 4
        return tensordict.set(upcoming(self.key), new * 0.5 ** (1 / HALF_LIVES[-1]))


class ActionMemory(MosaicModule):
    """Keeps `"message_since"` `[*B, size]`: what the learner has done since its last purchase.

    That is a fading sum of those actions, then the last four of them. Put it after the actor, and
    give that key as `context` to the gate and the actor.

    Args:
        action_spec: the actor's.
        learners: `(N,)` for a group.
    """

    def __init__(
        self, action_spec: TensorSpec, *, learners: tuple[int, ...] = (), keys: Keys = KEYS
    ) -> None:
        super().__init__()
        self.learners, self.keys = learners, keys
        self.actions = actions_of(action_spec, keys.action)
        self.size = (1 + LAST_ACTIONS) * self.actions.code_size
        self.in_keys = [keys.action, keys.inquiry, keys.since]
        self.out_keys = [upcoming(keys.since)]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return self.primer({self.keys.since: self.size}, self.learners, self.keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys, size = self.keys, self.actions.code_size
        old = read(tensordict, keys.since, UNCARRIED)
        old = old * (inquiry_of(tensordict, keys, (*old.shape[:-1], 1)) == 0)
        code = self.actions.code(read(tensordict, keys.action)).to(old.dtype)
        total = (old[..., :size] * 0.5 ** (1 / HALF_LIVES[-1])).add(code, alpha=1 / LAST_ACTIONS)
        return tensordict.set(
            upcoming(keys.since), torch.cat([total, code, old[..., size:-size]], -1)
        )


class Recurrence(MosaicModule):
    """A GRU on what the learner has seen and received. It writes `"history"`.

    Put it between the message and the actor, and give the actor `"history"` as `context`. The gate
    comes before this step's message, so give it `"history_before"`. The loss then takes
    sequences, and `PPOUpdate` draws them.

    Args:
        net: maps `(observation, received)` to the GRU's input, `[*B, hidden]`.
        informed: `False` for a learner that receives nothing, which calls `net(observation)`.
        view: what `net` reads in place of the observation, such as a trunk's output.
        learners: `(N,)` for a group.
    """

    def __init__(
        self,
        net: nn.Module,
        hidden: int,
        *,
        informed: bool = True,
        view: NestedKey | None = None,
        learners: tuple[int, ...] = (),
        keys: Keys | Sequence[Keys] = KEYS,
    ) -> None:
        super().__init__()
        sets = key_sets(keys)
        self.net, self.hidden, self.learners = net, hidden, learners
        self.keys, self.sets = sets[0], sets if informed else ()
        self.view = view or self.keys.observation
        self.gru = nn.ParameterDict(nn.GRU(hidden, hidden).named_parameters())  # which can compile
        self.history, self.before = self.keys.own("history"), self.keys.own("history_before")
        self.in_keys = [self.view, *offers(self.sets), self.before]
        self.out_keys = [self.history, upcoming(self.before)]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        return self.primer({self.before: self.hidden}, self.learners, self.keys)

    def _cell(self, inputs: Tensor, before: Tensor) -> Tensor:
        """`nn.GRUCell`, less the product with its input, which `_read` takes for all steps."""
        sizes = [2 * self.hidden, self.hidden]
        own = nn.functional.linear(before, self.gru["weight_hh_l0"], self.gru["bias_hh_l0"])
        (gates, new), (own_gates, own_new) = inputs.split(sizes, -1), own.split(sizes, -1)
        reset, keep = (gates + own_gates).to(before.dtype).sigmoid().chunk(2, -1)
        new = (new + reset * own_new).tanh()
        return new + keep * (before - new)

    def _read(self, tensordict: TensorDictBase) -> tuple[Tensor, Tensor]:
        inputs = run_net(self.net, tensordict, self.view, received(tensordict, self.sets))
        product = nn.functional.linear(inputs, self.gru["weight_ih_l0"], self.gru["bias_ih_l0"])
        return product, read(tensordict, self.before, UNCARRIED).to(inputs.dtype)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        history = self._cell(*self._read(tensordict))
        return tensordict.set(self.history, history).set(upcoming(self.before), history)

    def rescore(self, tensordict: TensorDictBase) -> None:
        # `GRUModule` would ask the host where episodes begin, to cut the sequences there.
        time = tensordict.ndim - 1
        inputs, before = (each.movedim(time, 0) for each in self._read(tensordict))
        going_on = before.any(-1, keepdim=True).to(before.dtype)  # a reset leaves all zeros
        history, starts = [before[0]], []
        for step, kept in zip(inputs.unbind(), going_on.unbind(), strict=True):
            starts.append(history[-1] * kept)
            history.append(self._cell(step, starts[-1]))
        tensordict.set(self.history, torch.stack(history[1:], time))
        tensordict.set(self.before, torch.stack(starts, time))
