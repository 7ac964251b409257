"""`gpudeck run`."""

import os
import re
import shutil
import signal
from typing import Annotated

from cyclopts import Parameter

from gpudeck.cli import output
from gpudeck.dialects import native
from gpudeck.limiter import files, launching
from gpudeck.model.errors import InputError, quoted
from gpudeck.model.usage import why_too_small


def run(*command: Annotated[str, Parameter(allow_leading_hyphen=True)], memory: str) -> None:
    """Run a command and its children under one memory limit on each card, with no Kubernetes.

    Args:
        command: The command and its arguments, after `--`.
        memory: The limit, such as 8Gi.
    """
    memory_mib = native.memory_mib(memory, "--memory")
    if not command:
        raise InputError("give a command, as in: gpudeck run --memory 8Gi -- python train.py")
    if not files.is_built():
        raise InputError(files.ABSENT)
    if shutil.which(command[0]) is None:
        raise InputError(f"{quoted(command[0])} is not a program that can be run")
    if warning := why_too_small(memory_mib):
        output.warn(warning)
    try:
        folder = launching.new_folder()
        if re.search(r"[\s:$]", str(folder)):
            folder.rmdir()
            raise InputError(f"LD_PRELOAD cannot name {folder}; set TMPDIR to a plainer folder")
        environment = launching.limited(os.environ, folder, memory_mib)
        # Python ignores these, and the command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise InputError(f"cannot run {quoted(command[0])}: {error}") from None
