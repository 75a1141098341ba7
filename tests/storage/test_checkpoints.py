import jax.numpy as jnp
import numpy as np
import pytest

from distirl_jax.errors import RunError
from distirl_jax.storage.checkpoints import Checkpoints, ChecksumError, load_arrays, save_arrays
from distirl_jax.storage.directories import LocalDirectory


def make_states(step):
    return {"step": np.array([step]), "weights": np.arange(50.0) * step}


def save_steps(directory, *steps):
    checkpoints = Checkpoints(directory)
    checkpoints.restore(make_states(0))
    for step in steps:
        checkpoints.metadata = {"saved_at": step}
        checkpoints.save(step, make_states(step))


def list_entries(directory):
    return {name.partition("/")[0] for name in directory.iterate_files()}


def damage_checkpoint(directory, step):
    directory.write_bytes(f"{step}/manifest.ocdbt", b"damaged")


def test_restore_returns_latest_states_and_metadata(directory):
    save_steps(directory, 9, 10)
    checkpoints = Checkpoints(directory)
    np.testing.assert_equal(checkpoints.restore(make_states(0)), make_states(10))
    assert checkpoints.metadata == {"saved_at": 10}


def test_restore_does_not_migrate_custom_parameter_with_released_name(directory):
    Checkpoints(directory).save(1, {"policy": {"hyper": np.ones(2)}})
    restored = Checkpoints(directory).restore({"policy": {"hyper": np.zeros(2)}})
    np.testing.assert_equal(restored, {"policy": {"hyper": np.ones(2)}})


def test_save_keeps_two_checkpoints_and_deletes_partial_ones(directory):
    save_steps(directory, 1, 2)
    for name in ("3.orbax-checkpoint-tmp/default/_METADATA", "4/a", "5/a", "notes.txt"):
        directory.write_bytes(name, b"")
    save_steps(directory, 5)
    assert {entry.partition(".")[0] for entry in list_entries(directory)} == {"2", "5", "notes"}
    assert directory.read_bytes("5/a") is None
    np.testing.assert_equal(Checkpoints(directory).restore(make_states(0)), make_states(5))


def test_restore_uses_previous_checkpoint_when_latest_is_damaged(directory):
    save_steps(directory, 1, 2)
    damage_checkpoint(directory, 2)
    checkpoints = Checkpoints(directory)
    with pytest.warns(UserWarning, match=r"damaged checkpoint .*2/manifest.ocdbt does not match"):
        np.testing.assert_equal(checkpoints.restore(make_states(0)), make_states(1))
    checkpoints.save(3, make_states(3))
    assert list_entries(directory) == {"1", "3"}


def test_restore_returns_initial_states_when_all_checkpoints_are_damaged(directory):
    save_steps(directory, 1)
    damage_checkpoint(directory, 1)
    with pytest.warns(UserWarning, match="damaged checkpoint"):
        np.testing.assert_equal(Checkpoints(directory).restore(make_states(0)), make_states(0))


def test_restore_raises_when_shapes_differ(directory):
    save_steps(directory, 1)
    with pytest.raises(RunError, match="cannot read the checkpoint"):
        Checkpoints(directory).restore(make_states(0) | {"weights": np.zeros(3)})


def test_load_arrays_detects_bit_flip_truncation_or_loss_of_any_file(tmp_path):
    save_arrays(tmp_path / "weights", make_states(1))
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    assert len(files) >= 5
    rng = np.random.default_rng(0)
    for path in files:
        original = path.read_bytes()
        variants = [original[: len(original) // 2 + 1], b""]
        for bit in rng.integers(8 * len(original) - 8, size=8):
            variants.append(bytearray(original))
            variants[-1][bit // 8] ^= 1 << bit % 8
        for variant in variants:
            path.write_bytes(variant)
            with pytest.raises(ChecksumError):
                load_arrays(tmp_path / "weights")
        path.write_bytes(original)
    np.testing.assert_equal(load_arrays(tmp_path / "weights"), make_states(1))
    (tmp_path / "weights/_METADATA").unlink()
    with pytest.raises(ChecksumError, match="weights/_METADATA is missing"):
        load_arrays(tmp_path / "weights")


def test_restore_returns_small_and_large_arrays_with_their_types(tmp_path):
    states = {
        "large": np.arange(2**19, dtype=np.float32),
        "flags": np.array([[True, False]]),
        "moments": np.arange(3).astype(jnp.bfloat16),
        "empty": np.zeros((2, 0), np.int32),
    }
    Checkpoints(LocalDirectory(str(tmp_path))).save(1, states)
    template = {name: np.zeros_like(array) for name, array in states.items()}
    restored = Checkpoints(LocalDirectory(str(tmp_path))).restore(template)
    for name, array in states.items():
        np.testing.assert_array_equal(restored[name], array, strict=True)
