"""The command line. Results go to standard output and progress to standard error; bad input exits 2."""

import atexit
import gc
import signal
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from chainlift.cli import commands, deployment_commands, selection_commands  # noqa: F401 (they register commands)
from chainlift.cli.app import app, expand_split, normalize_ray_flag
from chainlift.cli.config_file import apply_config_file
from chainlift.cli.output import print_message, report_progress
from chainlift.errors import DataError, render_flags

_TERMINATION_SIGNALS = ("SIGTERM", "SIGHUP")  # by name, since Windows lacks the second


@render_flags()
def main(arguments: Sequence[str] | None = None) -> int:
    atexit.register(_skip_final_collection)
    # A signal that is ignored, as under nohup, stays ignored.
    signals = [s for s in signal.Signals if s.name in _TERMINATION_SIGNALS and signal.getsignal(s) == signal.SIG_DFL]
    for number in signals:
        signal.signal(number, _raise_interrupt)
    try:
        with report_progress():
            words = list(sys.argv[1:] if arguments is None else arguments)
            words, tables = apply_config_file(app, normalize_ray_flag(expand_split(words)))
            function, bound, _ = app.parse_args(words)
            is_command = tables and function is app[words[0]].default_command  # and not the printer of --help
            function(*bound.args, **bound.kwargs, **(tables if is_command else {}))
    except (DataError, CycloptsError) as error:
        print_message(f"chainlift: {error}")
        return 2
    except OSError as error:
        print_message(f"chainlift: {f'{error.filename}: ' * bool(error.filename)}{error.strerror or error}")
        return 2
    except MemoryError:
        print_message(
            "chainlift: There is too little memory for this job. Use fewer rows, columns or arms, or a larger machine."
        )
        return 2
    except KeyboardInterrupt as interrupt:
        return 128 + next(iter(interrupt.args), signal.SIGINT)
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
    return 0


def _skip_final_collection() -> None:
    """Collecting every library's objects at exit is slow. Triton, which PyTorch loads, reports leaks without it."""
    if "triton" not in sys.modules:
        gc.freeze()


def _raise_interrupt(number: int, _: object) -> None:
    """Unwind the stack as Ctrl-C does, so that partially written files are removed."""
    raise KeyboardInterrupt(number)
