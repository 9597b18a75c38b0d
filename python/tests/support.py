"""What the tests share besides their fixtures."""

import time

PATIENCE = 120


def until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def echoes(*prompts, **keys):
    """An eval in which the model repeats each prompt, and only `wrong` is wrong."""
    rows = [{"input": prompt, "target": "right" if prompt == "wrong" else prompt} for prompt in prompts]
    return {"model": "echo/m", "dataset": rows, "scorers": {"ok": {"type": "exact"}}, **keys}
