import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start(*arguments, folder=ROOT, **environment):
    command = [sys.executable, *(textwrap.dedent(str(argument)) for argument in arguments)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes)


def finish(process, status=0):
    """Wait for a process, and return what it printed. The time limit only ends a deadlock."""
    with process:
        try:
            output, errors = process.communicate(timeout=900)
        finally:
            process.kill()
    assert process.returncode == status, output[-4000:] + errors[-4000:]
    return output


def python(*arguments, **environment):
    return finish(start(*arguments, **environment))


def words(*arguments, **environment):
    return python(*arguments, **environment).split()
