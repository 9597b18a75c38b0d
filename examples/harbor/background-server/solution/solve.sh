#!/bin/bash
setsid python3 -m http.server --bind 127.0.0.1 --directory /app/site 8080 > /dev/null 2>&1 &
until (echo > /dev/tcp/127.0.0.1/8080) 2> /dev/null; do sleep 0.1; done
