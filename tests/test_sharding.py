"""Row- and batch-sharded input on four devices, and across two processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def run_all(*argument_lists):
    command = [sys.executable, Path(__file__).with_name("sharded_program.py")]
    options = {
        "env": os.environ | {"JAX_PLATFORMS": "cpu"},
        "stdout": subprocess.PIPE,
        "text": True,
    }
    processes = [subprocess.Popen([*command, *extra], **options) for extra in argument_lists]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes)
    return [output.count("ok ") for output in outputs]


@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
@pytest.mark.slow
def test_four_devices(axes):
    assert run_all([axes]) == [8]


@pytest.mark.slow
def test_shard_map_as_it_comes():
    assert run_all(["Manual"]) == [1]


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    assert run_all(["Auto", address, "0"], ["Auto", address, "1"]) == [3, 3]
