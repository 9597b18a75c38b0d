#!/bin/bash
echo 'Hello, {{ name }}!' > /app/greeting.txt
