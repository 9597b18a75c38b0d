"""Prints the share of cases that pass, and whether slug.py can be imported at all."""

import importlib
import json

CASES = {"Hello World": "hello-world", "  two   gaps ": "two-gaps", "one": "one", "": ""}


def grade() -> dict[str, float]:
    try:
        slug = importlib.import_module("slug").slug
        passed = sum(slug(title) == expected for title, expected in CASES.items())
    except Exception:  # noqa: BLE001 - the agent's code may fail in any way
        return {"reward": 0, "runs": 0}
    return {"reward": passed / len(CASES), "runs": 1}


print(json.dumps(grade()))
