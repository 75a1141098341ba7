"""The ONNX files, run in ONNX Runtime, against the model's own queries."""

import json
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import distirl_jax as distirl
from distirl_jax.cli.main import main
from distirl_jax.data.arrays import flatten_keys
from distirl_jax.data.encodings import ActionScaler, LabelEncoder, StandardScaler
from distirl_jax.inference import reward_shaping
from distirl_jax.inference.exporting.onnx_backend import convert_function
from tests.envs.test_learned_reward import build_model
from tests.inference.test_export import STORED, load_with_encoders
from tests.inference.test_graphs import apply_many_primitives, sample_arguments
from tests.problems import build_untrained_model, make_config, make_control_demos

ROW_COUNT = 16


def run_onnx(contents, **arguments):
    """Returns the outputs by name. Each argument is converted to the type of its input."""
    onnx.checker.check_model(contents, full_check=True)
    session = onnxruntime.InferenceSession(contents)
    arrays = flatten_keys(arguments)
    dtypes = {"float": np.float32, "double": np.float64, "int64": np.int64, "bool": bool}
    feeds = {x.name: np.asarray(arrays[x.name], dtypes[x.type[7:-1]]) for x in session.get_inputs()}
    return dict(zip([x.name for x in session.get_outputs()], session.run(None, feeds), strict=True))


def sample_rows(encoder, rng):
    """Returns rows as the model takes them, and as the exported files do."""
    if not encoder.discrete:
        values = encoder.decode(rng.uniform(-1, 1, (ROW_COUNT, encoder.size)))
        return values, values
    labels = rng.choice(encoder.labels, ROW_COUNT)
    return labels, encoder.encode(labels)[0] if labels.dtype.kind == "U" else labels


def assert_files_match_model(model, directory):
    encoders, rng = model.encoders, np.random.default_rng(0)
    roles = "observations", "actions", "observations", "groups"
    rows, passed = zip(*(sample_rows(getattr(encoders, x), rng) for x in roles), strict=True)
    inputs = dict(
        zip(("observations", "actions", "next_observations", "groups"), passed, strict=True)
    )
    inputs["terminated"] = np.arange(ROW_COUNT) % 2 == 0

    actions = model.act(rows[0], group=rows[3])
    actions = encoders.actions.encode(actions)[0] if actions.dtype.kind == "U" else actions
    expected = {"policy": {"actions": actions}}
    if "reward" in model.learned:
        reward = model.reward(*rows[:2])
        moments = {x: getattr(reward, x) for x in ("mean", "std", "skewness", "disagreement")}
        expected["reward"] = moments | {"quantiles": reward.quantile(model.quantile_levels)}
    if "critic" in model.learned:
        *transition, groups = (
            getattr(encoders, x).encode(y)[0] for x, y in zip(roles, rows, strict=True)
        )
        shaper, normal_scores = reward_shaping.RewardShaper.create(model), np.zeros((ROW_COUNT, 1))
        shaped = reward_shaping.compute_shaped_rewards(
            shaper, *transition, inputs["terminated"], groups, normal_scores
        )
        expected["shaped_reward"] = {kind: shaped[kind] for kind in ("risk_adjusted", "mean")}

    assert {path.stem for path in directory.glob("*.onnx")} == expected.keys()
    for file_stem, expected_outputs in expected.items():
        contents = (directory / f"{file_stem}.onnx").read_bytes()
        assert str(Path(distirl.__file__).parents[1]).encode() not in contents
        outputs = run_onnx(contents, **inputs)
        assert outputs.keys() == expected_outputs.keys()
        # A terminal reward sums a whole horizon, so float32 resolves it less finely.
        tolerance = {"rtol": 1e-5 if file_stem == "shaped_reward" else 0, "atol": 1e-4}
        for name, actual in outputs.items():
            assert actual.shape == expected_outputs[name].shape
            np.testing.assert_allclose(actual, expected_outputs[name], **tolerance, err_msg=name)


@pytest.mark.parametrize("name", ["v3_default_vv", "v3_default_vl", "v3_exact"])
def test_export_command_writes_onnx_files_that_match_stored_model(name, tmp_path):
    main(["export", f"--run={STORED / name}", f"--out={tmp_path}", "--format=onnx"])
    assert_files_match_model(distirl.load(STORED / name), tmp_path)


@pytest.mark.parametrize("has_vectors", [False, True], ids=["labels", "dict"])
def test_onnx_files_match_history_model(has_vectors, tmp_path):
    distirl.export(build_model(has_vectors), tmp_path, "onnx")
    assert_files_match_model(build_model(has_vectors), tmp_path)


def test_onnx_files_take_float64_where_needed_and_mark_invalid_rows(tmp_path):
    model = load_with_encoders(
        "v1_continuous",
        observations=StandardScaler({"a/x": (), "b": (1,)}, np.array([50, 0]), np.array([0.01, 2])),
        actions=ActionScaler((), np.array([-1.0]), np.array([3.0]), "float64", [(0, 0.0, 2.5)]),
        groups=LabelEncoder("group", np.array(["a", "b"])),
    )
    distirl.export(model, tmp_path, "onnx")
    assert_files_match_model(model, tmp_path)
    assert json.loads((tmp_path / "export.json").read_text())["arguments"]["policy.onnx"] == [
        {"name": "observations/a/x", "form": "float64[rows]"},
        {"name": "observations/b", "form": "float64[rows, 1]"},
        {"name": "groups", "form": "int64[rows]"},
    ]
    observations = {"a/x": [50, np.nan, np.inf, 50, 50], "b": np.zeros((5, 1))}
    contents = (tmp_path / "policy.onnx").read_bytes()
    outputs = run_onnx(contents, observations=observations, groups=[0, 0, 0, 2, -1])
    assert np.isnan(outputs["actions"]).tolist() == [False, True, True, True, True]


@pytest.mark.usefixtures("float32_products")
def test_convert_function_matches_jax_on_many_primitives():
    weights, vectors, indices = sample_arguments(8)

    def apply_to_row(vector, index):
        return apply_many_primitives(weights, vector[None], index[None])[0]

    specs = {"x": jax.ShapeDtypeStruct((6,), np.float32), "i": jax.ShapeDtypeStruct((), np.int32)}
    contents = convert_function(apply_to_row, specs, "y").SerializeToString()
    expected = apply_many_primitives(weights, vectors, indices)
    np.testing.assert_allclose(run_onnx(contents, x=vectors, i=indices)["y"], expected, 1e-5, 1e-5)


class SortingBody(nn.Module):
    def __call__(self, observations, actions, groups):
        return jnp.sort(observations)


def test_export_raises_and_writes_nothing_when_onnx_is_impossible(tmp_path, monkeypatch):
    networks = distirl.Networks(policy=SortingBody())
    config = make_config(algorithm="bc")
    model = build_untrained_model(make_control_demos(), config, networks=networks)
    with pytest.raises(distirl.DistIRLError, match=r"policy\.onnx: the JAX operation sort"):
        distirl.export(model, tmp_path, "onnx")
    with pytest.raises(distirl.DistIRLError, match="format='torch'"):
        distirl.export(model, tmp_path, "torch")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(distirl.DistIRLError, match=r"install distirl_jax\[onnx\]"):
        distirl.export(model, tmp_path, "onnx")
    assert not list(tmp_path.iterdir())
