#!/usr/bin/env python3
"""`python train.py ...` is `rn50 train ...`, straight from a checkout."""

import sys

from common.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
