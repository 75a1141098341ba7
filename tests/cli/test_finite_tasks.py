import json
import re

import numpy as np
import pandas as pd
import pytest

import distirl_jax as distirl
from distirl_jax.cli.main import main
from tests import problems


@pytest.mark.slow
def test_train_replan_and_contrast_recover_group_differences(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    is_risky = np.random.default_rng(0).random(2000) < np.repeat([0.8, 0.3], 1000)
    np.savez(
        "demos.npz",
        observations=np.zeros(2000, int),
        actions=np.where(is_risky, "=1+1", "safe"),
        timeouts=np.arange(2000) % 50 == 49,
        groups=np.repeat(["bold", "shy"], 1000),
    )
    np.save("moves.npy", np.ones((1, 2, 1)))
    flags = "--algorithm=exact --transitions=moves.npy --group_risk=bold=neutral --bootstrap=5"
    main(f"train --data=demos.npz --out=run {flags}".split())
    assert (
        "Reward standard deviation: contrasts, given the risks you stated"
        in capsys.readouterr().out
    )
    risky, safe = pd.read_csv("run/rewards.csv").itertuples()
    assert (risky.action, risky.visits) == ("'=1+1", is_risky.sum())
    assert risky.std > safe.std + 0.5

    main(["train", "--config=run/run.json", "--out=repeated"])
    problems.assert_same_run("repeated", "run")

    capsys.readouterr()
    main(["replan", "--run=run", "--out=between", "--risk=cvar:0.5", "--json"])
    assert json.loads(capsys.readouterr().out)["replanned"] == ["risk cvar:0.5"]
    assert 0.4 < np.exp(distirl.load("between").action_log_prob(0, "=1+1")) < 0.7

    main(["contrast", "--data=demos.npz", "--out=contrast.csv", "--permutations=99"])
    assert "The groups differ (p = 0.01" in capsys.readouterr().out
    bold = pd.read_csv("contrast.csv").query("group == 'bold'")["contrast"]
    assert bold[0] - bold[1] == pytest.approx(np.log(0.8 / 0.2) - np.log(0.3 / 0.7), abs=0.3)


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_demo_finds_risky_goal_and_solves_pendulum(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "distirl-demo").mkdir()  # As an earlier demo leaves it.
    main(["demo"])
    printed = capsys.readouterr().out
    assert printed.endswith("distirl-demo-2/report.html\n")
    assert "lie on a grid" in (tmp_path / printed.split()[-1]).read_text("utf-8")
    assert len(list(tmp_path.iterdir())) == 2 and (tmp_path / "distirl-demo-2/demo.png").exists()
    assert float(re.search(r"bottom goal: (\S+)", printed)[1]) > 0.5
    demonstrator, learned, planned = map(float, re.findall(r": +(-\d+)\n", printed))
    assert planned > 1.1 * demonstrator and learned > 1.5 * demonstrator  # Returns are negative.
