#!/bin/bash
# Only the listed artifact crosses over, so the scratch file must be missing here.
if [ "$(cat /app/answer.txt)" = 5050 ] && [ ! -e /app/scratch ]; then
  echo 1
else
  echo 0
fi > /logs/verifier/reward.txt
