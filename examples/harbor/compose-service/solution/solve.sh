#!/bin/bash
python3 -c 'import sys, urllib.request as r; r.urlretrieve(*sys.argv[1:])' "$CATALOGUE/price.txt" /app/price.txt
