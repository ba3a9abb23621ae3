"""Continue a prompt with a language model. This is `shortrt generate`."""

import argparse
import sys

from shortrt import Error
from shortrt.cli import generate


def main() -> None:
    parser = argparse.ArgumentParser(description=generate.__doc__)
    generate.add_arguments(parser)
    try:
        sys.exit(generate.main(parser.parse_args()))
    except Error as error:
        parser.exit(2, f"{type(error).__name__}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\n")


if __name__ == "__main__":
    main()
