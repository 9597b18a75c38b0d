"""A whole agent in the standard library: the task arrives on stdin, and the model gets one tool, bash."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from typing import Any

BASH = {
    "name": "bash",
    "description": "Runs a shell command.",
    "parameters": {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]},
}


def ask(messages: list[Any]) -> Any:
    body = {"model": os.environ["EVALQ_MODEL"], "messages": messages, "tools": [{"type": "function", "function": BASH}]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    try:
        with urllib.request.urlopen(request) as response:
            return json.load(response)["choices"][0]["message"]
    except urllib.error.HTTPError as error:
        sys.exit(error.read().decode())


def run(arguments: str) -> str:
    try:
        command = ["bash", "-c", json.loads(arguments)["cmd"]]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=False)
    except (ValueError, KeyError, TypeError, subprocess.TimeoutExpired) as error:
        return f"error: {error!r}"
    return f"{done.stdout[-8000:]}{done.stderr[-8000:]}[exit code {done.returncode}]"


def main() -> None:
    messages = [{"role": "user", "content": sys.stdin.read()}]
    while calls := (reply := ask(messages)).get("tool_calls"):
        messages.append(reply)
        for call in calls:
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": run(call["function"]["arguments"])})
    print(reply["content"])


main()
