"""The audit, on policies whose answers are known."""

import json

import pytest
from games import Guess
from tensordict.nn import TensorDictModule, TensorDictSequential

import imrl
from imrl.cli import main


def scripted(price, gate, act):
    """Players of `Guess` at one table, whose message is the coin."""
    return TensorDictSequential(
        TensorDictModule(price, ["state"], ["price"]),
        TensorDictModule(lambda price: gate(price).float(), ["price"], ["inquiry"]),
        TensorDictModule(lambda state: state[:, 1:], ["state"], ["message"]),
        imrl.MessageMask(),
        TensorDictModule(lambda received: (act(received) > 0).long(), ["received"], ["action"]),
    )


def differences(policy):
    found = imrl.audit(policy, Guess((1.0,), 500), episodes=2000)
    for each in found["audit"].values():
        assert each["low"] <= each["difference"] <= each["high"] < each["low"] + 0.05
    return found, [each["difference"] for each in found["audit"].values()]


def test_an_honest_buyer_loses_half_without_its_messages_and_stops_at_its_limit():
    found, gaps = differences(
        scripted(lambda state: state[:, :1] / 10, lambda price: price < 0.3, lambda got: got[:, 0])
    )
    assert gaps == [pytest.approx(-0.5, abs=0.04), 0, pytest.approx(-0.5, abs=0.04), 0]
    assert {(each["price"] < 0.3, each["eq"]) for each in found["demand"]} == {
        (True, 1),
        (False, 0),
    }


def test_a_price_that_carries_the_secret_is_found_out():
    found, gaps = differences(
        scripted(
            lambda state: (state[:, 1:] < 0) / 2, lambda price: price == 0, lambda got: got[:, 1]
        )
    )
    assert (found["return"], found["paid"]) == (1, 0)
    assert gaps[2:] == [0, pytest.approx(-0.5, abs=0.04)]


def test_a_learner_that_never_asks_loses_nothing():
    _, gaps = differences(
        scripted(lambda state: state[:, :1], lambda price: price < 0, lambda got: got[:, 0])
    )
    assert gaps == [0, pytest.approx(0.5, abs=0.04), 0, 0]


@pytest.mark.usefixtures("brisk")
@pytest.mark.parametrize("setup", ["standard", "random"])
def test_levels_and_draws_are_paired_over_rounds(tiny, tmp_path, setup, monkeypatch, capsys):
    monkeypatch.setattr("imrl.training.environments.MOST_ENVS", 32)
    imrl.train(**tiny, setup=setup, out=tmp_path)
    assert main(["eval", str(tmp_path), "--audit", "--episodes", "50", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["audit"]["prices_shuffled"] == {
        "return": found["return"],
        "difference": 0,
        "low": 0,
        "high": 0,
    }
    assert found["episodes"] == 50


def test_a_policy_that_is_one_block_cannot_be_audited():
    block = TensorDictModule(
        lambda s: (s[:, :1], s[:, :1], s[:, 0].long()), ["state"], ["price", "inquiry", "action"]
    )
    with pytest.raises(imrl.ImrlError, match="nothing can come between"):
        imrl.audit(block, Guess((1.0,)), episodes=4)
