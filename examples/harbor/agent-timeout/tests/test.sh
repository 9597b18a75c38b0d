#!/bin/bash
case $(find /app -name first.txt -o -name second.txt | wc -l) in
  2) echo 1 ;;
  1) echo 0.5 ;;
  *) echo 0 ;;
esac > /logs/verifier/reward.txt
