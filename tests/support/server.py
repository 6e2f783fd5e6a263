"""A real server process on loopback."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import openai

from tests.support.waiting import until

KEY = "secret"


def client_of(process):
    """Waits until it is ready."""
    log = []
    for line in process.stderr:
        if found := re.search(r"at (http://127\.0\.0\.1:\d+/v1)", line):
            http = openai.DefaultHttpxClient(trust_env=False)  # so that no proxy is asked
            return openai.OpenAI(base_url=found[1], api_key=KEY, max_retries=0, timeout=120, http_client=http)
        log.append(line)
    raise AssertionError("".join(log))


def compilations_once_warm(client):
    """Waits until the server's own programs are compiled, and gives its count of compilations."""

    def metrics():
        return client.get(str(client.base_url.join("/metrics")), cast_to=str)

    until(lambda: "jaxllm_programs_compiling 0.0" in metrics(), seconds=300, pause=0.1)
    return float(re.search(r"^jaxllm_compilations_total (.*)", metrics(), re.MULTILINE)[1])


@contextmanager
def serving(model, *flags):
    command = [sys.executable, "-m", "jaxllm", "serve", model, "--port", 0, "--model-name", "model", *flags]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAXLLM_API_KEY": KEY}
    process = subprocess.Popen(list(map(str, command)), env=environment, stderr=subprocess.PIPE, text=True)
    try:
        yield process, client_of(process)
    finally:
        process.kill()
        assert "Traceback" not in process.communicate()[1]
