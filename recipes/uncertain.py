"""A setup of your own: ask whenever the actor is unsure, as often as the budget allows.

cd recipes && imrl sweep --setups immarl uncertain=uncertain:setup --budget 0.1 0.25 --out study

A threshold cannot tell equal entropies apart, so it misses a budget where few observations differ.
"""

import torch
from tensordict.nn import TensorDictModuleBase, TensorDictSequential

import imrl


class AskWhenUncertain(TensorDictModuleBase):
    """Inquires where the actor, given no message, has an entropy above a threshold."""

    def __init__(self, actor, size, rate):
        super().__init__()
        self.get_dist = actor.get_dist  # a method, so that the policy lists the actor once
        self.size, self.rate = size, rate
        self.register_buffer("threshold", torch.tensor(float(actor.actions.inputs)).log())
        # An agent decides before it reads, so it refuses a gate that lists the message.
        self.in_keys = [key for key in actor.in_keys if key not in ("inquiry", "message")]
        self.out_keys = ["inquiry"]

    def forward(self, step):
        no = torch.zeros_like(step["price"])
        blank = no.expand(*step.shape, self.size)
        unaided = self.get_dist(step.copy().update({"inquiry": no, "message": blank}))
        if isinstance(unaided, torch.distributions.TransformedDistribution):  # real actions
            unaided = unaided.base_dist
        entropy = unaided.entropy().detach()
        if not imrl.executing() and entropy.numel() > 1:
            self.threshold.lerp_(entropy.quantile(1 - self.rate), 0.02)
        return step.set("inquiry", (entropy > self.threshold).float().unsqueeze(-1))


def setup(config, env):
    """`random`, whose messages are free, with its coin replaced."""
    if config.recurrent or env.learners or len(env.sets) > 1:
        raise imrl.ImrlError("this setup takes one learner with no GRU, and one explorer.")
    chain = list(imrl.make_policy(config.replace(setup="random"), env).module)
    actor = next(each for each in chain if isinstance(each, imrl.MosaicActor))
    given = env.observation_spec.get("message", None)
    size = config.message_size if given is None else given.shape[-1]
    gate = AskWhenUncertain(actor, size, config.budget or config.inquiry_rate)
    return TensorDictSequential(*(gate if isinstance(m, imrl.RandomGate) else m for m in chain))
