import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import distirl_jax as distirl
from distirl_jax.cli.main import main
from distirl_jax.data.encodings import ActionScaler, LabelEncoder, StandardScaler
from distirl_jax.data.reward_scaler import RewardScaler
from tests.test_docs import run_examples  # noqa: F401 (a fixture)

STORED = Path(__file__).parents[1] / "stored"
WITHOUT_THE_PACKAGE = """
import json, pathlib, sys
sys.modules.update(dict.fromkeys(["distirl_jax", "flax", "distrax", "gymnasium"]))
import jax, numpy as np

def call(name, *arguments):
    return jax.export.deserialize(bytearray(pathlib.Path(name).read_bytes())).call(*arguments)

observations, actions, groups = map(np.array, json.loads(sys.argv[1]))
terminated = np.arange(len(groups)) == 0
outputs = call("reward.jax", observations, actions) | {
    "act": call("policy.jax", observations, groups),
    "shaped": call("payment.jax", observations, actions, observations, terminated, groups)["mean"],
}
print(json.dumps({name: x.tolist() for name, x in outputs.items()}))
"""


def load_with_encoders(name, **encoders):
    """Loads a stored model with encoders for other units or labels."""
    model = distirl.load(STORED / name)
    return dataclasses.replace(model, encoders=dataclasses.replace(model.encoders, **encoders))


def export_and_load(model, directory):
    distirl.export(model, directory)
    functions = [
        jax.export.deserialize(bytearray((directory / f"{name}.jax").read_bytes())).call
        for name in ("policy", "reward")
    ]
    return *functions, json.loads((directory / "export.json").read_text("utf-8"))


def test_export_command_writes_files_that_run_without_the_package(tmp_path):
    run = STORED / "v1_continuous"
    main(["export", f"--run={run}", f"--out={tmp_path}"])
    model, query = distirl.load(run), json.loads((run / "answers.json").read_text())["query"]
    description = json.loads((tmp_path / "export.json").read_text())
    assert description["platforms"] == ["cpu", "cuda", "tpu"]
    for path in tmp_path.iterdir():
        assert str(Path(distirl.__file__).parents[1]).encode() not in path.read_bytes()
    groups = [description["groups"]["labels"].index(name) for name in query["group"]]
    pair = query["observations"], query["actions"]
    command = [sys.executable, "-c", WITHOUT_THE_PACKAGE, json.dumps([*pair, groups])]
    outputs = json.loads(subprocess.check_output(command, cwd=tmp_path))

    reward = model.reward(*pair)
    expected = {name: getattr(reward, name) for name in ("mean", "std", "skewness", "disagreement")}
    expected["quantiles"] = reward.quantile(description["quantile_levels"])
    expected["act"] = model.act(pair[0], group=query["group"])
    assert np.isfinite(outputs.pop("shaped")).all()
    for name, output in outputs.items():
        np.testing.assert_allclose(output, expected[name], atol=1e-4, err_msg=name)


def test_export_preserves_float64_dict_observations_and_binary_actions(tmp_path):
    model = load_with_encoders(
        "v1_continuous",
        observations=StandardScaler(
            {"a/x": (), "b": (1,)}, np.array([1e6, 0]), np.array([0.01, 2])
        ),
        actions=ActionScaler((), np.array([-1.0]), np.array([3.0]), "float64", [(0, 0.0, 2.5)]),
        rewards=RewardScaler(scale=40.0),
    )
    policy, reward, description = export_and_load(model, tmp_path)
    rng = np.random.default_rng(0)
    states = {"a/x": rng.normal(1e6, 0.01, 16), "b": rng.normal(0, 2, (16, 1))}
    actions, groups = np.linspace(-2, 4, 16), np.zeros(16, int)
    assert description["needs_x64"]
    with pytest.raises(ValueError, match="float64"):
        policy(states, groups)

    expected_actions, mean = model.act(states, group="a"), model.reward(states, actions).mean
    states["b"][0], states["a/x"][1], actions[2], groups[3] = np.nan, 1e30, np.inf, 2
    expected_actions[[0, 1, 3]] = mean[:3] = np.nan
    with jax.enable_x64():
        np.testing.assert_array_equal(policy(states, groups), expected_actions)
        np.testing.assert_allclose(reward(states, actions)["mean"], mean, atol=1e-3)


@pytest.mark.parametrize("kind", ["text", "huge"])
def test_export_uses_original_labels_and_marks_unknown_ones(kind, tmp_path):
    encoders = distirl.load(STORED / "v1_table").encoders
    states = 10 * np.arange(encoders.observations.size) - 7 + 2**40 * (kind == "huge")
    actions = 3 * np.arange(encoders.actions.size) + 100
    actions = np.char.add("é", actions.astype(str)) if kind == "text" else actions
    model = load_with_encoders(
        "v1_table",
        observations=LabelEncoder("observations", states),
        actions=LabelEncoder("actions", actions),
    )
    policy, reward, description = export_and_load(model, tmp_path)
    expected_actions, groups = model.act(states, group="b"), np.ones(len(states), int)
    mean = model.reward(states, expected_actions).mean
    if kind == "text":
        expected_actions = np.array(
            [description["actions"]["labels"].index(action) for action in expected_actions]
        )
    assert description["needs_x64"] == (kind == "huge")
    with jax.enable_x64(description["needs_x64"]):
        np.testing.assert_array_equal(policy(states, groups), expected_actions)
        np.testing.assert_allclose(reward(states, expected_actions)["mean"], mean, atol=1e-5)
        assert set(policy(states + 1, groups).tolist()) == {description["no_action"]}
        assert np.isnan(reward(states, np.full_like(expected_actions, -1))["mean"]).all()


def test_export_leaves_nothing_and_replaces_nothing_on_failure(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["export", f"--run={tmp_path}/missing", f"--out={tmp_path}/out"])
    assert "holds no model" in capsys.readouterr().err

    model = distirl.load(STORED / "v1_table")
    monkeypatch.setattr(
        "distirl_jax.inference.exporting.files._serialize_model", lambda *_: {"a": b"", "b/c": b""}
    )
    with pytest.raises(distirl.DistIRLError, match="cannot write"):
        distirl.export(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())

    (tmp_path / "notes").touch()
    with pytest.raises(distirl.DistIRLError, match="not empty"):
        distirl.export(model, tmp_path)


def test_export_manual_examples_run(run_examples):  # noqa: F811
    results = run_examples("docs/export.md")
    assert results["actions"].tolist() == results["onnx_actions"].tolist() == [1, 2]
    expected = results["shaped_reward"].item()
    assert results["reward"] == pytest.approx(expected, abs=1e-4)
    assert results["info"]["env_reward"] == 0
