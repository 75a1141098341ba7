import json
import struct
import sys
import types

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import distirl_jax as distirl
from distirl_jax.storage.remote import open_directory
from distirl_jax.training.loop import Progress
from distirl_jax.training.metrics import open_metric_log
from distirl_jax.training.options import RunOptions


def open_log(path, first_step, wandb_project=None):
    run = types.SimpleNamespace(
        directory=path and types.SimpleNamespace(files=open_directory(path)),
        problem=types.SimpleNamespace(config=distirl.Config(risk="cvar:0.25")),
        seeds=[7, 8],
        first_step=first_step,
    )
    return open_metric_log(run, wandb_project)


def write_losses(path, first_step, losses_by_step, name="loss", wandb_project=None):
    with open_log(path, first_step, wandb_project) as log:
        for step, losses in losses_by_step.items():
            log.write_progress(Progress(step, 300, {name: np.array(losses)}))


def read_scalars(path):
    """Parses TFRecords: an 8-byte length, a 4-byte CRC, the data and another 4-byte CRC."""
    (events_file,) = path.glob("tensorboard/events.out.tfevents.*")
    contents, scalars = events_file.read_bytes(), []
    while contents:
        (length,) = struct.unpack_from("<Q", contents)
        event = Event.FromString(contents[12 : 12 + length])
        scalars += [(event.step, value.tag, value.simple_value) for value in event.summary.value]
        contents = contents[16 + length :]
    return scalars


def test_metric_log_replaces_rows_after_first_step(tmp_path):
    write_losses(tmp_path, 0, {100: [1.0, 2.0], 200: [9.0, 9.0]})
    write_losses(tmp_path, 100, {200: [0.5, np.nan]})
    lines = ["step,seed,loss", "100,7,1.0", "100,8,2.0", "200,7,0.5", "200,8,nan"]
    assert (tmp_path / "metrics.csv").read_text().splitlines() == lines
    scalars = [(100, "loss/seed_7", 1.0), (100, "loss/seed_8", 2.0), (200, "loss/seed_7", 0.5)]
    assert read_scalars(tmp_path) == scalars


def test_metric_log_adds_column_when_resumed_run_logs_another_metric(tmp_path):
    write_losses(tmp_path, 0, {100: [1.0, 2.0]})
    write_losses(tmp_path, 100, {200: [3.0, 4.0]}, name="kl")
    write_losses(tmp_path, 200, {})
    lines = ["step,seed,loss,kl", "100,7,1.0,", "100,8,2.0,", "200,7,,3.0", "200,8,,4.0"]
    assert (tmp_path / "metrics.csv").read_text().splitlines() == lines
    assert read_scalars(tmp_path)[1:3] == [(100, "loss/seed_8", 2.0), (200, "kl/seed_7", 3.0)]


@pytest.fixture
def wandb_directory(tmp_path, monkeypatch):
    """Keeps Weights & Biases offline, without error reports, and out of the home directory."""
    directory = tmp_path / "wandb_home"
    directory.mkdir()
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR", "ARTIFACT_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(directory))
    import wandb

    yield directory
    wandb.teardown()


def read_wandb_runs(directory):
    """Parses the offline logs: a 7-byte header, then records with a CRC, a length and a type."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()  # The service flushes the logs when it exits.
    runs = {}
    for path in directory.glob("wandb/offline-run-*/run-*.wandb"):
        contents, records = path.read_bytes()[7:], []
        while contents:
            (length,) = struct.unpack_from("<H", contents, 4)
            records.append(Record.FromString(contents[7 : 7 + length]))
            contents = contents[7 + length :]
        run = next(record.run for record in records if record.HasField("run"))
        history = [
            {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}
            for record in records
            if record.HasField("history")
        ]
        scalars = [(x["_step"], k, v) for x in history for k, v in x.items() if k[0] != "_"]
        runs[run.display_name] = (
            run,
            sorted(scalars),
            {x.WhichOneof("record_type") for x in records},
        )
    return runs


def test_metric_log_sends_whole_curves_and_settings_to_wandb(tmp_path, wandb_directory):
    (path := tmp_path / "resumed").mkdir()
    write_losses(path, 0, {100: [1.0, 2.0], 200: [9.0, 9.0]})
    with open_log(None, 0, "study") as other_log:  # As in a sweep, two runs are open together.
        write_losses(path, 100, {200: [0.5, np.nan]}, wandb_project="study")
        other_log.write_progress(Progress(5, 5, {"kl": np.array([3.0, 4.0])}))
    runs = read_wandb_runs(wandb_directory)
    assert runs[""][1] == [(5, "kl/seed_7", 3.0), (5, "kl/seed_8", 4.0)]
    run, scalars, record_types = runs["resumed"]
    assert scalars == read_scalars(path)
    settings = {item.key: json.loads(item.value_json) for item in run.config.update}
    assert (run.project, settings["risk"], settings["seeds"]) == ("study", "cvar:0.25", [7, 8])
    assert not record_types & {"environment", "files", "output_raw", "stats"}
    assert not run.host


def test_run_options_raise_when_wandb_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(distirl.DistIRLError, match=r"install distirl_jax\[wandb\]"):
        RunOptions(wandb_project="study")
