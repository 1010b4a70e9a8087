"""The agent that a user deploys: in a plain loop, against the policy, and given bad input."""

import dataclasses
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor, wait
from copy import deepcopy
from functools import partial

import numpy as np
import own_tasks
import pytest
import torch
from games import MLP, Guess
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from own_tasks import Coin, Plain, variant
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import ExplorationType, set_exploration_type

import imrl
from imrl import Agent, ImrlError
from imrl.envs import blank_env
from imrl.modules.base import leaves
from imrl.tasks import Doors, Maintenance, Tracking, diagnosis
from imrl.training.stage import Stage

BRIEF = {"num_envs": 4, "steps": 8, "frames": 32, "final_episodes": 4, "eval_episodes": 4}

Masked = variant(
    action_space=Discrete(4),
    info=lambda self: {"action_mask": np.int8([0, self.t % 2, 1 - self.t % 2, 1])},
)
Parts = variant(
    observation_space=Dict(observation=Dict(time=Box(0, 9), odd=Discrete(2)), state=Box(0, 1)),
    action_space=MultiDiscrete([2, 3], start=[1, 5]),
    show=lambda self: {
        "observation": {"time": np.float32([self.t]), "odd": self.t % 2},
        "state": np.float32([self.bit]),
    },
)


@pytest.fixture
def brief(tmp_path_factory):
    return lambda env, **settings: imrl.train(
        env=env, out=tmp_path_factory.mktemp("run"), **BRIEF | settings
    )


@pytest.fixture(scope="module")
def doors(tmp_path_factory):
    settings = {"frames": 120_000, "steps": 16, "lr": 3e-3, "final_episodes": 200}
    return imrl.train(env=Doors, **settings, eval_episodes=2, out=tmp_path_factory.mktemp("doors"))


def without_environment(run):
    return dataclasses.replace(run, env=blank_env(run.env.describe()))


def with_gate(run, gate):
    chain = [gate if isinstance(each, imrl.InquiryGate) else each for each in leaves(run.policy)]
    return dataclasses.replace(run, policy=TensorDictSequential(*chain))


def buys(agent, observation, reading=0):
    reads = []
    agent.act(observation, lambda: reads.append(1) or reading)
    return bool(reads)


@pytest.mark.parametrize("price", [0.02, 0.14, 0.56, 2])
def test_one_run_nets_near_the_best_at_every_price_in_a_plain_loop_as_in_evaluation(doors, price):
    agent, env, reads, nets = Agent(without_environment(doors), price, greedy=True), Doors(), [], []
    for env.state in range(10):
        action = agent.act(env.observe()["observation"], lambda: reads.append(1) or env.state)
        nets.append(env.move(action)[0])
    net = np.mean(nets) - price * len(reads) / 10
    assert net == pytest.approx(Doors.best(price), abs=0.025)
    found = imrl.evaluate(doors, price=price, greedy=True, episodes=2000)
    assert [found["net_return"], found["eq"]] == pytest.approx([net, len(reads) / 10], abs=0.04)


def test_worth_is_near_half_the_stake_and_is_where_it_stops_buying(doors):
    worths = [*map(Agent(doors).worth, range(5))]
    assert worths == sorted(worths) == pytest.approx(Doors.stakes / 2, rel=0.6)  # of a short run
    for at in (0, 2, 4):
        assert buys(Agent(doors, price=0.99 * worths[at]), at)
        assert not buys(Agent(doors, price=1.01 * worths[at]), at)


def test_with_no_ceiling_the_price_is_higher_where_information_is_worth_more(doors):
    with torch.no_grad(), imrl.execution_mode():
        step = doors.policy(imrl.make_env(Doors, 100, 0).reset())
    prices = torch.stack([step["price"][step["observation"] == at].mean() for at in (0, 2, 4)])
    assert (prices.diff() > 0).all() and 0.2 * 0.8 < prices[-1] < 0.8


