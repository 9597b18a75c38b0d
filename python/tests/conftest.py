"""A user's folder, a stand-in model and a cluster. The package under test is the installed wheel."""

import json
import os
import secrets
import socket
import subprocess
import sysconfig
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from support import until

BINARY = Path(sysconfig.get_path("scripts"), "evalq")
SERVICES = {name: os.environ.get(f"EVALQ_TEST_{name}") for name in ("DATABASE_URL", "AMQP_URL", "REDIS_URL")}


class Echo(BaseHTTPRequestHandler):
    """Replies with the prompt. `wait` is held until the gate opens, and `fail` is refused until then."""

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"][-1]["content"]
        if prompt == "wait":
            self.server.waiting.set()
            self.server.gate.wait()
        if prompt == "fail" and not self.server.gate.is_set():
            status, body = 400, {"error": {"message": "not today"}}
        else:
            choice = {"index": 0, "message": {"role": "assistant", "content": prompt}, "finish_reason": "stop"}
            status, body = 200, {"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Echo)
    server.gate, server.waiting = threading.Event(), threading.Event()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("EVALQ_", "OTEL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    address = f"http://127.0.0.1:{server.server_port}/v1"
    Path("evalq.toml").write_text(f"[providers.echo]\napi = 'openai-chat'\nbase_url = '{address}'\n")
    yield server
    server.gate.set()
    server.shutdown()
    server.server_close()


@pytest.fixture(params=["embedded", "cluster"])
def anywhere(request):
    if request.param == "cluster":
        request.getfixturevalue("cluster")


@pytest.fixture
def cluster(model, monkeypatch):
    assert all(SERVICES.values()), "the services are not named: use scripts/test"
    database = f"evalq_client_{secrets.token_hex(8)}"
    psql = ["psql", "--no-psqlrc", "--quiet", SERVICES["DATABASE_URL"], "--command"]
    subprocess.run([*psql, f"CREATE DATABASE {database}"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    monkeypatch.setenv("EVALQ_TOKEN", secrets.token_hex(20))
    env = os.environ | {f"EVALQ_{name}": url for name, url in SERVICES.items()}
    env["EVALQ_DATABASE_URL"] = urlsplit(SERVICES["DATABASE_URL"])._replace(path=database).geturl()
    env["EVALQ_LISTEN"] = f"{address[0]}:{address[1]}"
    processes = [subprocess.Popen([BINARY, role], env=env) for role in ("coordinator", "worker")]

    def listens():
        with socket.socket() as connection:
            return connection.connect_ex(address) == 0

    try:
        until(listens)
        monkeypatch.setenv("EVALQ_SERVER", f"http://{env['EVALQ_LISTEN']}")
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
        subprocess.run([*psql, f"DROP DATABASE {database} WITH (FORCE)"], check=True)
