"""Import time, in an interpreter that has loaded nothing else."""

import os
import subprocess
import sys

from .model import Figures


def measure(store: str, statement: str) -> Figures:
    program = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    command = [sys.executable, "-c", program]
    # A first import fills the file cache, and the bytecode cache that an installer would have filled.
    subprocess.check_output(command, env={**os.environ, "PYTHONDONTWRITEBYTECODE": ""})
    return {"seconds": float(subprocess.check_output(command))}
