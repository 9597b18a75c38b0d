#!/bin/bash
if [ "$(paste -sd ' ' /app/sorted.txt)" = '2 9 10 33' ]; then
  echo 1
else
  echo 0
fi > /logs/verifier/reward.txt
