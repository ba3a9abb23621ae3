"""`python -m shortrt`."""

import sys

from shortrt.cli import main

if __name__ == "__main__":
    sys.exit(main())
