"""The one place where an error becomes an exit status."""

import os
import signal
import sys
from collections.abc import Callable

from hyperlaunch.errors import HyperlaunchError


def status_of(action: Callable[[], int]) -> int:
    """Run `action`. A failure that is not a bug is shown as one message."""
    try:
        status = action()
        sys.stdout.flush()
        return status
    except HyperlaunchError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:  # As under `| head`. Python flushes once more on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"{error.filename}: {error.strerror}." if error.filename else error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
