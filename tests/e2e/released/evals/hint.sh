#!/bin/sh
echo "Add the step."
