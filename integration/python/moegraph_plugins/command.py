"""The `moegraph` command. It starts here so that a broken installation gets no traceback."""

import sys


def main() -> int:
    try:
        from moegraph.tools import cli
    except ImportError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    return cli.main()
