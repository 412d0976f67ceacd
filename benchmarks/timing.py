"""The wall time and peak memory of a whole command."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

RAREBOX = (sys.executable, "-m", "rarebox")


class Timed(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float
    output: str


def timed(command: Sequence[object], cache: Path | None = None) -> Timed:
    environment = os.environ | ({"RAREBOX_CACHE": str(cache)} if cache else {})
    with tempfile.TemporaryFile("w+") as output:
        started = time.monotonic()
        process = subprocess.Popen([str(part) for part in command], stdout=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.monotonic() - started, os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Timed(seconds, usage.ru_utime + usage.ru_stime, peak / 1e9, output.read())
