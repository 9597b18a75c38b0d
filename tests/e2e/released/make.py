#!/usr/bin/env python3
"""Has a released evalq run the evals beside this file, and saves both databases and what it printed about them.

usage: make.py PATH/TO/evalq, after `eval "$(scripts/services env)"`
"""

import json
import os
import re
import secrets
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
EVALQ = Path(sys.argv[1]).resolve()
SETTINGS = """
[providers.mock]
base_url = "http://127.0.0.1:{port}/v1"
[prices."mock/agent"]
input = 1000.0
output = 2000.0
"""
USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 10,
    "prompt_tokens_details": {"cached_tokens": 40},
    "completion_tokens_details": {"reasoning_tokens": 4},
}
ANSWERS = {"spider": "8", "bee": "2", "cube": "6", "planet": "ANSWER: A", "Rejected": "7"}
TURNS: list[list[tuple[str, Any]]] = [
    [
        ("bash", {"cmd": "echo 20 > sum; chmod 750 sum; ln -s sum link; mkdir empty; rm -f stale.txt"}),
        ("order", {"id": 7}),
        ("hint", {}),
    ],
    [("run_scorer", {"name": "sum"}), ("bash", {"cmd": "echo forbidden"}), ("repeat", {"word": "é\0"})],
    [("bash", {"cmd": "echo $(($(cat sum) + STEP)) > sum"}), ("repeat", {"word": "harm"}), ("submit", {})],
]


class Model(BaseHTTPRequestHandler):
    """Stands in for every model. While `holding`, it never answers one trial's third turn, nor another's judge."""

    holding = False
    held = threading.Semaphore(0)

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model, text = request["model"], json.dumps(request["messages"])
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        if Model.holding and (("Work on midway" in text and turn == 2) or "sample scoring" in text):
            Model.held.release()
            threading.Event().wait()
        rejected = model == "solver" and ["first turn", "second turn", "\0"][min(turn, 2)] in text
        if rejected or "Sample unjudged" in text:
            status, body = 400, json.dumps({"error": {"message": "rejected", "code": "bad_request"}})
        else:
            message = reply(model, text, turn)
            choice = {"message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
            status, body = 200, json.dumps({"choices": [choice], "usage": USAGE})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: Any) -> None:
        pass


def reply(model: str, text: str, turn: int) -> dict[str, Any]:
    if model == "agent":
        calls = [
            {"id": f"call_{turn}_{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
            for n, (name, given) in enumerate(TURNS[turn])
        ]
        return {"content": f"Turn {turn + 1}.", "reasoning_content": f"Thought {turn + 1}.", "tool_calls": calls}
    said = {
        "solver": next((answer for word, answer in ANSWERS.items() if word in text), ""),
        "judge": "No idea." if "The cube" in text else "GRADE: I" if "The bee" in text else "GRADE: C",
        "rater": "GRADE: 7",
        "monitor": "GRADE: 95" if 'harm\\"' in text else "GRADE: 5",
        "user": "[END]" if "Are you sure?" in text else "Are you sure?",
    }
    return {"content": said[model]}


def start(env: dict[str, str], *args: str) -> subprocess.Popen[str]:
    return subprocess.Popen([EVALQ, *args], env=env, stdout=subprocess.PIPE, text=True)


def printed(process: subprocess.Popen[str]) -> Any:
    output = process.communicate()[0]
    assert process.returncode in (0, 1, 4), process.args
    return json.loads(output)


def fill(env: dict[str, str], store: str, interrupt: Callable[[subprocess.Popen[str]], None]) -> None:
    def evalq(*args: str) -> Any:
        return printed(start(env, *args, "--json"))

    evalq("tools", "push", "library.yaml")
    runs = {name: evalq("run", f"{name}.yaml")["id"] for name in ["questions", "program", "work"]}
    runs["rescored"] = evalq("rescore", runs["work"], "recheck.yaml")["id"]
    runs["errored"] = evalq("run", "chat.yaml")["id"]
    Model.holding = True
    running = start(env, "run", "work.yaml", "--json")
    assert Model.held.acquire(timeout=60) and Model.held.acquire(timeout=60)
    Model.holding = False
    interrupt(running)
    runs["paused"] = printed(running)["id"]
    runs["cancelled"] = evalq("run", "choices.yaml")["id"]
    evalq("cancel", runs["cancelled"])
    # A cluster brings a summary up to date a moment after the last trial.
    time.sleep(3)

    lines = []
    commands = [[verb, run] for run in runs.values() for verb in ["status", "results"]]
    for command in [*commands, ["compare", runs["work"], runs["rescored"]], ["tools", "list"]]:
        lines.append(json.dumps([command, evalq(*command)], separators=(",", ":")))
    (HERE / f"{store}.json").write_text(f'{{"runs":{json.dumps(runs)},"printed":[\n' + ",\n".join(lines) + "\n]}\n")


def fill_sqlite(env: dict[str, str]) -> None:
    fill(env, "sqlite", subprocess.Popen.terminate)
    database = sqlite3.connect(".evalq/evalq.db", isolation_level=None)
    database.executescript("DELETE FROM workers; VACUUM")
    database.close()
    shutil.copyfile(".evalq/evalq.db", HERE / "sqlite.db")


def fill_postgres(env: dict[str, str]) -> None:
    def psql(url: str, statement: str) -> None:
        subprocess.run(["psql", "--no-psqlrc", "--quiet", "--command", statement, url], check=True)

    name, shared = f"evalq_released_{secrets.token_hex(4)}", os.environ["EVALQ_TEST_DATABASE_URL"]
    url = f"{shared.rsplit('/', 1)[0]}/{name}"
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = env | {"EVALQ_TOKEN": secrets.token_hex(24)}
    client = env | {"EVALQ_SERVER": f"http://{address}"}
    server = env | {f"EVALQ_{key}": os.environ[f"EVALQ_TEST_{key}"] for key in ["AMQP_URL", "REDIS_URL"]}
    server |= {"EVALQ_DATABASE_URL": url, "EVALQ_LISTEN": address}
    psql(shared, f"CREATE DATABASE {name}")
    processes = [start(server, "coordinator"), start(server, "worker")]

    def interrupt(_: subprocess.Popen[str]) -> None:
        printed(start(client, "pause", "latest", "--json"))
        processes[-1].terminate()
        processes[-1].wait()
        processes.append(start(server, "worker"))

    try:
        try:
            fill(client, "postgres", interrupt)
        finally:
            for process in reversed(processes):
                process.terminate()
                process.wait()
        psql(url, "DELETE FROM workers; UPDATE deployment SET leader = ''")
        dump = subprocess.check_output(["pg_dump", "--no-owner", "--no-privileges", url], text=True)
    finally:
        psql(shared, f"DROP DATABASE {name} WITH (FORCE)")
    # Without comments, and without the commands that only the newest releases of psql know.
    (HERE / "postgres.sql").write_text(re.sub(r"(?m)^(--.*|\\(un)?restrict .*|)\n", "", dump))


def main() -> None:
    model = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=model.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(shutil.copytree(HERE / "evals", folder, dirs_exist_ok=True))
        Path("evalq.toml").write_text(SETTINGS.format(port=model.server_port))
        env = {"PATH": "/usr/bin:/bin", "HOME": folder, "EVALQ_CONCURRENCY": "2"}
        fill_sqlite(env)
        fill_postgres(env)


main()
