"""Continue a prompt with a language model. This is `shortrt generate`."""

import sys

from shortrt.cli import main

if __name__ == "__main__":
    sys.exit(main(["generate", *sys.argv[1:]]))
