"""Real offline W&B runs, read back with W&B's own tool."""

import json
import socket
import subprocess
import time
from contextlib import nullcontext

import pytest
import wandb
from wandb.sdk.lib.config_util import save_config_file_from_dict
from wandb.util import get_core_path

import imrl
from imrl.training import tracking
from imrl.training.folder import RunFolder

pytestmark = pytest.mark.usefixtures("brisk")


@pytest.fixture(autouse=True)
def no_account(monkeypatch, tmp_path):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_PROJECT"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    with socket.socket() as closed:  # bound and not listening, so that it refuses
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield
    wandb.teardown()


def read_back(folder):
    """The records of every offline run in `folder`, oldest first."""
    records = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        command = [get_core_path(), "leet", "inspect", "--no-observability", "--json"]
        command += ["--run-file", file, file.parents[1]]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        records += map(json.loads, printed.splitlines())
    return records


def of_type(records, kind):
    return [record[kind] for record in records if record["type"] == kind]


def history(records):
    return [
        {name: value for name, value in row["item"].items() if name[0] != "_"}
        for row in of_type(records, "history")
    ]


def metrics(records):
    return [row for row in history(records) if "frames" in row]


def test_a_run_is_offline_by_default_with_the_rows_of_metrics_jsonl(tiny, tmp_path):
    names = {"wandb_project": "p", "wandb_entity": "e", "wandb_tags": ["a", "b"]}
    run = imrl.train(**tiny | {"log_every": 128}, **names, out=tmp_path / "run")
    records = read_back(run.folder)
    about = of_type(records, "run")[0]
    assert (about["project"], about["entity"], about["tags"]) == ("p", "e", ["a", "b"])
    assert any(each["update"].get("lr") == run.config.lr for each in of_type(records, "config"))
    rows = RunFolder(run.folder).read_rows()
    assert any(None in row.values() for row in rows)
    assert metrics(records) == [
        {name: value for name, value in row.items() if value is not None} for row in rows
    ]
    tables = [
        json.loads(each.read_text()) for each in run.folder.glob("wandb/off*/**/*.table.json")
    ]
    points = [[point["eq"], point["return"]] for point in run.summary["frontier"]]
    assert {"columns": ["eq", "return"], "data": points} in tables


def test_every_panel_of_the_dashboard_shows_something_that_is_logged(tmp_path):
    settings = {"frames": 8192, "num_envs": 64, "steps": 16, "lr": 0.01, "final_episodes": 50}
    run = imrl.train(env="imrl.tasks:Doors", **settings, fixed_price=1e-3, out=tmp_path / "run")
    rows, workspace = history(read_back(run.folder)), imrl.dashboard("someone")
    panels = [panel for section in workspace.sections for panel in section.panels]
    assert len(panels) > 10
    for panel in panels:
        assert any(panel.x in row and panel.y[0] in row for row in rows), panel.title
    assert [key.name for key in workspace.runset_settings.groupby] == ["env", "setup"]


def test_a_resumed_run_keeps_its_id_and_project(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "first")
    imrl.train(**tiny, out=tmp_path / "run")
    monkeypatch.setenv("WANDB_PROJECT", "second")
    time.sleep(1)  # W&B names a folder by the second
    imrl.train(resume=tmp_path / "run", frames=2048)
    records = read_back(tmp_path / "run")
    assert [each["run_id"] for each in of_type(records, "run")] == [
        RunFolder(tmp_path / "run").read_config()[1]
    ] * 2
    assert of_type(records, "run")[1]["resume"]
    assert {each["project"] for each in of_type(records, "run")} == {"first"}
    assert [row["frames"] for row in metrics(records)] == [
        row["frames"] for row in RunFolder(tmp_path / "run").read_rows()
    ]


def test_pictures_go_to_the_runs_own_id_and_only_when_asked(tiny, tmp_path, small_film):
    run = imrl.train(**tiny | {"frames": 128}, wandb="disabled", out=tmp_path / "run")
    pictures = imrl.watch(run, episodes=1)
    assert not (pictures.save() / "wandb").exists()
    records = read_back(pictures.save(wandb="offline"))
    assert of_type(records, "run")[0]["run_id"] == RunFolder(run.folder).read_config()[1]
    assert of_type(records, "run")[0]["resume"]
    assert all(name in json.dumps(history(records)) for name in ("watch/episodes", "watch/map"))
    assert of_type(records, "history")[0]["item"]["_step"] > run.frames  # or a sync drops them
    assert {path.suffix for path in run.folder.glob("wandb/*/files/media/**/*.*")} == {
        ".gif",
        ".png",
    }


