"""One run: what it writes, its evaluation, and its settings."""

import inspect
import json

import own_tasks
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

import imrl
from imrl import Config, ImrlError
from imrl.objectives.update import NonFiniteLoss
from imrl.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("short_frontier")
SUMMARY = {"return", "net_return", "paid", "inquiries", "eq", "voi", "voi_defined", "episodes"}
SUMMARY |= {"steps"}


@pytest.mark.parametrize(
    ("setup", "eq"), [("standard", 0), ("complete", 1), ("random", pytest.approx(0.2, abs=0.06))]
)
def test_baselines_inquire_at_their_rate_and_pay_nothing(tiny, tmp_path, setup, eq):
    tiny |= {"frames": 128, "final_episodes": 300}
    run = imrl.train(**tiny, setup=setup, inquiry_rate=0.2, out=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary == run.summary and summary.keys() == SUMMARY | {"frames", "frames_per_second"}
    assert (summary["eq"], summary["paid"], summary["voi"]) == (eq, 0, None)
    assert ("state" in run.policy.in_keys) == (setup != "standard")


def test_the_log_and_the_summary_of_a_run_at_a_fixed_price_charge_it_and_the_fee(tiny, tmp_path):
    rows, settings = [], tiny | {"fixed_price": 2**-9, "channel_cost": 2**-10, "free_frames": 0}
    run = imrl.train(**settings, out=tmp_path, callback=rows.append)
    logged = [row for row in rows if row.get("train/inquiries")]
    assert logged and {row["train/price"] for row in logged} == {2**-9}
    for row in logged:
        assert row["train/paid"] == pytest.approx(3 / 1024 * row["train/inquiries"])
    assert run.summary["paid"] == pytest.approx(3 / 1024 * run.summary["inquiries"])


def test_a_price_ceiling_holds_and_the_log_tells_how_often(tiny, tmp_path, brisk):
    rows, settings = [], tiny | {"price_ceiling": 1e-3, "price_scale": 1.0, "free_frames": 0}
    imrl.train(**settings, out=tmp_path, callback=rows.append)
    assert rows[-1]["train/price"] == pytest.approx(1e-3) and rows[-1]["train/at_ceiling"] == 1


def test_the_scales_follow_the_runs_discount(tiny, tmp_path):
    source = own_tasks.variant(steps=100, pay=lambda self, action: 1.0)
    short, long = (
        imrl.train(**tiny | {"env": source, "frames": 1}, gamma=gamma, out=tmp_path / str(gamma))
        for gamma in (0.5, 0.95)
    )
    assert long.env.scales.value / short.env.scales.value == pytest.approx(10, rel=0.2)


@pytest.mark.parametrize(
    "settings",
    [{}, {"preset": "paper"}, {"env": "MiniGrid-DoorKey-5x5-v0", "critic_input": "observation"}],
)
def test_a_loaded_run_acts_as_the_trained_one(tiny, tmp_path, settings, brisk):
    run = imrl.train(Config(**tiny | settings, out=tmp_path))
    loaded = imrl.load(tmp_path)
    torch.testing.assert_close(loaded.policy.state_dict(), run.policy.state_dict())
    assert (loaded.frames, loaded.summary) == (1024, run.summary)
    assert imrl.evaluate(tmp_path, episodes=5) == imrl.evaluate(run, episodes=5)


def test_training_leaves_pytorchs_stream_and_threads_alone(tiny, tmp_path, brisk):
    before = torch.get_rng_state()
    imrl.evaluate(imrl.train(**tiny | {"frames": 1}, threads=2, out=tmp_path), episodes=2)
    assert torch.equal(torch.get_rng_state(), before) and torch.get_num_threads() == 1


def test_evaluating_more_often_does_not_change_what_is_learned(tiny, tmp_path, brisk):
    runs = [
        imrl.train(**tiny | {"eval_every": every}, out=tmp_path / str(every))
        for every in (128, 9999)
    ]
    torch.testing.assert_close(*(run.policy.state_dict() for run in runs), atol=0, rtol=0)


class ShortOrLong(EnvBase):
    """Half the episodes take 1 step and return 0. The others take 20 and return 1."""

    def __init__(self):
        super().__init__(batch_size=[64])
        self.observation_spec = Composite(observation=Unbounded((64, 1)), shape=[64])
        self.action_spec = Categorical(2, (64,))

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict=None):
        return TensorDict(
            observation=torch.where(torch.rand(64, 1) < 0.5, 0.5, 20), batch_size=[64]
        )

    def _step(self, tensordict):
        left = tensordict["observation"] - 1
        return TensorDict(
            observation=left, reward=(left == 0).float(), done=left <= 0, batch_size=[64]
        )


