"""How a program starts. Help and the commonest mistakes are answered before torch or Hydra is imported."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import NoReturn

from ofu.cli.config.key_list import KeyList
from ofu.cli.config.typed_checks import check_typed
from ofu.errors import OfuError, one_line

INTERRUPTED = 128 + signal.SIGINT


def start(program: str, module: str) -> None:
    """Answer at once if the command line allows it. Otherwise import `module` and call its `main`."""
    with _quitting_on_interrupt():
        typed, keys = sys.argv[1:], KeyList(program)
        if {"-h", "--help"} & {*typed}:
            print(keys.help(typed))
            return
        try:
            check_typed(typed, keys)
        except OfuError as error:
            fail(str(error))
        main = import_module(module).main
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning turns Ctrl-C into status 1.
            sys.exit(INTERRUPTED)
        raise


def fail(message: str) -> NoReturn:
    print("error:", one_line(message), file=sys.stderr)
    sys.exit(2)


@contextmanager
def _quitting_on_interrupt() -> Iterator[None]:
    """Libraries swallow or garble a KeyboardInterrupt while they load, and nothing needs saving yet."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
