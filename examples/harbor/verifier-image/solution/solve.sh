#!/bin/bash
python3 -c 'print("stressed"[::-1])' > /logs/artifacts/word.txt
