#!/bin/bash
if [ "$(id -u)" = 0 ] && [ "$(cat /home/builder/name.txt)" = builder ]; then
  echo 1
else
  echo 0
fi > /logs/verifier/reward.txt
