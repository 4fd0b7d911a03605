"""Two real processes on loopback; and, with JAX's side mocked, how a job is found."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jaxlm
from jaxlm.cli import startup
from jaxlm.cli.options import Cluster
from jaxlm.runtime import internals, job
from tests.cli.running import run
from tests.cli.test_process import PIPES
from tests.models import TEXT

# Each process runs the commands one after another, which saves starting JAX for each.
PROGRAM = """
import sys
import numpy as np
from jaxlm import cli
from jaxlm.cli import options, startup
from jaxlm.io import outputs
from jaxlm.runtime import cluster

address, own, *commands = sys.argv[1:]
flags = f"--device cpu --coordinator {address} --processes 2 --process-id {own}"
with startup.ending_together():
    for command in commands:
        try:
            cli.run(f"{command} {flags}".split())
        except SystemExit as stop:
            assert not stop.code
    startup.start_cluster("cpu", options.Cluster(None, address, 2, int(own)))
    size = 20_000 if commands else 2  # the large one goes by the devices, not the coordinator
    vectors = [np.arange(3), np.arange(size) << 40]
    assert all(map(np.array_equal, cluster.gather(vectors[int(own)]), vectors))
    with outputs.replacing(f"{own}/unfinished", outputs.BYTES):
        cluster.wait()
        print("writing", flush=True)
        while True:
            cluster.wait() if own == "0" else input()