def test_evaluation_does_not_favour_short_episodes():
    policy = TensorDictModule(lambda seen: seen[:, 0].long() * 0, ["observation"], ["action"])
    means = [imrl.evaluate(policy, ShortOrLong(), episodes=70, seed=seed) for seed in range(10)]
    assert {each["episodes"] for each in means} == {70}
    assert sum(each["return"] for each in means) / 10 == pytest.approx(0.5, abs=0.05)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_weights(
    tiny, tmp_path, monkeypatch
):
    step, good = Trainer.step, []

    def blow_up(trainer):
        good.append({name: each.clone() for name, each in trainer.policy.state_dict().items()})
        step(trainer)
        if trainer.frames == 384:
            trainer.policy[-1].net.layers[-1].bias.register_hook(lambda slope: slope * torch.nan)

    monkeypatch.setattr(Trainer, "step", blow_up)
    with pytest.raises(NonFiniteLoss, match="last good weights"):
        imrl.train(**tiny, out=tmp_path)
    torch.testing.assert_close(imrl.load(tmp_path).policy.state_dict(), good[3])
    assert not (tmp_path / "summary.json").exists()


def test_a_huge_learning_rate_leaves_weights_that_work(tiny, tmp_path, brisk):
    with pytest.raises(NonFiniteLoss):
        imrl.train(**tiny, lr=1e30, out=tmp_path)
    assert all(each.abs().max() < 100 for each in imrl.load(tmp_path).policy.parameters())


def test_runs_without_a_folder_get_a_new_one_each(tiny, tmp_path, monkeypatch, brisk):
    monkeypatch.chdir(tmp_path)
    first, second = (imrl.train(**tiny | {"frames": 1}).folder for _ in range(2))
    assert first != second and first.parent.name == "runs"


def test_given_settings_override_the_preset():
    assert Config(preset="paper").price_ceiling is None
    config = Config(dru="binary").replace(preset="paper")
    assert (config.dru, config.encoder, config.spread) == ("binary", "cnn", False)
    assert Config(preset="paper").replace(preset="default") == Config(preset="default")


def test_the_learning_rate_falls_over_the_second_half_and_stretches_with_the_run():
    config = Config(frames=1000, lr=1)
    assert [config.learning_rate(at) for at in (0, 500, 750, 1000)] == [1, 1, 0.5, 0]
    assert config.extended(4000).learning_rate(3000) == 0.5
    with pytest.raises(ImrlError, match="learn nothing"):
        Config(frames=1000, anneal_end=500)


@pytest.mark.parametrize(
    "component", [imrl.MosaicPPOLoss, imrl.PPOUpdate, imrl.InformationValue, imrl.MosaicAdvantage]
)
def test_constructors_share_the_configs_defaults(component):
    prefix = "price_" if component is imrl.InformationValue else ""
    given = inspect.signature(component.__init__).parameters
    parameters = {prefix + name: each for name, each in given.items() if name != "scale"}
    shared = parameters.keys() & Config.model_fields.keys() - {"compile"}  # set by the length
    assert shared and all(parameters[name].default == getattr(Config(), name) for name in shared)


def test_periodic_evaluations_make_no_more_environments_and_all_are_closed(tiny, tmp_path):
    made, counts = [], []

    class Counted(imrl.tasks.Doors):
        def __init__(self):
            self.closed = False
            made.append(self)

        def close(self):
            self.closed = True

    settings = tiny | {"env": Counted, "frames": 1024, "eval_every": 128, "final_episodes": 3}
    imrl.train(**settings, out=tmp_path, callback=lambda row: counts.append(len(made)))
    assert len(counts) > 4 and len(set(counts[:-1])) == 1
    assert all(each.closed for each in made[counts[0] - tiny["num_envs"] :])
