#!/bin/bash
page=$(python3 -c 'import urllib.request as r; print(r.urlopen("http://127.0.0.1:8080").read().decode())')
if [ "$page" = welcome ]; then
  echo 1
else
  echo 0
fi > /logs/verifier/reward.txt
