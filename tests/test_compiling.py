"""A compiled run does what a plain one does."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import own_tasks
import pytest
import torch
from tensordict import TensorDict
from torch._inductor import exc

import imrl
from imrl import compiling, tasks
from imrl.compiling import native, products
from imrl.nn import bag
from imrl.objectives.update import NonFiniteLoss
from imrl.training.run import Run
from imrl.training.setups import make_policy
from imrl.training.stage import staged
from imrl.training.trainer import Trainer

SMALL = {"num_envs": 8, "steps": 8, "minibatch": 32, "hidden": 8, "epochs": 1, "free_frames": 0}


@pytest.fixture
def traced_only(monkeypatch):
    """The traced graphs themselves, since Inductor takes half a minute for each."""

    def as_it_is(graph, _):
        graph.recompile()
        return torch.no_grad()(lambda inputs: graph(*inputs))

    monkeypatch.setattr(native, "native", as_it_is)


def stepped(task, settings, compile, batches=None):
    """Two batches, and the weights after an update on each of them, or on each of `batches`."""
    config = imrl.Config(**SMALL | settings, frames=10**5, compile=compile)
    trainer = Trainer(config, imrl.make_env(task, 8, 0))
    own = [trainer.collect(), trainer.collect()]
    for lr, batch in zip((0.01, 0.003), batches or own, strict=True):
        torch.manual_seed(1)
        trainer.update.lr = lr
        trainer.update(batch.clone())
    moved = trainer.loss.eval()(trainer.loss.advantage(trainer.collect()))["kl_approx"]
    assert moved < 1e-6  # the policy's graph reads the weights as they are now
    assert compile is False or (trainer.rollouts.compiled.graphs and trainer.update.compiled.graphs)
    return own, [*trainer.loss.parameters(), *trainer.loss.buffers()]


@pytest.mark.filterwarnings("ignore:PettingZoo")
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("MiniGrid-MemoryS7-v0", {"preset": "paper"}),
        (tasks.Tracking, {"keep_message": True}),
        (tasks.diagnosis, {"steps": 2, "minibatch": 8}),
        (own_tasks.relay_team, {"share_parameters": False}),
        (own_tasks.cartpole, {"recurrent": True, "setup": "random", "steps": 2, "minibatch": 8}),
    ],
)
def test_traced_graphs_collect_and_learn_exactly_as_the_modules_do(short_play, task, settings):
    plain, traced = (stepped(task, settings, how) for how in (False, None))  # the run is short
    torch.testing.assert_close(traced, plain, atol=0, rtol=0, equal_nan=True)


def test_a_graph_with_adam_in_it_takes_the_steps_of_the_modules(traced_only, short_play):
    case = "MiniGrid-MemoryS7-v0", {"keep_message": True, "channel_cost": 0.01}
    batches, plain = stepped(*case, False)
    torch.testing.assert_close(stepped(*case, True, batches)[1], plain, atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:PettingZoo")
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (tasks.Tracking, {"keep_message": True, "channel_cost": 0.1}),
        (tasks.diagnosis, {}),
        (own_tasks.relay_team, {"setup": "random"}),
        ("MiniGrid-Dynamic-Obstacles-5x5-v0", {"recurrent": True, "keep_message": True}),
    ],
)
def test_a_graph_plays_the_episodes_that_the_modules_do(monkeypatch, brisk, task, settings):
    monkeypatch.setattr("imrl.training.players.TRACE_AFTER", 1)
    config, env = imrl.Config(**SMALL | settings), imrl.make_env(task, 8, 0)
    run = Run(config, make_policy(config, env), env, 0, None, None)

    def played():
        with staged(run, env, 16, 0) as stage:
            totals = [stage.totals({env.sets[0].price: price}) for price in (1e-4, 1e4)]
        return totals, stage.tracer

    traced, tracer = played()
    with mock.patch("torch.jit.script", side_effect=AssertionError("which is never freed")):
        played()
    run.policy[0].register_forward_hook(lambda *_: None)  # which a graph would skip
    plain, none = played()
    torch.testing.assert_close(traced, plain, atol=0, rtol=0)
    assert [len(each.graphs) for each in tracer.graphs.values()] == [1] and none is None


@pytest.mark.parametrize("steps", [(), (3,)])
@pytest.mark.parametrize("kind", [imrl.nn.GridEncoder, imrl.nn.ConvEncoder])
def test_a_batchs_grids_are_scanned_once_for_all_of_its_minibatches(monkeypatch, kind, steps):
    env = imrl.make_env("MiniGrid-DoorKey-5x5-v0", 12, 0)
    first, second = encoders = torch.nn.ModuleList(kind((6, 5, 3), env.objects) for _ in "12")

    def both(grids):
        return first(grids) + second(grids)

    compiled = compiling.Compiled(
        lambda given, at: {"sums": both(given["state"].index_select(0, at))},
        lambda: [*encoders.parameters(), *encoders.buffers()],
        "trace",
    )
    scan = mock.Mock(wraps=bag._scan)
    monkeypatch.setattr(bag, "_scan", scan)
    for _ in range(2):  # the first batch is traced too
        batch = env.rollout(3, break_when_any_done=False).reshape(-1, *steps).select("state")
        expected = both(batch["state"]).detach()
        scan.reset_mock()
        step = compiled.on(batch, dict(batch.items()))
        for at in torch.randperm(len(batch)).chunk(4):
            torch.testing.assert_close(step(at)["sums"], expected[at])
    assert scan.call_count == 1


def test_grids_that_a_step_changes_in_place_are_scanned_as_they_are_then():
    env = imrl.make_env("MiniGrid-DoorKey-5x5-v0", 4, 0)
    encoder, batch = imrl.nn.GridEncoder((7, 7, 3), env.objects), env.reset()

    def step(given, at):
        grids = given["observation"].index_select(0, at).clone()
        seen, again = encoder(grids), encoder(grids).add_(1)
        grids[:, :3] = 0
        return {"seen": seen, "again": again, "masked": encoder(grids)}

    compiled = compiling.Compiled(step, lambda: [encoder.weight, encoder.kind_of], "trace")
    at = torch.tensor([3, 1])
    torch.testing.assert_close(compiled.on(batch, dict(batch.items()))(at), step(batch, at))


WAYS = [products.by_sums, *[products.by_onednn] * torch.backends.mkldnn.is_available()]


@pytest.mark.parametrize("product", WAYS)
def test_a_product_of_any_shape_is_the_matrix_product(product):
    for rows, inner, columns in torch.randint(1, 18, (200, 3)).tolist():
        left, right = torch.randn(rows, inner), torch.randn(columns, inner).T
        torch.testing.assert_close(product(left, right), left @ right)


def test_native_code_reads_views_changes_its_state_draws_anew_and_gives_away_results(monkeypatch):
    monkeypatch.setattr(products, "mkl_is_slow", torch.backends.mkldnn.is_available)

    def step(given, total):
        x, weight = given["x"].tanh(), given["weight"]
        total.add_(x.sum())
        return {
            "slices": torch.addmm(weight[0], x[3:, 2:7], weight.exp()[1:6]),
            "transposed": (x[4:].T @ x[:-4, 1:])[1:],
            "expanded": x[:1].expand(2, 9) @ weight,
            "large": torch.addmm(weight[0, 0], x.repeat(30, 20)[1:].T, x.repeat(30, 20)[:-1]) / 200,
            "one of several": x * weight.exp()[2, 3] - torch.tensor([2.0] * 9),
            "coins": torch.bernoulli(torch.tensor([0.0, 0.3, 1.0]).expand(20_000, 3)),
        }

    ours, theirs = torch.zeros(()), torch.zeros(())
    compiled = compiling.Compiled(lambda given: step(given, ours), lambda: [ours])
    cases = [TensorDict(x=torch.randn(7, 9), weight=torch.randn(9, 5)) for _ in range(2)]
    found = [compiled.on(each, dict(each.items()))() for each in cases]
    first, second = (each.pop("coins") for each in found)
    assert first.mean(0).tolist() == pytest.approx([0, 0.3, 1], abs=0.01)
    assert not torch.equal(first, second)
    for case, results in zip(cases, found, strict=True):
        expected = step(case, theirs)
        torch.testing.assert_close(results, {name: expected[name] for name in results})
    torch.testing.assert_close(ours, theirs)


def test_a_compiled_update_recovers_from_a_batch_that_is_not_finite(traced_only):
    config = imrl.Config(**SMALL, setup="standard", compile=True)
    trainer = Trainer(config, imrl.make_env(tasks.Doors, 8, 0))
    trainer.step()
    bad = trainer.collect()
    bad["action_log_prob"].fill_(torch.nan)
    with pytest.raises(NonFiniteLoss):
        trainer.update(bad)
    trainer.step()
    assert all(each.isfinite().all() for each in trainer.loss.parameters())


def test_a_compiled_update_at_a_rate_of_0_leaves_the_weights_as_they_are(traced_only):
    config = imrl.Config(**SMALL, setup="standard", compile=True)
    trainer = Trainer(config, imrl.make_env("MiniGrid-Empty-5x5-v0", 8, 0))  # with unused rows
    before = [each.detach().clone() for each in trainer.update.weights]
    trainer.update.lr = 0
    trainer.update(trainer.collect())
    torch.testing.assert_close(trainer.update.weights, before, atol=1e-15, rtol=0)


def test_a_compiled_run_learns_and_resumes_exactly(tmp_path):
    settings = {"env": "MiniGrid-Empty-5x5-v0", "setup": "standard", "frames": 20_480, "lr": 0.005}
    settings |= {"num_envs": 16, "minibatch": 128, "hidden": 16, "compile": True, "log_every": 4096}
    settings |= {"checkpoint_every": 4096, "out": tmp_path / "whole"}

    def cut(row):
        if row["frames"] == 8192:
            shutil.copytree(tmp_path / "whole", tmp_path / "cut")

    whole, resumed = imrl.train(**settings, callback=cut), imrl.train(resume=tmp_path / "cut")
    assert whole.summary["return"] > 0.9
    torch.testing.assert_close(
        *(run.policy.state_dict() for run in (whole, resumed)), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "native"),
    [
        ({"frames": 10**6}, True),
        ({"frames": 10**6, "recurrent": True}, False),
        ({"frames": 4 * 10**6, "recurrent": True}, True),
        ({"frames": 4 * 10**6, "recurrent": True, "steps": 64}, False),
    ],
)
def test_a_run_is_compiled_by_default_if_it_is_long_beside_the_wait(settings, native):
    config = imrl.Config(**settings)
    assert Trainer(config, imrl.make_env(tasks.Doors, 8)).update.native is native


def test_what_a_stopped_linker_left_is_built_anew(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "ab").mkdir()
    files = {"empty": b"", "headless": bytes(64) + b"code", "whole": b"\x7fELF", "under way": b""}
    for name, content in files.items():
        (library := tmp_path / "ab" / f"{name}.so").write_bytes(content)
        os.utime(library, None if name == "under way" else (0, 0))
    compiling.why_no_compiler()
    assert {each.stem for each in tmp_path.glob("ab/*.so")} == {"whole", "under way"}


def test_a_failed_build_names_its_cause_and_the_cache_in_a_line(monkeypatch):
    output = "warning: unused\n" * 100 + "fatal error: No space left on device\nterminated."
    failure = exc.InductorError(exc.CppCompileError(["g++"], output), None)
    monkeypatch.setattr(native, "native", mock.Mock(side_effect=failure))
    given = TensorDict(x=torch.zeros(1))
    with pytest.raises(imrl.ImrlError, match=r"^.*TORCHINDUCTOR_CACHE_DIR.{,99}No space.*$"):
        compiling.Compiled(lambda step: {"y": step["x"] + 1}, list).on(given, dict(given.items()))()


def test_with_no_working_compiler_the_default_is_traced_and_asking_is_an_error(tmp_path):
    (tmp_path / "broken").write_text('#!/bin/sh\n[ "$1" = --version ] && echo "g++ (GCC) 12.0.0"\n')
    (tmp_path / "broken").chmod(0o755)
    for tool in ("as", "ld"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    program = f"""
import os, imrl.training.preload, imrl.training.trainer as t
env = imrl.make_env(imrl.tasks.Doors, 8)
print(t.Trainer(imrl.Config(), env).update.compiled.native)  # with no compiler at all
os.symlink({shutil.which("g++")!r}, "g++")
path, os.environ["PATH"] = os.environ["PATH"], os.getcwd()
print(t.Trainer(imrl.Config(), env).update.compiled.native)  # with no openssl
os.environ["PATH"] = path
os.rename("broken", "g++")
print(t.Trainer(imrl.Config(), env).update.compiled.native)
t.Trainer(imrl.Config(compile=True), env)
"""
    environ = os.environ | {"CXX": str(tmp_path / "g++"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environ, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "False\n" * 3
    assert done.stderr.count("Training is not compiled") == 3 and "'openssl'" in done.stderr
    assert "ImrlError: compiling needs a C++ compiler" in done.stderr


def test_a_step_compiles_with_inductors_caches_turned_off():
    given = TensorDict(x=torch.zeros(1))
    step = compiling.Compiled(lambda step: {"y": step["x"] + 1}, list).on(
        given, dict(given.items())
    )
    with torch._inductor.config.patch(force_disable_caches=True):
        assert step()["y"].item() == 1
