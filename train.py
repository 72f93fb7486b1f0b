"""`python train.py CONFIG ...` is `ude train CONFIG ...`."""

import sys

from ude.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    main()
