"""The scripts in examples/, at small sizes."""

import re

import pytest

from examples import custom_network_and_loop, train_on_learned_reward, vmapped_sweep

pytestmark = pytest.mark.slow


def test_custom_loop_example_imitates_direction_of_demonstrator(capsys):
    custom_network_and_loop.main(steps=30, seed_count=1)
    assert re.search(r"policy's action is \[-[\d.]+ +[\d.]+ *\]", capsys.readouterr().out)


def test_sweep_example_prints_return_of_each_combination(capsys):
    vmapped_sweep.main(steps=2, seed_count=1)
    rows = re.findall(r"(?:neutral|cvar:0.25) +[\d.]+ +0 +[\d.]+\n", capsys.readouterr().out)
    assert len(rows) == 4


def test_learned_reward_example_reaches_goal(capsys):
    train_on_learned_reward.main(steps=500)
    assert "14, 15], and its true final reward is 1" in capsys.readouterr().out