"""
MLP = "--epochs 2 --batch-size 8 --context 3 --embedding 4 --hidden 8"
COMMANDS = [
    "count first second --order 2 --out {}/counts",
    "train ngram first second --order 2 --out {}/ngram.jaxlm",
    f"train mlp first second {MLP} --holdout 0.3 --checkpoint {{0}}/run --out {{0}}/mlp.jaxlm",
    "eval model text --json",
    "sample model --max-length 9",
]


@contextlib.contextmanager
def pair(commands):
    """Each writes to the folder of its number."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {"JAXLM_TIMEOUT": "8"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with contextlib.ExitStack() as stack:
        processes = []
        for own in "01":
            os.mkdir(own)
            arguments = [sys.executable, "-c", PROGRAM, address, own]
            arguments += [command.format(own) for command in commands]
            process = subprocess.Popen(arguments, env=os.environ | settings, text=True, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def until_writing(process):
    lines = []
    while (line := process.stdout.readline()) != "writing\n":
        assert line, process.stderr.read()
        lines.append(line)
    return "".join(lines)


def last_words(process):
    assert process.wait(timeout=60) == 1
    errors = process.stderr.read()
    assert "Traceback" not in errors, errors
    return errors.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpu", "brisk_children")
def test_two_processes_give_what_one_gives_and_fail_together():
    lines = TEXT.splitlines(keepends=True)
    Path("first").write_text("".join(lines[:3]))
    Path("second").write_text("".join(lines[3:]))
    os.mkdir("alone")
    with pair(COMMANDS) as (first, second):
        alone = [run(*command.format("alone").split(), "--device", "cpu") for command in COMMANDS]
        printed, silent = until_writing(first), until_writing(second)
        second.kill()
        assert last_words(first).startswith("error: Process 1 was silent for 8 seconds.")
        assert (silent, second.stderr.read()) == ("", "")
    assert sorted(os.listdir("0")) == ["counts", "mlp.jaxlm", "ngram.jaxlm", "run"]
    assert not [name for name in os.listdir("1") if not name.startswith(".")]

    assert printed.count("2 x cpu in 2 processes") == 4
    assert printed.replace("2 x cpu in 2 processes", "cpu").endswith(alone[3].out + alone[4].out)
    for name in "counts", "ngram.jaxlm":
        assert Path("0", name).read_bytes() == Path("alone", name).read_bytes()
    networks = (jaxlm.TextModel.load(f"{folder}/mlp.jaxlm").model for folder in ("0", "alone"))
    for shared, single in zip(*map(jax.tree.leaves, networks), strict=True):
        np.testing.assert_allclose(shared, single, atol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpu", "brisk_children")
def test_the_first_is_killed():
    with pair([]) as (first, second):
        until_writing(first), until_writing(second)
        first.kill()
        if jax.__version_info__ < (0, 12):  # which aborts the process before Python can act
            assert second.wait(timeout=60) != 0
            return
        assert last_words(second).startswith("error: Process 0, the coordinator, no longer answers")
    assert os.listdir("1") == []


@pytest.fixture
def initialize(monkeypatch):
    """Left alone, JAX's search for a cluster may ask a cloud's metadata server."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "TPU_", "CUDA_"))]:
        monkeypatch.delenv(name)
    with (
        mock.patch("jax.distributed.initialize") as mocked,
        mock.patch("jaxlm.runtime.job.Watcher"),
        mock.patch("jaxlm.cli.startup._watcher"),
        mock.patch("jax.config.update"),
    ):
        yield mocked


SLURM = dict.fromkeys(job.SLURM_VARIABLES, "0") | {"SLURM_NTASKS": "4"}
SECOND_TASK = SLURM | {"SLURM_STEP_NUM_NODES": "1", "SLURM_LOCALID": "1"}
ONE_GPU, TWO_GPUS = ({"CUDA_VISIBLE_DEVICES": ids} for ids in ("3", "2,3"))


@pytest.mark.parametrize(
    ("variables", "on_tpu", "expected"),
    [
        ({}, False, None),
        (SLURM | {"SLURM_NTASKS": "1"}, False, None),
        (SLURM | {"SLURM_STEP_NUM_NODES": "2"}, False, ("slurm", None)),
        (SLURM | {"SLURM_STEP_NUM_NODES": "4"}, False, ("slurm", ())),
        (SECOND_TASK | ONE_GPU, False, ("slurm", ())),
        (SECOND_TASK | ONE_GPU | {"JAX_LOCAL_DEVICE_IDS": "0"}, False, ("slurm", None)),
        (SECOND_TASK | TWO_GPUS, False, ("slurm", None)),
        (SECOND_TASK | TWO_GPUS | {"SLURM_GPUS_PER_TASK": "2"}, False, ("slurm", ())),
        # With --gpu-bind=none a task also sees the GPUs of the others.
        (SECOND_TASK | TWO_GPUS | {"SLURM_GPUS_PER_TASK": "1"}, False, ("slurm", None)),
        ({}, True, (None, None)),
        ({"TPU_SKIP_MDS_QUERY": "1"}, True, None),
    ],
)
def test_finding_a_job(variables, on_tpu, expected, initialize, monkeypatch):
    monkeypatch.setattr("jax._src.cloud_tpu_init.running_in_cloud_tpu_vm", on_tpu)
    with mock.patch.dict(os.environ, variables):
        startup.join_job("auto", Cluster(devices="all"))
    names = "cluster_detection_method", "local_device_ids"
    calls = [tuple(map(call.kwargs.get, names)) for call in initialize.call_args_list]
    assert calls == [expected] * bool(expected)


def test_more_tasks_than_gpus(initialize):
    with mock.patch.dict(os.environ, SECOND_TASK | TWO_GPUS | {"SLURM_LOCALID": "2"}):
        with pytest.raises(jaxlm.InputError, match=r"at least 3 Slurm tasks.* sees 2 GPUs"):
            startup.join_job("auto", Cluster(devices="all"))
        startup.join_job("cpu", Cluster(devices="all"))
    initialize.assert_called_once()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terminal", "new_group", "joins"),
    [(True, True, False), (True, False, True), (False, True, True)],
    ids=["typed into srun --pty bash", "srun --pty jaxlm", "srun within srun --pty bash"],
)
def test_an_interactive_shell_has_no_peers(terminal, new_group, joins):
    """A session leader starts the command as Slurm or a shell would. Nothing is joined."""
    probe = "from jaxlm.runtime import job; print(job.find('cpu', None, None, None) is not None)"
    leader = f"""
import os, subprocess, sys
if {terminal}:
    ends = os.openpty()
    os.open(os.ttyname(ends[1]), os.O_RDWR)  # it becomes the controlling terminal
subprocess.run([sys.executable, "-c", {probe!r}], process_group=0 if {new_group} else None)
"""
    variables = os.environ | SLURM | {"SLURM_PTY_PORT": "1"}
    done = subprocess.run(
        [sys.executable, "-c", leader], env=variables, start_new_session=True, **PIPES
    )
    assert done.stdout == f"{joins}\n", done.stderr


def test_no_job_is_sought_without_devices(initialize):
    with mock.patch.dict(os.environ, SLURM):
        assert run("eval", "model", "text").status == 0
    initialize.assert_not_called()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--devices 0", "whole number from 1, or all"),
        ("--devices 99999", "ask for fewer"),
        ("--devices 2 --device cpu:1", "is one device"),
        ("--processes 2", "add --coordinator and --process-id"),
        ("--coordinator localhost --processes 2 --process-id 1", "host and a free port"),
        ("--coordinator {} --processes 2 --process-id 2", "--process-id"),
        ("--coordinator {} --processes 0 --process-id 0", "--processes"),
        ("--coordinator {} --processes 2 --process-id 0", "another port"),
    ],
)
def test_bad_flags(flags, said, initialize):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = run("sample", "model", *flags.format(address).split())
    assert (done.status, done.out, said in done.err) == (1, "", True), done.err
    initialize.assert_not_called()


def test_standard_input_is_not_shared():
    with mock.patch("jaxlm.runtime.cluster.process_count", return_value=2):
        done = run("score", "model", stdin="the cat\n")
    assert (done.status, "cannot share standard input" in done.err) == (1, True)


def test_a_private_name_that_jax_has_moved(monkeypatch):
    assert internals.place_in_job() == (0, 1)
    monkeypatch.delattr("jax._src.cloud_tpu_init.running_in_cloud_tpu_vm")
    with pytest.raises(ImportError, match=r"running_in_cloud_tpu_vm, which JAX .* does not have"):
        internals.is_cloud_tpu_vm()
