"""Two processes with two devices each, on loopback only and with cluster detection disabled."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pandas as pd
import pytest

import distirl_jax as distirl
from distirl_jax import distributed
from distirl_jax.cli.main import main
from tests import problems

DEMOS, CONFIG = (
    problems.make_choice_demos(),
    problems.make_config(steps=30, critic_learning_rate=0.05),
)
OPTIONS = {"seeds": 5, "optimizer": problems.build_sgd, "checkpoint_every": 10}

JOB_SCRIPT = """
import json, pathlib, signal, sys
import distirl_jax as distirl
directory, coordinator, process_id = sys.argv[1], sys.argv[2], int(sys.argv[3])
distirl.connect(coordinator, 2, process_id)
from distirl_jax.training.sharding import DeviceLayout
from tests.training.test_distributed import CONFIG, DEMOS, OPTIONS

def try_fit(name, demos=DEMOS, **options):
    try:
        model = distirl.fit(demos, CONFIG, out=f"{directory}/{name}", **OPTIONS, **options)
        return float(model.reward("hall", "left").mean)
    except (distirl.DistIRLError, KeyboardInterrupt) as error:
        return repr(error)

steps, results = [], {}
results["seeds"] = try_fit("seeds", on_progress=lambda progress: steps.append(progress.step))
results["batch"] = try_fit("batch", parallel="batch")
results["not_empty"] = try_fit("seeds")
results["finished"] = try_fit("seeds", resume=True)
results["other_data"] = try_fit("unused", DEMOS.first(39 + process_id))
results["other_seed"] = try_fit("unused", seed=process_id)
distirl.sweep(DEMOS, CONFIG, {"discount": [0.5, 0.99]}, out=f"{directory}/sweep", **OPTIONS)

if process_id == 1:  # Only this host is interrupted, during the first chunk.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gather_runs = DeviceLayout.gather_runs
    def interrupt_and_gather(*arguments):
        DeviceLayout.gather_runs = gather_runs
        signal.raise_signal(signal.SIGINT)
        return gather_runs(*arguments)
    DeviceLayout.gather_runs = interrupt_and_gather
results["interrupted"] = try_fit("interrupted")
pathlib.Path(directory, f"{process_id}.json").write_text(json.dumps(results | {"steps": steps}))
"""

SHUTDOWN_SCRIPT = """
import sys, time
import distirl_jax as distirl
from distirl_jax import distributed
distirl.connect(sys.argv[1], 2, int(sys.argv[2]), peer_timeout=4)
if sys.argv[3] == "primary_continues":
    time.sleep(6 if distributed.is_primary_process() else 0)
elif distributed.is_primary_process():
    print("waiting", flush=True)
    distributed.all_gather_json(None)
else:
    print("raising", flush=True)
    raise ValueError
"""


@contextlib.contextmanager
def start_processes(get_arguments):
    """Starts two interpreters with `get_arguments(coordinator, process_id)`."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{unused_socket.getsockname()[1]}"
    options = {
        "env": os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
        "cwd": Path(__file__).parents[2],
        "text": True,
    } | dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with contextlib.ExitStack() as stack:
        processes = []
        for process_id in range(2):
            command = [sys.executable, *get_arguments(coordinator, str(process_id))]
            processes.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(processes[-1].kill)
        yield processes


@pytest.fixture(scope="module")
def job_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hosts")
    with start_processes(lambda *arguments: ["-c", JOB_SCRIPT, directory, *arguments]) as processes:
        for process in processes:
            _, stderr = process.communicate(timeout=600)
            assert process.returncode == 0, stderr
    return directory


@pytest.fixture(scope="module")
def host_results(job_directory):
    return [json.loads((job_directory / f"{index}.json").read_text()) for index in range(2)]


@pytest.fixture(scope="module")
def expected():
    return distirl.fit(DEMOS, CONFIG, **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["seeds", "batch", "sweep/1_discount=0.99"])
def test_fit_on_two_hosts_equals_one_device(job_directory, expected, name):
    model = distirl.load(job_directory / name)
    assert (model.run_info["devices"], model.run_info["hosts"]) == (4, 2)
    problems.assert_close(model, expected)
    assert len(pd.read_csv(job_directory / name / "metrics.csv")) == 3 * 5


