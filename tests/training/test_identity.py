import json
from unittest import mock

import numpy as np
import pytest

from distirl_jax import Config
from distirl_jax.training import identity
from distirl_jax.training.identity import compute_data_fingerprint, restore_stored_defaults
from distirl_jax.training.options import RunOptions
from distirl_jax.training.problems import build_problems
from tests.problems import make_control_demos


def write_format_3_identity(directory, **settings):
    directory.mkdir(exist_ok=True)
    (directory / "start.json").write_text(json.dumps({"format_version": 3} | settings))


@pytest.mark.parametrize("names", [("distirl", "exact"), ("exact", "distirl")])
def test_restore_stored_defaults_reads_each_run_of_released_sweep(tmp_path, names):
    for directory in (tmp_path, *(tmp_path / name for name in names)):
        write_format_3_identity(directory)
    configs = {name: Config(algorithm=name) for name in names}
    restored = restore_stored_defaults(configs, RunOptions(out=tmp_path, resume=True))
    restored = dict(zip(names, restored, strict=True))
    assert restored["exact"].partial_pooling is False
    assert "partial_pooling" not in restored["distirl"].explicit_settings


def test_restore_stored_defaults_gives_unstarted_runs_only_shared_defaults(tmp_path):
    write_format_3_identity(tmp_path, discount=0.5, quantiles=7)
    configs = {preset: Config(preset=preset) for preset in ("default", "paper_literal")}
    restored = restore_stored_defaults(configs, RunOptions(out=tmp_path, resume=True))
    assert [(x.discount, x.quantiles) for x in restored] == [(0.5, 7), (0.5, 200)]


def test_compute_data_fingerprint_hashes_once_for_problems_on_the_same_data():
    demos = make_control_demos()
    first, second = build_problems(demos, [Config(discount=0.5), Config(discount=0.9)])
    subset = first.select_episodes(np.arange(demos.num_episodes) > 0)
    with mock.patch.object(identity, "_hash_arrays", wraps=identity._hash_arrays) as hash_arrays:
        fingerprints = [compute_data_fingerprint(x) for x in (first, second, subset)]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
    assert hash_arrays.call_count == 2
