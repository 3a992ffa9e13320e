"""`vllm serve`, on loopback, as the guide has it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from engines import OPTIONS, OURS, SMOLLM, stories

START_SECONDS = 600


def flags(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def wait_for(server, port, log):
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        if "Application startup complete" in log.read_text():
            return
        time.sleep(0.5)
    pytest.fail(f"no server on port {port}:\n{log.read_text()}")


@pytest.fixture
def server(tmp_path):
    """Its address and its log."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {**OPTIONS, "attention_backend": OURS, "host": "127.0.0.1", "port": port}
    command = [Path(sys.executable).with_name("vllm"), "serve", SMOLLM, *flags(options)]
    log = tmp_path / "log"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        wait_for(process, port, log)
        yield f"http://127.0.0.1:{port}", log
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def test_completions_equal_the_stock_back_ends(server, stock_smollm):
    address, log = server
    body = {
        "prompt": stories(),
        "temperature": 0,
        "max_tokens": 12,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    request = urllib.request.Request(
        f"{address}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        choices = json.load(response)["choices"]
    assert [choice["token_ids"] for choice in choices] == stock_smollm.tokens
    assert "Using cascadekv" in log.read_text()
