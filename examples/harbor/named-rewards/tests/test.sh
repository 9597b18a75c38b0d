#!/bin/bash
# The exit code plays no part: only the reward file does.
PYTHONPATH=/app python3 /tests/grade.py > /logs/verifier/reward.json
exit 1
