"""The default path uses nothing that only POSIX systems have."""

import subprocess
import sys

SCRIPT = """
import builtins, os, signal
import asyncio, anyio._backends._asyncio, trio  # these choose for themselves what to use on each system

POSIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}
POSIX_NAMES = {
    os: "O_DIRECTORY O_NOFOLLOW O_NONBLOCK fchmod fork geteuid getpgid getuid killpg pread setsid statvfs",
    signal: "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGUSR1",
}
for module, names in POSIX_NAMES.items():
    for name in names.split():
        vars(module).pop(name, None)
tried, plain_import = [], builtins.__import__

def watched_import(name, globals=None, *others, **options):
    if name in POSIX_MODULES and (globals or {}).get("__name__", "").startswith("perdure"):
        tried.append((globals["__name__"], name))
    return plain_import(name, globals, *others, **options)

builtins.__import__ = watched_import

import perdure, perdure.cli, perdure.testing

app = perdure.App()

@app.action
def shout(ctx: perdure.SyncContext, text: str) -> str:
    return ctx.effect("shout", str.upper, ctx.step("strip", str.strip, text))

graph = perdure.Graph("g")
graph.output = graph.add("n", shout.bind(text=graph.input))
print(perdure.run(graph, " hi ", app=app, id="r", store="runs.db"))
print(perdure.cli.main(["status", "r", "--store", "runs.db"]), tried)
"""


def test_a_run_and_the_cli_need_no_posix_module_or_name(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert (lines[0], lines[-1]) == ("HI", "0 []")