def test_an_active_run_is_reused_and_left_open_with_its_config(tiny, tmp_path):
    with wandb.init(mode="offline", dir=tmp_path, config={"lr": 7, "env": "prod"}) as mine:
        mine.log({"before": 1}, step=10**6)
        run = imrl.train(**tiny, out=tmp_path / "run")
        assert wandb.run is mine
        assert (mine.config["lr"], mine.config["env"], mine.config["seed"]) == (7, "prod", 0)
        assert mine.config["imrl"]["lr"] == run.config.lr != 7
    assert not (tmp_path / "run" / "wandb").exists()
    assert metrics(read_back(tmp_path))[-1]["frames"] == 1024


@pytest.mark.parametrize("opened", [False, True])
def test_a_sweeps_values_stand_in_for_settings_not_given(tiny, tmp_path, monkeypatch, opened):
    values = {"lr": 1e-05, "gamma": 0.5, "hidden": 8, "not_a_setting": 1}
    path = str(tmp_path / "trial.yaml")
    save_config_file_from_dict(path, {name: {"value": each} for name, each in values.items()})
    agents = {"SWEEP_ID": "s", "SWEEP_PARAM_PATH": path, "RUN_ID": "trial", "MODE": "offline"}
    for name, value in agents.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    with wandb.init(dir=tmp_path) if opened else nullcontext():
        run = imrl.train(imrl.Config(hidden=12), **tiny, gamma=0.75, out=tmp_path / "run")
    assert (run.config.lr, run.config.gamma, run.config.hidden) == (1e-05, 0.75, 12)
    records = read_back(tmp_path if opened else run.folder)
    assert of_type(records, "run")[0]["run_id"] == "trial"
    assert RunFolder(run.folder).read_config()[1] == "trial"  # for when it is resumed
    assert metrics(records)[-1]["frames"] == 1024


def test_a_frontier_is_logged_as_plots_even_with_no_home(tmp_path, monkeypatch):
    (home := tmp_path / "a file").touch()
    monkeypatch.setenv("HOME", str(home))
    tracker = tracking.Tracker(imrl.Config(), "id", tmp_path)
    tracker.log_frontier(
        [
            {"price": 1, "return": 9, "net_return": 7, "eq": 0.5},
            {"price": 8, "return": 4, "net_return": 4, "eq": 0.0},
        ]
    )
    tracker.finish(failed=False)
    tables = [json.loads(each.read_text()) for each in tmp_path.glob("wandb/off*/**/*.table.json")]
    assert {"columns": ["eq", "return"], "data": [[0.5, 9], [0.0, 4]]} in tables
    assert {"columns": ["price", "net_return"], "data": [[1, 7], [8, 4]]} in tables
    assert "Net return by price" in json.dumps(read_back(tmp_path))


def test_a_studys_runs_share_a_group_and_carry_task_setup_and_seed(tiny, tmp_path, one_process):
    settings = {name: value for name, value in tiny.items() if name != "env"} | {"frames": 128}
    imrl.sweep(envs=tiny["env"], setups=["standard", "random"], out=tmp_path / "study", **settings)
    for setup in ("standard", "random"):
        records = read_back(tmp_path / "study" / tiny["env"] / setup / "seed-0")
        config = of_type(records, "config")[0]["update"]
        assert of_type(records, "run")[0]["run_group"] == "study"
        assert (config["env"], config["setup"], config["seed"]) == (tiny["env"], setup, 0)


@pytest.mark.parametrize("key", [None, "0" * 40])
def test_an_unreachable_service_costs_no_results(tiny, tmp_path, monkeypatch, key):
    monkeypatch.setattr(tracking, "PATIENCE", 1)
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    run = imrl.train(**tiny, wandb="online", out=tmp_path / "run")
    assert run.summary["frames"] == metrics(read_back(run.folder))[-1]["frames"] == 1024