@pytest.mark.slow
def test_fit_returns_model_on_every_host(host_results):
    primary, secondary = host_results
    assert isinstance(primary["seeds"], float)
    assert primary["seeds"] == secondary["seeds"] == secondary["finished"]


@pytest.mark.slow
def test_fit_reports_progress_only_on_primary_host(host_results):
    assert [results["steps"] for results in host_results] == [[10, 20, 30], []]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("not_empty", "not empty"),
        ("other_data", "process 1 differs from process 0: episodes is 40, not 39; data_finger"),
        ("other_seed", "seed is 1, not 0"),
        ("interrupted", "KeyboardInterrupt"),
    ],
)
def test_fit_raises_on_every_host_when_one_fails(job_directory, host_results, name, message):
    assert all(message in results[name] for results in host_results)
    assert not (job_directory / "unused").exists()


@pytest.mark.slow
def test_checkpoint_from_two_hosts_resumes_on_one_device(job_directory, expected):
    resumed = distirl.fit(DEMOS, CONFIG, out=job_directory / "interrupted", resume=True, **OPTIONS)
    assert (resumed.run_info["resumed_from_step"], resumed.run_info["devices"]) == (10, 1)
    problems.assert_close(resumed, expected)


@pytest.mark.slow
def test_train_command_fails_when_peer_is_killed(tmp_path):
    table = pd.DataFrame({"episode": 0, "state": DEMOS.observations, "action": DEMOS.actions})
    table.to_csv(tmp_path / "demos.csv", index=False)

    def get_arguments(coordinator, process_id):
        flags = {"data": tmp_path / "demos.csv", "out": tmp_path / "run", "steps": 10**8}
        flags |= {"coordinator": coordinator, "num_processes": 2, "process_id": process_id}
        flags |= {"algorithm": "bc", "seeds": 4, "peer_timeout": 10}
        return ["-m", "distirl_jax", "train", *(f"--{name}={x}" for name, x in flags.items())]

    with start_processes(get_arguments) as (primary, secondary):
        assert any("Training on cpu" in line for line in primary.stderr)
        secondary.kill()
        _, stderr = primary.communicate(timeout=120)
    assert primary.returncode != 0
    assert "a collective operation failed" in stderr or "heartbeat" in stderr


@pytest.mark.slow
@pytest.mark.parametrize(("event", "fails"), [("primary_continues", False), ("peer_raises", True)])
def test_shutdown_waits_only_for_healthy_peers(event, fails):
    with start_processes(
        lambda *arguments: ["-c", SHUTDOWN_SCRIPT, *arguments, event]
    ) as processes:
        for process in processes:
            stdout, stderr = process.communicate(timeout=120)
            assert bool(process.returncode) == fails, stderr
            assert not fails or "waiting" in stdout or "raising" in stdout


def test_translate_collective_errors_quotes_cause(monkeypatch):
    monkeypatch.setattr("jax.process_count", lambda: 2)
    with (
        pytest.raises(distirl.DistIRLError, match=r"ncclAllReduce failed: driver too old$"),
        distributed.translate_collective_errors(),
    ):
        raise jax.errors.JaxRuntimeError("INTERNAL: ncclAllReduce failed:\n  driver too old")


@pytest.mark.parametrize(
    ("flags", "detection_method", "bind_address"),
    [
        ("--detect_hosts", None, None),
        ("--coordinator=node:1 --num_processes=2 --process_id=0", "deactivate", None),
        ("--coordinator=localhost:1 --num_processes=2 --process_id=0", "deactivate", "localhost:1"),
    ],
)
def test_connect_detects_cluster_only_on_request(
    monkeypatch, capsys, flags, detection_method, bind_address
):
    calls = []

    def initialize(*_, **options):
        calls.append((options["cluster_detection_method"], options["coordinator_bind_address"]))
        raise RuntimeError("a mock")

    monkeypatch.setattr("jax.distributed.initialize", initialize)
    for line in (flags, "--num_processes=2"):
        with pytest.raises(SystemExit):
            main(["train", "--data=unread", "--out=unused", *line.split()])
    assert calls == [(detection_method, bind_address)]
    assert "coordinator=HOST:PORT" in capsys.readouterr().err
