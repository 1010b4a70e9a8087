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
env = imrl.make_env(TASK, num_envs=64, seed=0)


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
    imrl.InformationValue(Net("state", 1), warmup=150_000, ramp=50_000),
    imrl.InquiryGate(Net("observation", 1, extra=1)),  # also reads the price
    imrl.ExplorerMessage(Net("state", 8)),
    imrl.MosaicActor(Net("observation", 7, extra=9), env.action_spec),  # message and inquiry
)
loss = imrl.MosaicPPOLoss(policy, imrl.MosaicCritic(Net("observation", 1), Net("state", 1)))
optimiser, log = torch.optim.Adam(loss.parameters(), 1e-3, eps=1e-5, fused=True), imrl.MetricLog()
collector = Collector(
    env,
    policy,
    frames_per_batch=4096,
    total_frames=FRAMES // 4096 * 4096,
    postproc=Compose(imrl.InformationMarket(), imrl.InformationMetrics()),
    auto_register_policy_transforms=False,
)
for count, batch in enumerate(collector, start=1):
    log.add(batch)
    frames = loss.advantage(batch).select(*loss.in_keys)
    for _ in range(3):
        for minibatch in imrl.minibatches(frames, 512):
            optimiser.zero_grad()
            sum(
                term for name, term in loss(minibatch).items() if name.startswith("loss_")
            ).backward()
            nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimiser.step()
    imrl.advance_schedules(policy, count * 4096)
    if count % 20 == 0:
        print(count * 4096, log.row(), file=sys.stderr)

means = imrl.evaluate(policy, imrl.make_env(TASK, num_envs=250, seed=1), episodes=500)
print(means)
