"""What the commands share: their arguments, and turning errors into a line and an exit status."""

import argparse
import atexit
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import NoReturn

from raytrain.errors import Failure, InputError, Interrupted, RunError, debugging
from raytrain.formatting import retyped
from raytrain.output import show
from raytrain.redaction import note_secrets, redacted


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, epilog: str | None = None) -> None:
        super().__init__(f"raytrain {command}", description=description, epilog=epilog, allow_abbrev=False)
        self._command = command

    def error(self, message: str) -> NoReturn:
        if self._command == "tune" and message.startswith("unrecognized") and "{" in message:
            message += ". A command to sweep comes last, after --"
        raise InputError(f"{message} (see `{self.prog} --help`)")

    def add_overrides(self, meaning: str = "overrides a config key") -> None:
        self.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help=meaning)

    def add_trust(self) -> None:
        self.add_argument(
            "--trust-remote-code", action="store_true", help="run the code in a model folder at a URI"
        )

    def add_run_flags(self) -> None:
        self.add_argument(
            "--out", metavar="DIR|URI", help="resumes if it exists; default: a new folder in runs/"
        )
        self.add_argument(
            "--address", metavar="ADDR", help="a Ray cluster; default: $RAY_ADDRESS, else this machine"
        )
        self.add_argument("--accept-changes", action="store_true", help="resume with changed code or data")
        self.add_argument("--no-ray", action="store_true", help="train on this machine, as a debugger needs")
        self.add_argument("--pdb", action="store_true", help="open a failure in pdb; implies --no-ray")
        self.add_argument(
            "--json", action="store_true", dest="prints_json", help="stdout holds only the summary, as JSON"
        )

    def run(
        self,
        work: Callable[[argparse.Namespace], object],
        arguments: Sequence[str] | None,
        has_command: bool = False,
    ) -> int:
        """With `has_command`, the words after `--` become the option `command`."""
        words = list(sys.argv[1:] if arguments is None else arguments)
        note_secrets(words)
        end = words.index("--") if has_command else len(words)
        with ExitStack() as stack:
            return self._status(work, words[:end], words[end:], stack)

    def _status(
        self,
        work: Callable[[argparse.Namespace], object],
        words: list[str],
        rest: list[str],
        stack: ExitStack,
    ) -> int:
        try:
            options = self.parse_intermixed_args(words)
            if rest:
                options.command = rest[1:]
            if vars(options).pop("pdb", False):
                options.no_ray = True
                stack.enter_context(debugging(set()))
            if vars(options).pop("prints_json", False):
                with _stdout_to_stderr():
                    summary = work(options)
                show(json.dumps(summary, indent=2))
            else:
                work(options)
        except (InputError, RunError) as error:
            print(redacted(f"error: {error}"), file=sys.stderr)
            return 2 if isinstance(error, InputError) else 1
        except Interrupted as interrupted:
            command = retyped(self._command, [*words, *rest], {"--out": options.out or interrupted.folder})
            print(f"Interrupted. What was done is saved. To resume:\n  {command}", file=sys.stderr)
            return 130
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return 130
        except Exception as error:
            print(Failure.of(error).traceback, file=sys.stderr)
            return 1
        return 0


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The descriptor is replaced too, since child processes and compiled code write to that."""
    sys.stdout.flush()
    stdout, own = os.dup(1), sys.stdout
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        own.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
        # The user's exit handlers run after this one, and C flushes its buffers later still.
        atexit.register(os.dup2, 2, 1)
