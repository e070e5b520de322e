"""The `anekit` command, which `python -m anekit` runs too."""

import signal
import sys

from . import _native


def main() -> None:
    # Python's own handler would only note a Ctrl-C, until the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.command(["anekit", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
