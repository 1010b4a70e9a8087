"""Each kind of action: its distribution, its bounds and its mask."""

import math

import numpy as np
import own_tasks
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Normal
from torchrl.data import Bounded, Categorical, MultiCategorical, Unbounded
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import ProbabilisticActor, TanhNormal

import imrl

COUNT, LARGEST = 20_000, torch.finfo().max


def acted(spec, outputs, mask=None):
    """An actor whose network gives `outputs`, and many of its steps."""
    actor = imrl.MosaicActor(nn.Identity(), spec, informed=False)
    step = TensorDict(observation=torch.as_tensor(outputs))
    step.update({} if mask is None else {"action_mask": torch.tensor(mask).bool()})
    return actor, actor(step.expand(COUNT).clone())


def assert_shares(choices, expected):
    shares = choices.bincount(minlength=len(expected)) / COUNT
    assert shares.tolist() == pytest.approx(expected, abs=0.012)
    assert (shares == 0).tolist() == [each == 0 for each in expected]


def test_choices_follow_the_logits_and_skip_masked_actions():
    chances = torch.tensor([0.0, 0.1, 0.6, 0.3, 0.0])
    actor, step = acted(Categorical(5), torch.tensor([9, 1, 6, 3, 0]).log(), [0, 1, 1, 1, 1])
    assert_shares(step["action"], chances.tolist())
    torch.testing.assert_close(step["action_log_prob"], chances[step["action"]].log())
    torch.testing.assert_close(actor.get_dist(step).probs[0], chances)


def test_several_choices_each_have_their_own_logits_and_mask():
    logits = torch.tensor([1, 3, 5, 1, 1]).log()
    actor, step = acted(MultiCategorical([2, 3]), logits, [1, 1, 0, 1, 1])
    first, second = step["action"].unbind(-1)
    assert_shares(first, [0.25, 0.75])
    assert_shares(second, [0, 0.5, 0.5])
    torch.testing.assert_close(step["action_log_prob"], ((1 + 2 * first) / 8).log())
    entropy = math.log(2) - 0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    assert actor.get_dist(step).entropy()[0].item() == pytest.approx(entropy)


def test_unbounded_actions_have_their_mean_deviation_and_density():
    expected = Normal(torch.tensor([1.0, -3.0]), torch.tensor([-1.0, 2.0]).exp())
    actor, step = acted(Unbounded(2), [1.0, -3.0, -1.0, 9.0])  # 9 is held at 2
    deviation, mean = torch.std_mean((step["action"] - expected.mean) / expected.stddev, 0)
    assert mean.abs().max() < 0.03 and (deviation - 1).abs().max() < 0.03
    for ours in (step["action_log_prob"], actor.get_dist(step).log_prob(step["action"])):
        torch.testing.assert_close(ours, expected.log_prob(step["action"]).sum(-1))


def test_bounded_actions_fill_their_range_with_the_density_of_torchrls_tanh_normal():
    low, high = torch.tensor([0.0, -5]), torch.tensor([1.0, -3])
    actor, step = acted(Bounded(low, high).expand(9, 2), [0.3, -0.2, 0.0, 0.0])
    torch.testing.assert_close(step["action"].aminmax(dim=0)[:], (low, high), atol=0.01, rtol=0)
    theirs = TanhNormal(torch.tensor([0.3, -0.2]), torch.ones(2), low=low, high=high)
    densities = (each.log_prob(step["action"][:99]) for each in (actor.get_dist(step[:99]), theirs))
    torch.testing.assert_close(*densities, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("low", "high"),
    [(2, 3), (0, math.inf), (-math.inf, 4), (-LARGEST, LARGEST), (1, LARGEST), (-LARGEST, -1)],
)
def test_each_dimension_keeps_its_own_bounds_and_its_density_fits_its_draws(low, high):
    spec = Bounded(torch.tensor([low, -math.inf]), torch.tensor([high, math.inf]))
    action = acted(spec, [0.2, 0, -0.5, 0])[1]["action"]
    assert low < action[:, 0].min() and action[:, 0].max() < high and action[:, 1].abs().max() < 10
    lone = (low > -LARGEST) != (high < LARGEST)  # the distance from such a bound is log-normal
    assert action[:, 0].abs().max() < (30 if lone else 10)
    assert action[:, 1].min() < -3 and action[:, 1].max() > 3

    actor, step = acted(spec[:1], [0.2, -0.5])
    grid = torch.linspace(*step["action"].quantile(torch.tensor([0.1, 0.7])), COUNT)
    density = actor.get_dist(step).log_prob(grid[:, None]).exp()
    assert torch.trapezoid(density, grid).item() == pytest.approx(0.6, abs=0.015)


def test_the_likeliest_action_is_legal_and_in_bounds():
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        several = acted(MultiCategorical([2, 3]), [1.0, 0, 9, 1, 2], [1, 1, 0, 1, 1])[1]
        real = acted(Bounded(0, 4, (1,)), [0.5, 0])[1]
    assert several["action"].unique(dim=0).tolist() == [[0, 2]]
    assert real["action"].unique().item() == pytest.approx(2 + 2 * math.tanh(0.5))


def masked(space, size):
    """The first action of each choice is never legal, and one more depends on the time."""

    def legal(self):
        return np.isin(np.arange(size) % 4, [0, 1 + self.t % 3], invert=True)

    def pay(self, action):
        assert legal(self).reshape(-1, 4)[np.arange(size // 4), action].all()
        return float(np.sum(action))

    return own_tasks.variant(
        action_space=space,
        observation_space=spaces.Dict(
            {**own_tasks.Plain.observation_space, "action_mask": spaces.MultiBinary(size)}
        ),
        show=lambda self: own_tasks.Plain.show(self) | {"action_mask": np.int8(legal(self))},
        pay=pay,
    )


@pytest.mark.parametrize(
    "source", [masked(spaces.Discrete(4), 4), masked(spaces.MultiDiscrete([4, 4]), 8)]
)
def test_no_illegal_action_is_taken_and_ratios_start_at_one(source, tiny, tmp_path):
    settings = tiny | {"env": source, "frames": 256, "lr": 1e-12, "keep_message": True}
    rows = []
    run = imrl.train(**settings, out=tmp_path, callback=rows.append)
    assert rows[-1]["loss/kl_approx"] < 1e-7
    imrl.evaluate(run, greedy=True, episodes=4)  # the task itself refuses an illegal action


def test_an_actor_of_the_users_own_that_ignores_the_mask_is_refused(tiny, tmp_path):
    def careless(config, env):
        logits = TensorDictModule(nn.Linear(1, 2), ["observation"], ["logits"])
        kind = torch.distributions.Categorical
        return ProbabilisticActor(logits, ["logits"], distribution_class=kind, return_log_prob=True)

    task = imrl.Task(
        own_tasks.Plain, mask=lambda x: torch.tensor([0, 1]).expand(len(x["state"]), 2)
    )
    with pytest.raises(imrl.ImrlError, match="'action_mask' forbids"):
        imrl.train(**tiny | {"env": task}, setup=careless, out=tmp_path)
    assert not [*tmp_path.iterdir()]


def test_the_distance_from_a_lone_bound_is_learned_by_its_logarithm():
    spec = Bounded(torch.tensor([2, -math.inf, 0]), torch.tensor([math.inf, 2, math.inf]))
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        action = acted(spec, [math.log(100), -math.log(100), 500, 0, 0, 0])[1]["action"][0]
    assert action[:2].tolist() == pytest.approx([102, -98]) and action.isfinite().all()
