"""Import time, in an interpreter that has loaded nothing else."""

import subprocess
import sys

from .model import Figures


def measure(store: str, statement: str) -> Figures:
    program = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    command = [sys.executable, "-c", program]
    subprocess.check_output(command)  # fills the bytecode and file caches
    return {"seconds": float(subprocess.check_output(command))}
