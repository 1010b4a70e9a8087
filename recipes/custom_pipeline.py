"""Learn MemoryS11 with your own network, a stock Collector and your own optimiser loop.

python recipes/custom_pipeline.py [FRAMES]
"""

import sys

import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import Compose

import imrl

TASK, FRAMES = "MiniGrid-MemoryS11-v0", int(sys.argv[1]) if len(sys.argv) > 1 else 400_000
torch.manual_seed(0)
torch.set_num_threads(1)
env = imrl.make_env(TASK, num_envs=128, seed=0)


class Net(nn.Module):
    """Any module will do. This one reads a grid, and `extra` more numbers."""

    def __init__(self, key, outputs, extra=0):
        super().__init__()
        shape = env.observation_spec[key].shape[1:]
        self.grid = imrl.nn.GridEncoder(shape, env.objects, 64, centred=key == "state")
        self.head = nn.Sequential(nn.Linear(64 + extra, 64), nn.ReLU(), nn.Linear(64, outputs))

    def forward(self, grid, *extra):
        return self.head(torch.cat([self.grid(grid).relu(), *extra], -1))


policy = TensorDictSequential(
    imrl.InformationValue(Net("state", 1)),
    imrl.PriceSpread(free_frames=FRAMES * 2 // 5),
    imrl.InquiryGate(Net("observation", 1, extra=1)),  # also reads the price's level
    imrl.ExplorerMessage(Net("state", 8)),
    # It reads the message, the inquiry and the level.
    imrl.MosaicActor(Net("observation", 7, extra=10), env.action_spec, context=["price_level"]),
)
critic = imrl.MosaicCritic(
    Net("state", 1, extra=1), Net("state", 1), learner_key="state", context=["price_level"]
)
loss, log = imrl.MosaicPPOLoss(policy, critic), imrl.MetricLog()
# Without AMSGrad, Adam's steps grow as the gradients vanish, until a solved task is lost.
optimiser = torch.optim.Adam(loss.parameters(), 1.5e-3, eps=1e-5, amsgrad=True, fused=True)
collector = Collector(
    env.carry(policy),  # so that a price lasts an episode
    policy,
    frames_per_batch=4096,
    total_frames=FRAMES // 4096 * 4096,
    postproc=Compose(imrl.InformationMarket(), imrl.InformationMetrics()),
    auto_register_policy_transforms=False,
)
for count, batch in enumerate(collector, start=1):
    log.add(batch)
    frames = loss.value_estimator(batch).select(*loss.in_keys)
    for _ in range(3):
        for minibatch in imrl.minibatches(frames, 512):
            optimiser.zero_grad()
            terms = loss(minibatch)
            (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimiser.step()
    imrl.advance_schedules(policy, count * 4096, batch)
    if count % 20 == 0:
        print(count * 4096, log.row(), file=sys.stderr)

means = imrl.evaluate(policy, imrl.make_env(TASK, num_envs=250, seed=1), episodes=500)
print(means)
