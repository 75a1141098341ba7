"""Histories of labels and of vectors, against hand-worked values and a running buffer."""

import json

import numpy as np
import pytest

import distirl_jax as distirl
from distirl_jax.data import history
from distirl_jax.data.arrays import take_rows
from distirl_jax.data.encoders import Encoders
from distirl_jax.errors import DataError


def build_sequences(*sequences, **fields):
    """Returns one episode for each sequence of labels, in which the action is the next label."""
    states = [label for sequence in sequences for label in sequence[:-1]]
    next_states = [label for sequence in sequences for label in sequence[1:]]
    timeouts = [i == len(x) - 2 for x in sequences for i in range(len(x) - 1)]
    return distirl.Demonstrations.from_arrays(
        states, next_states, next_observations=next_states, timeouts=timeouts, **fields
    )


def fit_encoder(demos, length):
    return history.fit_history_encoder(Encoders.fit(demos).observations, [demos], length)


def test_add_history_restarts_names_at_episode_start():
    demos = build_sequences([57, 116, 57, 28], [116, 57])
    stacked = history.add_history(demos, fit_encoder(demos, 3))
    assert stacked.observations.tolist() == ["57", "57>116", "57>116>57", "116"]
    assert stacked.next_observations.tolist() == ["57>116", "57>116>57", "116>57>28", "116>57"]
    assert stacked.continues.tolist() == demos.continues.tolist()


def test_add_history_restarts_names_after_gap():
    demos = build_sequences(list("abcab"), gaps=[0, 1, 0, 0])
    stacked = history.add_history(demos, fit_encoder(demos, 2))
    assert stacked.observations.tolist() == ["a", "a>b", "c", "c>a"]


def test_add_history_changes_nothing_when_applied_twice():
    demos = build_sequences(list("abc"), list("cab"))
    encoder, mask = fit_encoder(demos, 2), np.array([False, True])
    selected = history.add_history(history.add_history(demos, encoder).select(mask), encoder)
    assert selected.observations.tolist() == ["c", "c>a"]
    assert history.remove_history(selected).observations.tolist() == ["c", "a"]


def test_fit_history_encoder_keeps_only_occurring_histories_and_suffixes():
    encoder = fit_encoder(build_sequences(list("abca")), 3)
    assert encoder.labels.tolist() == ["a", "a>b", "a>b>c", "b", "b>c", "b>c>a", "c", "c>a"]
    assert encoder.labels[encoder.suffixes[5]].tolist() == ["a", "c>a", "b>c>a"]


@pytest.mark.parametrize("last_step", ["terminals", "timeouts"])
def test_fit_history_encoder_invents_no_history_when_next_observation_is_missing(last_step):
    flags = {"timeouts": [0, 0], last_step: [0, 1]}
    demos = distirl.Demonstrations.from_arrays(list("ab"), [0, 1], **flags)
    assert fit_encoder(demos, 2).labels.tolist() == ["a", "a>b", "b"]


def test_fit_history_encoder_uses_another_separator_when_label_contains_default():
    demos = build_sequences(["a>b", "a", "b", "a>b"])
    assert fit_encoder(demos, 2).labels.tolist() == ["a", "a>b", "a>b→a", "a→b", "b", "b→a>b"]


def test_fit_history_encoder_raises_when_states_exceed_limit(monkeypatch):
    monkeypatch.setattr(history, "MAX_HISTORY_STATES", 5)
    with pytest.raises(DataError, match="history=3 gives more than the limit of 5 states"):
        fit_encoder(build_sequences(list("abca")), 3)


def test_encode_backs_off_to_longest_suffix_when_history_is_unseen():
    encoder = fit_encoder(build_sequences(list("abca")), 3)
    names = ["a>b>c", "c>b>c", "a>c", "new>a>b", "a>new>c", "c>a>b>c"]
    expected = ["a>b>c", "b>c", "c", "a>b", "c", "a>b>c"]
    assert encoder.decode(encoder.encode(names)[0]).tolist() == expected


def test_encode_raises_when_last_label_is_unknown():
    with pytest.raises(DataError, match="unknown label 'a>new'"):
        fit_encoder(build_sequences(list("abca")), 2).encode("a>new")


def test_encode_raises_when_given_single_observation():
    with pytest.raises(DataError, match=r"a name such as '1>2'.*build_state"):
        fit_encoder(build_sequences([1, 2]), 2).encode(1)


def test_lookup_rejects_unknown_label_that_resembles_history():
    encoder = fit_encoder(build_sequences(list("abca")), 2)
    states = history.add_history(build_sequences(["a>b", "c", "a"]), encoder).observations
    assert encoder.lookup(states)[1].tolist() == [False, True]


def test_add_history_repeats_first_vector_at_episode_start():
    observations = np.arange(5.0)[:, None]
    demos = distirl.Demonstrations.from_arrays(observations, np.zeros(5), episode_length=3)
    stacked = history.add_history(demos, fit_encoder(demos, 3))
    expected = [[0, 0, 0], [0, 0, 1], [0, 1, 2], [3, 3, 3], [3, 3, 4]]
    assert stacked.observations[..., 0].tolist() == expected
    assert stacked.next_observations[stacked.has_next, :, 0].tolist() == [
        expected[i] for i in (1, 2, 4)
    ]


def sample_observations(kind):
    rng = np.random.default_rng(0)
    return {
        "integers": rng.integers(9, 12, 40),
        "text": rng.choice(["", "x>", ">y"], 40),
        "scalars": rng.normal(size=40),
        "dict": {"arm": rng.normal(5, 2, (40, 2, 3)), "grip": rng.normal(size=40)},
    }[kind]


@pytest.mark.parametrize("kind", ["integers", "text", "scalars", "dict"])
def test_history_windows_agree_with_add_history_after_json_round_trip(kind):
    demos = distirl.Demonstrations.from_arrays(
        sample_observations(kind), np.arange(40) % 2, episode_length=8
    )
    encoders = Encoders.fit(demos)
    encoder = fit_encoder(demos, 3)
    expected, _ = encoder.encode(history.add_history(demos, encoder).observations)
    stored = json.dumps(Encoders(encoder, encoders.actions, encoders.groups).to_json())
    restored = Encoders.from_json(json.loads(stored)).observations
    builder, windows = history.HistoryWindows(restored), None
    for step in range(8):  # The five episodes run side by side.
        encoded, _ = builder.base.encode(take_rows(demos.observations, slice(step, None, 8)))
        windows = (
            builder.shift_windows(windows, encoded) if step else builder.start_windows(encoded)
        )
        np.testing.assert_array_equal(builder.get_states(windows), expected[step::8])
    state = history.build_state(take_rows(demos.observations, slice(8, 10)), restored)
    np.testing.assert_array_equal(restored.encode(state)[0][0], expected[9])
    np.testing.assert_allclose(
        *(x.encode(demos.observations)[0] for x in (restored.base, encoders.observations))
    )


@pytest.mark.parametrize("observations", [[], 3, "a"])
def test_build_state_raises_when_observations_are_no_sequence(observations):
    with pytest.raises(DataError, match="expected a sequence"):
        history.build_state(observations, fit_encoder(build_sequences([3, 4]), 2))
