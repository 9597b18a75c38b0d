#!/bin/bash
echo $((100 * 101 / 2)) > /app/answer.txt
touch /app/scratch
