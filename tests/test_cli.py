import json
import subprocess
import sys

import pytest
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from imrl import Config
from imrl.cli import main
from imrl.training.folder import RunFolder, read_json, write_json

pytestmark = pytest.mark.usefixtures("brisk")
TINY = ["--num-envs", "4", "--steps", "8", "--frames", "1e2", "--final-episodes", "2"]
TINY += ["--env", "MiniGrid-Dynamic-Obstacles-5x5-v0"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_help_lists_the_settings_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "imrl", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (
        "--price-ceiling" in done.stdout
        and f"The discount. Default: {Config().gamma}." in done.stdout
    )
    assert "imrl.config" in done.stderr and "torch" not in done.stderr


def test_train_then_eval_prints_json_alone_and_progress_on_stderr(capsys, tmp_path):
    flags = ["--price-ceiling", "none", "--small-heads", "False"]
    assert main(["train", *TINY, *flags, "--out", "a run"]) == 0
    trained = capsys.readouterr()
    assert all(word in trained.err for word in ("frames/s", "return", "EQ", "price"))
    assert "net_return" in trained.out and "a run" in trained.out
    config = json.loads((tmp_path / "a run" / "config.json").read_text())
    assert (config["price_ceiling"], config["small_heads"], config["anneal_start"]) == (
        None,
        False,
        50,
    )
    assert main(["eval", "a run", "--episodes", "7e0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 7


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --env MiniGrid-Doorkey-8x8", "Did you mean 'MiniGrid-DoorKey-8x8-v0'?"),
        ("train --env MiniGrid-Fetch-5x5-N2-v0", "mission text"),
        ("train --setup imarl", "Did you mean 'immarl'?"),
        ("train --setup mine=nowhere:factory", "cannot import"),
        ("train --setup mine=math:pi", "must be a function"),
        ("train --setup mine=operator:is_", "must return a policy"),
        ("train --setup standard --fixed-price 0.1", "pays nothing"),
        ("train --frames 0", "frames cannot be 0"),
        ("train --frames 1.5", "frames cannot be 1.5"),
        ("train --frames lots", "frames cannot be 'lots'"),
        ("train --lr nan", "lr cannot be nan"),
        ("train --gamma 2", "gamma cannot be 2"),
        ("train --seed true", "seed cannot be True"),
        ("train --num-envs 65536", "the limit is"),
        ("train --device cuda:99", "no device"),
        ("train --resume nothing", "holds no run"),
        ("eval run --price 1 2", "--price takes one number"),
        ("eval run --price a=1 a=2", "once for each name"),
        ("eval run --price a=1 2", "--price takes one number"),
        ("eval nothing", "holds no run"),
        ("sweep --seeds 2", "needs a folder"),
        ("sweep --out study --shard 2/2", "0 <= I < N"),
        ("sweep --out study --seeds 1000000000", "the limit is"),
        ("sweep --out study --setups immarl immarl", "given twice"),
        ("sweep --out study --wandb-tags a study.toml", "Put the file before"),
        ("sweep nothing.toml", "No such file"),
        ("report nothing", "not a folder"),
        ("report .", "found no readable run"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(command, cause, capsys, tmp_path):
    assert main(command.split()) == 1
    error = capsys.readouterr().err
    assert error.startswith("error: ") and cause in error
    assert not list(tmp_path.iterdir())


def test_flags_are_taken_as_a_wandb_agent_writes_them(tmp_path):
    values = {"num_envs": 4, "steps": 8.0, "frames": 1e2, "final_episodes": 2, "lr": 1e-05}
    values |= {"keep_message": True, "fixed_price": None, "wandb": None, "out": "a_b"}
    values |= {"wandb_tags": ["x_y", "it's"], "wandb_group": "--1_0"}
    values |= {"env": TINY[-1]}
    command = {"args": {name: {"value": value} for name, value in values.items()}}
    assert main(["train", *create_sweep_command_args(command)["args"]]) == 0
    config = read_json(tmp_path / values.pop("out") / "config.json")
    assert {name: config[name] for name in values} == values


def test_a_summary_prints_tiny_numbers_and_its_frontier(capsys):
    assert main(["train", *TINY, "--out", "run"]) == 0
    point = {"price": 40, "return": 7100.25, "net_return": 5e-7, "paid": 1, "inquiries": 2, "eq": 0}
    summary = {"return": 0.00001234, "price": None, "frontier": [point], "frames": 128}
    write_json(RunFolder("run").summary, summary)
    capsys.readouterr()
    assert main(["train", "--resume", "run"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["return", "1.234e-05"] in lines and ["price", "undefined"] in lines
    row = ["40.0000", "7,100.2", "5.000e-07", "1.0000", "2.0000", "0.0000"]
    assert lines[lines.index(list(point)) + 1] == row


def test_a_folder_that_holds_a_run_is_not_overwritten(capsys, tmp_path):
    assert main(["train", *TINY, "--out", "run"]) == 0
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    assert main(["train", *TINY, "--seed", "1", "--out", "run"]) == 1
    assert "already holds a run" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in (tmp_path / "run").iterdir()} == before
