#!/bin/bash
if [ "$(cat /app/greeting.txt)" = 'Hello, {{ name }}!' ]; then
  echo 1
else
  echo 0
fi > /logs/verifier/reward.txt
