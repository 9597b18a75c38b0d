#!/bin/bash
# This runs out of time on purpose, and the verifier scores the half that was done.
touch /app/first.txt
sleep 60
touch /app/second.txt
