#!/bin/bash
if [ "$(cat /app/said.txt)" = "$EXPECTED {{ not a template }}" ]; then
  echo 1
else
  echo 0
fi > /logs/verifier/reward.txt
