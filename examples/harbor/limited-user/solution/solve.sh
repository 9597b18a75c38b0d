#!/bin/bash
id -un > /home/builder/name.txt
