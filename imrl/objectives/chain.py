"""A policy as a loss sees it: which modules to run again, and what each one decides."""

from collections.abc import Sequence

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor

from imrl.errors import ImrlError
from imrl.keys import Keys, read
from imrl.modules import (
    Decision,
    InquiryGate,
    MessageMemory,
    MosaicModule,
    PriceSpread,
    Recurrence,
    SensorReading,
)
from imrl.modules.base import find, leaves

Messages = dict[NestedKey, Tensor]


class Chain:
    """The modules that gradients pass through, and the `Keys` of what they learn.

    A plain module is run again if it has weights to train or reads something recomputed. But if
    it writes a price, an inquiry or the action, what it wrote stands: it may have been random.
    """

    def __init__(self, policy: TensorDictModuleBase, sets: Sequence[Keys], action: NestedKey):
        self.modules: list[tuple[TensorDictModuleBase, NestedKey | None]] = []
        self.action, self.frozen, written = action, list[Tensor](), set[NestedKey]()
        known = {action, *(key for keys in sets for key in (keys.price, keys.inquiry))}
        for module in leaves(policy):
            learns, key = any(each.requires_grad for each in module.parameters()), decided(module)
            own = getattr(module, "keys", None)
            if isinstance(own, Keys) and not {own.price, own.inquiry} <= known:
                raise ImrlError(f"{type(module).__name__} has {own}. Give the loss the same Keys.")
            changes = learns or isinstance(module, SensorReading) or written & {*module.in_keys}
            if not changes and key != action:
                self.frozen += module.parameters()
                continue
            if key is not None and key not in known:
                raise ImrlError(
                    f"the policy samples {key!r}, and the loss cannot tell whose decision that is. "
                    "Name it as the price, the inquiry or the action in the loss's Keys."
                )
            if key or isinstance(module, MosaicModule) or known.isdisjoint(module.out_keys):
                self.modules.append((module, key))
                written.update(() if key else module.out_keys)
            elif learns:
                raise ImrlError(
                    "a module with weights writes a price, an inquiry or an action, but samples "
                    "nothing, so it could never learn. Give its network to InformationValue, "
                    "InquiryGate or MosaicActor, use a ProbabilisticActor, or freeze it."
                )
        # A gate only scores what it chose, so it can wait for the GRU whose memory it must train.
        self.memories = {each.before for each, _ in self.modules if isinstance(each, Recurrence)}
        self.modules.sort(key=lambda each: bool(each[1] and self.memories & {*each[0].in_keys}))
        self.deciders = {key: module for module, key in self.modules if key}
        if action not in self.deciders:
            raise ImrlError(f"no MosaicActor or ProbabilisticActor samples {action!r}.")
        self.prices = [keys for keys in sets if keys.price in self.deciders]
        stock = (self.deciders[keys.price] for keys in self.prices)
        if find(policy, PriceSpread) and not all(isinstance(each, MosaicModule) for each in stock):
            raise ImrlError(
                "PriceSpread overwrites the price, which is a ProbabilisticActor's only record of "
                "its sample. Give the price's network to InformationValue."
            )
        self.gates = [keys for keys in sets if keys.inquiry in self.deciders]
        self.relaxed = [
            each.keys for each, key in self.modules if isinstance(each, InquiryGate) and not key
        ]
        if {each.keys for each in find(policy, MessageMemory)} & {*self.relaxed}:
            raise ImrlError("MessageMemory needs the binary DRU: a relaxed gate always half buys.")
        self.messages = [keys for keys in sets if keys.message in written]

    def rescore(
        self, batch: TensorDictBase, *, detach: bool
    ) -> tuple[TensorDictBase, dict[NestedKey, Decision], Messages]:
        """`batch` under the present weights, its decisions, and its learned messages.

        With `detach`, no gradient reaches the messages from the decisions.
        """
        require_frozen(self.frozen, "the loss")
        now, decisions, messages = batch.copy(), {}, {}
        for module, key in self.modules:
            if (decision := _rescore(module, now)) is not None:
                decisions[key] = decision
            for sent in _sent_by(module, self.messages):
                messages[sent] = read(now, sent)
                now.set(sent, messages[sent].detach() if detach else messages[sent])
        for key in self.memories:  # a critic's gradient would outweigh the policy's
            now.set(key, read(batch, key))
        return now, decisions, messages

    def through(self, keys: Keys, now: TensorDictBase, messages: Messages) -> Decision:
        """The action's decision again, with gradients that reach one explorer's message alone."""
        changed = {keys.message, keys.kept} & messages.keys()
        again = now.detach().update({key: messages[key] for key in changed})
        for module, key in self.modules:
            if changed & {*module.in_keys} and not _sent_by(module, [keys]):
                frozen = TensorDict.from_module(module).detach()
                with frozen.to_module(module, preserve_module_state=False):
                    decision = _rescore(module, again)
                if decision is not None and key == self.action:
                    return decision
                changed |= {*module.out_keys}
        raise ImrlError(f"the actor does not read {keys.message!r}, so it could never learn.")


def require_frozen(weights: Sequence[Tensor], owner: str) -> None:
    """Refuse to pass over `weights` in silence, once they have been unfrozen."""
    if any(each.requires_grad for each in weights):
        raise ImrlError(
            f"weights that were frozen when {owner} was built have been unfrozen, and would not "
            f"learn. Build {owner} anew, or before they are frozen."
        )


def decided(module: TensorDictModuleBase) -> NestedKey | None:
    """The key that `module` samples, if it can learn by PPO."""
    if not isinstance(module, ProbabilisticTensorDictModule):
        return module.decides if isinstance(module, MosaicModule) else None
    key, *others = module.dist_sample_keys
    if others or not module.return_log_prob:
        raise ImrlError(f"{key!r} needs return_log_prob=True, and no CompositeDistribution.")
    return key


def _sent_by(module: TensorDictModuleBase, sets: Sequence[Keys]) -> list[NestedKey]:
    if isinstance(module, MessageMemory):
        return [keys.kept for keys in sets if keys.kept == module.keys.kept]
    return [keys.message for keys in sets if keys.message in module.out_keys]


def _rescore(module: TensorDictModuleBase, now: TensorDictBase) -> Decision | None:
    if isinstance(module, MosaicModule):
        return module.rescore(now)
    if isinstance(module, ProbabilisticTensorDictModule):
        collected = read(now, module.dist_sample_keys[0]), read(now, module.log_prob_key)
        return Decision(module.get_dist(now), *collected)
    module(now)
    return None
