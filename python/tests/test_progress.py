"""Progress and Ctrl-C, in a real terminal and a real Jupyter kernel."""

import os
import pty
import select
import signal
import subprocess
import sys

import evalq
from jupyter_client.manager import start_new_kernel
from support import PATIENCE, echoes, until

# A shell's background job ignores SIGINT, and so do its children.
CODE = f"""
import evalq, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
evalq.run({echoes("a", "wait")!r})
"""


def check_that_it_goes_on(model):
    paused = evalq.load()
    assert (paused.state, paused.ok, paused.trials.completed) == ("paused", False, 1)
    model.gate.set()
    assert paused.resume().scores["ok"].scored == 2


def test_a_terminal_has_a_bar_and_ctrl_c_pauses(anywhere, model):
    screen, terminal = pty.openpty()
    shown = b""

    def shows(text):
        nonlocal shown
        while select.select([screen], [], [], 0)[0]:
            shown += os.read(screen, 4096)
        return text.encode() in shown

    process = subprocess.Popen([sys.executable, "-c", CODE], stderr=terminal, start_new_session=True)
    try:
        until(lambda: shows("██████░░░░░░ 1/2 done") and model.waiting.is_set())
        os.killpg(process.pid, signal.SIGINT)
        until(lambda: shows(".resume()") and shows("KeyboardInterrupt"))
        assert process.wait(PATIENCE) == -signal.SIGINT
    finally:
        process.kill()
        os.close(screen)
        os.close(terminal)
    check_that_it_goes_on(model)


def test_a_notebook_has_a_bar_and_its_stop_button_pauses(model):
    manager, kernel = start_new_kernel(startup_timeout=PATIENCE)

    def next_output(kind):
        while (message := kernel.get_iopub_msg(timeout=PATIENCE))["msg_type"] != kind:
            pass
        return message["content"]

    try:
        kernel.execute(CODE)
        until(lambda: "value='1' max='2'" in next_output("update_display_data")["data"]["text/html"])
        manager.interrupt_kernel()
        assert next_output("error")["ename"] == "KeyboardInterrupt"
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    check_that_it_goes_on(model)


def test_a_run_does_not_outlive_its_python(model):
    with subprocess.Popen([sys.executable, "-c", CODE]) as process:
        assert model.waiting.wait(PATIENCE)
        process.kill()
    until(lambda: evalq.load().state == "paused")
    model.gate.set()
    assert evalq.load().resume().ok