def test_a_fee_comes_off_the_worth(doors):
    policy = TensorDictSequential(imrl.ChannelFee(0.2), *leaves(doors.policy))
    taxed = Agent(dataclasses.replace(doors, policy=policy), price=0.1)
    assert taxed.worth(4) == pytest.approx(Agent(doors).worth(4) - 0.2, abs=0.005)
    assert taxed.worth(0) == 0


def raw(view):
    """One environment's entry, as its view gave it."""
    if isinstance(view, TensorDictBase):
        return {name: raw(part) for name, part in view.items()}
    return view[0].numpy()


EACH_KIND_OF_ACTION = [
    (Tracking, {"keep_message": True}),
    (Parts, {"keep_message": True, "recurrent": True}),
    (Masked, {}),
]
CASES = [
    *EACH_KIND_OF_ACTION,
    (Maintenance, {"keep_message": True, "channel_cost": 1.0}),
    (diagnosis, {"keep_message": True}),
    (Plain, {"setup": "standard", "critic_input": "observation", "recurrent": True}),
    (Plain, {"setup": "complete"}),
    (Plain, {"setup": "random"}),
    (Plain, {"setup": "rare=own_setups:rarely"}),
    (imrl.Task(Plain, explorers={"blind": "observation", "knows": "state"}), {}),
    (own_tasks.relay_team, {}),
    ("MiniGrid-Dynamic-Obstacles-Random-5x5-v0", {"keep_message": True}),
    ("MiniGrid-Dynamic-Obstacles-Random-5x5-v0", {"preset": "paper"}),
]


