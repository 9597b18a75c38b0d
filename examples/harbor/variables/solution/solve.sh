#!/bin/bash
echo "$GREETING $PATTERN" > "$OUTPUT"
