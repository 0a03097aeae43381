"""The serving benchmark's worker for llama.cpp, with a stand-in that streams as llama-server does."""

import socket
import sys

import pytest

from bench.limiter.alone import window
from bench.limiter.systems import Bare
from bench.serving import PROMPT, TOKENS
from bench.serving.cases import Tenant, load
from tests.integration.sim.programs import wait_until

STAND_IN = """
import json, sys, time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

class Completion(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        read = 1 if asked["cache_prompt"] or fault == "cached" else len(asked["prompt"])
        self.send_response(400 if fault == "refused" else 200)
        self.end_headers()
        time.sleep(0.05)
        for _ in range(asked["n_predict"] - (fault == "short")):
            self.wfile.write(b'data: {"stop": false}\\n\\n')
        self.wfile.write(b'data: {"stop": true, "timings": {"prompt_n": %d}}\\n\\n' % read)

model = Path(sys.argv[sys.argv.index("--model") + 1])
if (fault := model.name) == "no-gpu":
    sys.exit("invalid device: CUDA0")
server = HTTPServer(("127.0.0.1", 0), Completion)
model.write_text(str(server.server_port))
print(f"srv: listening on http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
"""


def tenant(model):
    """The model's name is the stand-in's fault, and the stand-in writes its port there."""
    program = model.with_name("llama server")
    program.write_text(f"#!{sys.executable}{STAND_IN}")
    program.chmod(0o755)
    return Tenant(Bare(), "llama_cpp_server", arguments={"program": str(program), "model": str(model)})


def is_served(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_each_token_is_timed_and_the_server_ends_with_its_killed_worker(tmp_path):
    with tenant(model := tmp_path / "model") as server:
        server.receive()
        load(server)
        server.serve(window(0, 3), rest=0.2)
        first, *later = server.receive()["requests"][0]
        assert first >= 50
        assert len(later) == TOKENS
        port = int(model.read_text())
        assert is_served(port)
    wait_until(lambda: not is_served(port))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("no-gpu", "did not start:\ninvalid device: CUDA0"),
        ("refused", "refused the request"),
        ("cached", f"read 1 of {PROMPT} tokens"),
        ("short", f"gave {TOKENS} of {TOKENS + 1}"),
    ],
)
def test_a_server_that_does_other_work_gives_no_figures(tmp_path, capfd, fault, reason):
    with tenant(tmp_path / fault) as server:
        server.receive()
        with pytest.raises(RuntimeError, match="the worker ended"):
            load(server)
    assert reason in capfd.readouterr().err
