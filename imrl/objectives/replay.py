"""Going over a collected batch with the present weights, for any chain of TensorDict modules."""

from collections.abc import Collection

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase

from imrl.errors import ImrlError
from imrl.keys import Keys, read
from imrl.modules import Choice, MosaicModule
from imrl.modules.base import leaves
from imrl.nn.distributions import Score


def replayed_modules(
    policy: TensorDictModuleBase, decisions: Collection[NestedKey]
) -> list[TensorDictModuleBase]:
    """The modules of `policy` that gradients pass through, in order.

    A plain module is run again if it has weights to train or reads something recomputed. But if
    it writes one of the `decisions`, what it wrote at collection stands: it may have been random.
    """
    modules = []
    recomputed: set[NestedKey] = set()
    for module in leaves(policy):
        learns = any(parameter.requires_grad for parameter in module.parameters())
        if not learns and recomputed.isdisjoint(module.in_keys):
            continue
        samples = isinstance(module, MosaicModule | ProbabilisticTensorDictModule)
        if samples or not any(key in decisions for key in module.out_keys):
            modules.append(module)
            recomputed.update(module.out_keys)
    trained = {parameter for module in modules for parameter in module.parameters()}
    if any(each.requires_grad and each not in trained for each in policy.parameters()):
        raise ImrlError(
            "a module with weights writes a price, an inquiry or an action, but samples nothing, "
            "so it could never learn. Give its network to InformationValue, InquiryGate or "
            "MosaicActor, use a ProbabilisticActor, or freeze it."
        )
    return modules


def require_keys(policy: TensorDictModuleBase, sets: Collection[Keys]) -> None:
    """Refuse a policy whose price or gate the loss would mistake for something else."""
    known = {(each.price, each.inquiry, each.message) for each in sets}
    for module in leaves(policy):
        keys = getattr(module, "keys", None)
        if isinstance(keys, Keys) and (keys.price, keys.inquiry, keys.message) not in known:
            raise ImrlError(
                f"{type(module).__name__} has {keys}, which the loss does not. "
                "Give MosaicCritic the same Keys as the policy."
            )


def replay(module: TensorDictModuleBase, tensordict: TensorDictBase) -> Choice | None:
    """`MosaicModule.replay`, for TorchRL's stock modules too."""
    if isinstance(module, MosaicModule):
        return module.replay(tensordict)
    if not isinstance(module, ProbabilisticTensorDictModule):
        module(tensordict)
        return None
    key = module.dist_sample_keys[0]
    if not module.return_log_prob:
        raise ImrlError(f"the module that samples {key!r} needs return_log_prob=True.")
    distribution = module.get_dist(tensordict)
    log_prob = distribution.log_prob(read(tensordict, key))
    try:
        entropy = distribution.entropy()
    except NotImplementedError:  # TanhNormal has no closed form
        entropy = -distribution.log_prob(distribution.rsample())
    return Choice(key, Score.of(log_prob, entropy), read(tensordict, module.log_prob_key))
