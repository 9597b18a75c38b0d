#!/bin/bash
if cmp /logs/artifacts/word.txt /expected.txt; then
  echo 1
else
  echo 0
fi > /logs/verifier/reward.txt
