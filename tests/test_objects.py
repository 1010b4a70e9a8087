"""`train` takes a policy factory and a critic as Python objects."""

from functools import partial

import own_setups
import own_tasks
import pytest
import torch
from tensordict.nn import TensorDictModule
from test_resume import outcome
from torch import nn
from torchrl.modules import ValueOperator

import imrl
from imrl import ImrlError, tasks
from imrl.modules.base import find
from imrl.training.folder import RunFolder
from imrl.training.own import setup_name

pytestmark = pytest.mark.usefixtures("brisk")


def coin(config, env, rate):
    return imrl.make_policy(config, env, gate=imrl.RandomGate(rate))


def test_a_run_on_a_factory_needs_it_again_and_says_so(tiny, tmp_path):
    setup = partial(coin, rate=0.25)
    assert imrl.train(**tiny, setup=setup, out=tmp_path).config.setup_name == "coin-rate-0.25"
    for attempt in (imrl.load, lambda folder, **more: imrl.train(resume=folder, **more)):
        with pytest.raises(ImrlError, match="setup="):
            attempt(tmp_path, allow_import=True)
        (gate,) = find(attempt(tmp_path, setup=setup).policy, imrl.RandomGate)
        assert gate.rate == 0.25


def test_partials_that_differ_only_late_have_names_of_their_own():
    setups = {setup_name(partial(coin, note="a long one " * 9, rate=rate)) for rate in (0.1, 0.9)}
    assert len({imrl.Config(setup=each).setup_name for each in setups}) == 2


def test_a_factory_at_the_top_of_a_module_is_also_found_by_name(tiny, tmp_path):
    imrl.train(**tiny, setup=own_setups.rarely, out=tmp_path)
    assert imrl.load(tmp_path, allow_import=True).config.setup == "rarely=own_setups:rarely"


def test_a_users_critic_is_trained_saved_and_needed_to_resume(tiny, tmp_path):
    def critic():
        torch.manual_seed(0)
        net = imrl.make_network(imrl.Config(), imrl.make_env(tiny["env"], 1), "observation", 1)
        return TensorDictModule(net, ["observation"], [("learner", "value")])

    tiny |= {"setup": "standard"}
    imrl.train(**tiny, critic=(trained := critic()), out=tmp_path / "whole")
    assert not any(map(torch.equal, trained.parameters(), critic().parameters()))

    def stop(row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match=r"imrl\.train\(resume=.*, critic=\.\.\.\)"):
        imrl.train(**tiny, critic=critic(), callback=stop, out=tmp_path / "cut")
    with pytest.raises(ImrlError, match="critic="):
        imrl.train(resume=tmp_path / "cut")
    imrl.train(resume=tmp_path / "cut", critic=lambda config, env, policy: critic())
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


def test_lazy_layers_are_sized_before_they_are_saved(tiny, tmp_path):
    def setup(config, env):
        return imrl.MosaicActor(nn.LazyLinear(2), env.action_spec, informed=False)

    own = {"env": own_tasks.Plain, "setup": setup}
    own["critic"] = lambda *_: ValueOperator(nn.LazyLinear(1), ["state"])
    imrl.train(**tiny | own | {"frames": 128}, out=tmp_path)
    assert imrl.train(resume=tmp_path, frames=256, **own).frames == 256


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"setup": lambda config, env: 3}, "not int"),
        ({"critic": 3}, "not int"),
        ({"critic": nn.Linear(1, 1)}, "not Linear"),
        ({"critic": lambda config, env, policy: None}, "not NoneType"),
        *(
            (
                {"critic": ValueOperator(nn.LazyLinear(1), [key]), "fixed_price": 1},
                f"'{key}' is mis",
            )
            for key in ("obsevation", "inquiry", "observation_features")
        ),
    ],
)
def test_what_is_no_policy_or_critic_is_refused_before_a_folder_is_made(
    tiny, tmp_path, given, cause
):
    with pytest.raises(ImrlError, match=cause):
        imrl.train(**tiny, **given, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("source", "label"), [(tasks.Doors, "<Doors>"), (own_tasks.coin, "<coin>")]
)
def test_a_task_is_named_after_its_factory_and_says_how_to_go_on(source, label, tiny, tmp_path):
    tiny |= {"env": imrl.Task(source), "setup": "standard", "frames": 128, "out": tmp_path}
    assert imrl.train(**tiny).config.env == label
    with pytest.raises(imrl.ImrlError, match=r"imrl\.train\(resume=.*, env=\.\.\.\)"):
        imrl.train(**tiny)


@pytest.mark.parametrize(
    ("env", "setup", "objects", "ending"),
    [
        ("a:make", "own=b:policy", [], " --allow-import"),
        ("__main__:make", "immarl", [], ", env=...)"),
        ("<Task>", "own=__main__:policy", ["setup"], ", env=..., setup=...)"),
        ("a:make", "immarl", ["critic"], ", critic=..., allow_import=True)"),
    ],
)
def test_the_way_to_go_on_names_all_that_the_run_needs(env, setup, objects, ending, tmp_path):
    folder = RunFolder(tmp_path)
    folder.write_config(imrl.Config(env=env, setup=setup), objects=objects)
    assert folder.resume_command(trusted=True).endswith(ending)
