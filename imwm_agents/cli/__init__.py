"""The `imwm` program. Each command imports its dependencies when it runs, so that `--help` does not import torch."""

import sys
import warnings
from collections.abc import Callable
from concurrent.futures import BrokenExecutor

import tyro
from gymnasium.error import DependencyNotInstalled

from imwm_agents.cli.collect import run_collect
from imwm_agents.cli.compare import run_compare
from imwm_agents.cli.demo import run_demo
from imwm_agents.cli.evaluate import run_evaluate
from imwm_agents.cli.reproduce import run_reproduce
from imwm_agents.cli.train import run_train
from imwm_agents.cli.validate import run_validate

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": run_demo,
    "collect": run_collect,
    "train": run_train,
    "evaluate": run_evaluate,
    "validate": run_validate,
    "reproduce": run_reproduce,
    "compare": run_compare,
}
SIGINT_EXIT_CODE = 130  # 128 + SIGINT, as shells report it


def main(args: list[str] | None = None) -> None:
    """Run a command, and print each user-facing error or warning as one line.

    :param args: the command-line arguments; by default `sys.argv[1:]`.
    """
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            tyro.extras.subcommand_cli_from_dict(
                COMMANDS, prog="imwm", description="Reach goals from pixels.", args=args
            )
    except (ValueError, OSError, FloatingPointError, DependencyNotInstalled) as error:
        sys.exit(f"imwm: {error}")
    except (MemoryError, BrokenExecutor) as error:
        sys.exit(f"imwm: Out of memory, or a worker was killed ({type(error).__name__}). Reduce --workers.")
    except KeyboardInterrupt:
        print("imwm: Interrupted. To resume collect, train, reproduce or compare, run it again.", file=sys.stderr)
        sys.exit(SIGINT_EXIT_CODE)


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print("imwm: warning:", *str(message).split(), file=sys.stderr)