@pytest.mark.parametrize(
    ("source", "settings", "kind"),
    [(*each, "traced") for each in CASES]
    + [(*each, kind) for each in EACH_KIND_OF_ACTION for kind in ("eager", "greedy")],
)
@pytest.mark.usefixtures("brisk")
def test_it_buys_and_acts_as_the_policy_does(source, settings, kind, runs, monkeypatch):
    run, greedy = runs(source, settings), kind == "greedy"
    if kind == "eager":
        monkeypatch.setattr("imrl.training.agent.is_traceable", lambda policy: False)
    env = imrl.make_env(run.env, 1, 0).carry(run.policy)
    agent, step, first = Agent(run, price=0.02, greedy=greedy), env.reset(), env.sets[0]
    player = Stage(run, run.policy, env, env.sets, 1, 0, False).player(
        {keys.price: partial(torch.full_like, fill_value=0.02) for keys in env.sets}
    )
    mode = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
    for seed in range(20):
        asked = set()

        def read(keys, step=step, asked=asked):
            asked.add(keys.explorer)
            if source is Maintenance:
                return step["state"].item()
            return raw(step[keys.message if keys.message in step else keys.state])

        torch.manual_seed(seed)
        action = agent.act(
            raw(step[first.observation]),
            {keys.explorer: partial(read, keys) for keys in env.sets},
            raw(step[first.mask]) if first.mask in step else None,
        )
        torch.manual_seed(seed)
        with torch.no_grad(), imrl.execution_mode(), set_exploration_type(mode):
            step = player(step)
        assert asked == {k.explorer for k in env.sets if step.get(k.inquiry, torch.zeros(1)).any()}
        np.testing.assert_allclose(action, env.to_gymnasium(step[first.action]), atol=1e-4)
        taken, step = env.step_and_maybe_reset(step)
        if taken["next", "done"]:
            agent.reset()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Runs with random weights, large enough that every input moves the gate and the action."""
    made = {}

    def run(source, settings):
        if (name := repr((id(source), settings))) not in made:
            made[name] = imrl.train(
                env=source, out=tmp_path_factory.mktemp("r"), **BRIEF, **settings
            )
            torch.manual_seed(1)
            for weight in made[name].policy.parameters():
                weight.data += 0.15 * torch.randn_like(weight)
        return made[name]

    return run


@pytest.mark.parametrize("task", [Coin, Parts, Tracking])
def test_it_takes_and_gives_gymnasiums_own_types(task, brief):
    agent, env = Agent(brief(task, setup="complete")), task()
    seen, _ = env.reset(seed=0)
    assert env.action_space.contains(agent.act(seen["observation"], lambda: seen["state"]))


def test_it_takes_no_illegal_action_and_needs_a_mask_with_a_legal_one(brief):
    agent, time = Agent(brief(Masked)), np.float32([0])
    act = partial(agent.act, time, lambda: np.float32([1]))
    assert {act(mask=[0, 1, 0, 1]) for _ in range(100)} == {1, 3}
    for mask, cause in ((None, "has an action mask"), ([0] * 4, "no legal"), ([1], "shape")):
        with pytest.raises(ImrlError, match=cause):
            act(mask=mask)


def test_a_look_is_worth_nothing_where_only_the_mask_shows_a_forced_move(tmp_path, short_frontier):
    class Forced(Plain):
        """Every other step has one legal action, which pays the mean of a guess."""

        action_space, steps = Discrete(3), 2

        def show(self):
            return super().show() | {"observation": np.float32([0])}

        def info(self):
            return {"action_mask": np.int8([1 - self.t % 2, 1 - self.t % 2, self.t % 2])}

        def pay(self, action):
            return 0.5 if action == 2 else super().pay(action)

    size = {"steps": 4, "lr": 8e-3, "frames": 12_288, "final_episodes": 100}
    run = imrl.train(env=Forced, **size, fixed_price=0.25, out=tmp_path)
    assert run.summary["inquiries"] == 1 and run.summary["return"] > 1.45
    assert run.agent().worth([0], [0, 0, 1]) < 0.25 < run.agent().worth([0], [1, 1, 0])


def test_a_run_that_reads_a_mask_is_refused_a_task_without_one(brief, brisk):
    with pytest.raises(ImrlError, match="its 'action_mask' is missing"):
        imrl.evaluate(brief(Masked), imrl.Task(Masked, mask=False), episodes=2)
    assert imrl.evaluate(brief(imrl.Task(Masked, mask=False)), Masked, episodes=2)["episodes"] == 2


@pytest.mark.parametrize("key", ["action_mask", "legal", ("rules", "legal")])
def test_a_network_reads_a_mask_of_any_size_and_name_at_a_length_of_one(key):
    mask, read = torch.arange(400) < torch.tensor([[1], [400]]), []
    step = TensorDict({"observation": torch.zeros(2, 1), key: mask}, batch_size=2)
    critic = imrl.MosaicCritic(MLP(401, 1), context=[key], keys=imrl.Keys(mask=key))
    critic.nets[0].register_forward_pre_hook(lambda _, given: read.extend(given[1]))
    critic(step)
    assert [each.max().item() for each in read] == pytest.approx([1, 0.05])


def test_a_dict_observation_may_hold_the_mask(brief):
    agent = Agent(brief(imrl.Task(Masked, observation=["observation"])))
    seen = {"observation": np.float32([0]), "action_mask": [0, 0, 1, 0]}
    assert {agent.act(seen, lambda: np.float32([1])) for _ in range(30)} == {2}


def test_bad_input_is_refused_by_name_and_like_worth_changes_nothing(runs):
    run = runs(Tracking, {"keep_message": True})
    troubled, calm = (Agent(run, price=1e-9, greedy=True) for _ in range(2))
    for reading in np.float32([[0.3], [-1], [2]]):
        for arguments, cause in (
            (([0, 0], lambda: 0.0), "'observation' has the shape"),
            ((np.nan, lambda: 0.0), "'observation' holds a number that is not finite"),
            ((0, lambda: [1.0, 2.0]), "'message' has the shape"),
            ((0, lambda: np.inf), "'message' holds a number that is not finite"),
            ((0, reading), "read must be a function"),
            ((0, lambda: 0.0, [1]), "without an action mask"),
        ):
            with pytest.raises(ImrlError, match=cause):
                troubled.act(*arguments)
        troubled.worth(0)
        assert troubled.act(0, reading.copy) == calm.act(0, reading.copy)
        assert troubled.worth(0) == calm.worth(0) != Agent(run, price=1e-9).worth(0)


def test_it_leaves_the_policy_the_generators_and_the_modes_alone(doors):
    weights = {name: each.clone() for name, each in doors.policy.state_dict().items()}
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    Agent(doors, budget=0.5).worth(2)
    buys(Agent(doors, greedy=True), 2)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert all(torch.equal(each, weights[name]) for name, each in doors.policy.state_dict().items())
    assert all(each.requires_grad for each in doors.policy.parameters())
    assert torch.is_grad_enabled() and not imrl.executing()


@pytest.mark.parametrize("copy", [deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))])
def test_a_copy_goes_on_from_the_same_memory_and_has_its_own(runs, copy):
    agent = Agent(runs(Tracking, {"keep_message": True}), price=1e-9, greedy=True)
    blank = agent.worth(0)
    agent.act(0, lambda: 2.0)
    twin = copy(agent)
    assert twin.worth(0) == agent.worth(0) != blank and twin.price == 1e-9
    assert twin.act(0, lambda: -1.0) == agent.act(0, lambda: -1.0)
    twin.reset()
    assert twin.worth(0) == blank != agent.worth(0)


def test_threads_make_and_use_agents_without_disturbing_each_other(doors):
    def worths(_):
        agent = Agent(doors, greedy=True)
        return [agent.worth(at) for at in range(5)]

    with ThreadPoolExecutor(2) as pool:
        futures, drawn = [pool.submit(worths, at) for at in range(2)], []
        while wait(futures, 0.001).not_done:
            drawn.append(np.random.random())
    assert futures[0].result() == futures[1].result() and not imrl.executing()
    assert len(set(drawn)) == len(drawn) > 10


def test_the_default_price_is_the_runs_own(doors, brief):
    assert Agent(brief(Doors, fixed_price=40)).price == 40
    assert Agent(doors).price == pytest.approx(doors.summary["paid"] / doors.summary["inquiries"])
    asked = Agent(dataclasses.replace(doors, summary=None)).price
    assert 0.3 < asked / Agent(doors).price < 10
    budgeted = brief(Doors, budget=0.5)
    assert Agent(without_environment(budgeted)).price == budgeted.summary["price"]


@pytest.mark.parametrize("opened", [lambda run: run, without_environment])
def test_a_budget_is_kept_with_or_without_an_environment(doors, opened):
    agent = Agent(opened(doors), budget=0.5)
    assert [buys(agent, at) for at in range(5)] in ([0, 0, 0, 1, 1], [0, 0, 0, 0, 1])


@pytest.mark.parametrize(("budget", "price", "warned"), [(0.5, 2, True), (0.11, 2, False)])
def test_a_coarse_frontier_that_wastes_a_budget_says_so(doors, budget, price, warned, caplog):
    summary = {"frontier": [{"price": 1, "eq": 0.6}, {"price": 2, "eq": 0.1}]}
    run = dataclasses.replace(without_environment(doors), summary=summary)
    assert Agent(run, budget=budget).price == price
    assert ("spends only 0.1 of" in caplog.text) == warned


@pytest.mark.filterwarnings("ignore:PettingZoo")
def test_a_learner_that_has_finished_causes_no_read(runs):
    run, reads = runs(own_tasks.relay_team, {}), []
    observation, inquiry = run.env.sets[0].observation, run.env.sets[0].inquiry
    agent = Agent(with_gate(run, TensorDictModule(torch.clone, [observation], [inquiry])))
    act = partial(agent.act, np.float32([[1], [0], [0]]), lambda: reads.append(1) or np.ones(3))
    for active, count in [([False, True, True], 0), ([True, False, True], 1), (None, 2)]:
        act(active=active)
        assert len(reads) == count
    with pytest.raises(ImrlError, match="for each learner"):
        act(active=[True])


def test_a_learner_that_sits_out_keeps_no_message_that_another_bought(brief, brisk):
    team = imrl.Task(
        lambda num_envs: Guess((1.0,), num_envs, learners=3),
        group="agents",
        message=("agents", "observation"),
    )
    run = brief(team, keep_message=True, setup="complete")
    agent = Agent(run)
    agent.act(np.zeros((3, 1)), lambda: np.ones((3, 1)), active=[True, False, True])
    assert agent._memory[run.env.sets[0].kept][0].any(-1).tolist() == [True, False, True]


def test_gates_that_reuse_a_key_keep_their_own_worths(runs):
    run, parts = runs(diagnosis, {"keep_message": True}), []
    for worth, keys in enumerate(run.env.sets, start=1):
        first = partial(torch.full_like, fill_value=worth)
        parts.append(TensorDictModule(first, ["observation"], ["hidden"]))
        buys = TensorDictModule(
            lambda *pair: torch.gt(*pair) * 1.0, ["hidden", keys.price], [keys.inquiry]
        )
        parts.append(buys)
    policy = imrl.make_policy(run.config, run.env, gate=TensorDictSequential(*parts))
    found = Agent(dataclasses.replace(run, policy=policy)).worth([10.0])
    assert [*found.values()] == pytest.approx([1, 2, 3], rel=0.01)


def test_several_sensors_go_by_name(runs):
    run = runs(diagnosis, {"keep_message": True})
    agent = Agent(run, price={"scan": 7})
    assert agent.price == {"swab": 5, "scan": 7, "pulse": 2}
    assert agent.worth(50.0).keys() == agent.price.keys()
    with pytest.raises(ImrlError, match=r"each of \['swab', 'scan', 'pulse'\]"):
        agent.act(50.0, {"swab": lambda: 1.0})
    with pytest.raises(ImrlError, match="Did you mean 'scan'"):
        Agent(run, price={"scam": 1})


def test_terms_that_cannot_be_met_are_refused_and_a_far_price_is_noted(doors, caplog):
    for terms in ({"price": -1}, {"price": np.nan}, {"price": 1, "budget": 0.5}, {"budget": 0}):
        with pytest.raises(ImrlError, match=r"price|budget"):
            Agent(without_environment(doors), **terms)
    with pytest.raises(ImrlError, match="no price that keeps a budget"):
        Agent(dataclasses.replace(without_environment(doors), summary=None), budget=0.5)
    with caplog.at_level(logging.WARNING, "imrl"):
        assert not buys(Agent(doors, price=1e6), 4)
    assert "outside the trained range" in caplog.text


def test_a_gate_of_the_users_own_may_branch_and_has_a_worth(doors):
    def gate(stake, price):
        return torch.ones_like(price) if price < stake / 10 else torch.zeros_like(price)

    run = with_gate(doors, TensorDictModule(gate, ["observation", "price"], ["inquiry"]))
    agent = Agent(run, price=0.25)
    assert [buys(agent, at) for at in range(5)] == [0, 0, 0, 1, 1]
    assert [agent.worth(at) for at in range(5)] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4], rel=0.002)


def test_a_learner_that_needs_the_state_for_free_is_refused(doors):
    peeking = TensorDictModule(lambda state: (state[:, None] % 2).float(), ["state"], ["inquiry"])
    with pytest.raises(ImrlError, match="must decide before"):
        Agent(with_gate(doors, peeking))
    cheat = TensorDictModule(lambda state: state % 2, ["state"], ["action"])
    with pytest.raises(ImrlError, match="acts on 'state'"):
        Agent(dataclasses.replace(doors, policy=TensorDictSequential(cheat)))


@pytest.mark.parametrize("setup", ["standard", "complete"])
def test_a_baseline_has_no_worth(setup, brief):
    with pytest.raises(ImrlError, match="no gate that reads a price"):
        Agent(brief(Doors, setup=setup)).worth(0)


def test_a_run_that_was_trained_on_an_object_gives_its_agent_without_one(brief):
    run = brief(Coin(stake=2.0), keep_message=True)
    with pytest.raises(ImrlError, match="trained on the object"):
        imrl.evaluate(opened := imrl.load(run.folder))
    assert opened.agent().worth(1) == run.agent().worth(1)
    assert opened.agent(budget=0.5, greedy=True).act(1, lambda: [1.0]) in (5, 6)
