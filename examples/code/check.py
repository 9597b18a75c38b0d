#!/usr/bin/env python3
"""Exits with 0 if the model's function returns what the row expects.

The function runs in a process of its own and is judged by its results, so exiting early passes nothing.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path


def main() -> int:
    # The state holds the expected results, so it goes before the model's code runs.
    state_file = Path(os.environ.pop("EVALQ_STATE"))
    state = json.loads(state_file.read_text())
    state_file.unlink()
    row, output = state["row"], state["output"]

    blocks = re.findall(r"```\w*\n(.*?)```", output, re.DOTALL)
    code = blocks[-1] if blocks else output
    results = f"[{row['name']}(*arguments) for arguments in {row['calls']!r}]"
    program = f"{code}\nimport json\nprint('\\n' + json.dumps({results}))"
    done = subprocess.run([sys.executable, "-"], input=program, stdout=subprocess.PIPE, text=True, check=False)

    returned, expected = done.stdout.strip().rpartition("\n")[2], json.dumps(row["expected"])
    print(f"expected {expected}\nreturned {returned}")
    return 0 if returned == expected else 1


if __name__ == "__main__":
    sys.exit(main())
