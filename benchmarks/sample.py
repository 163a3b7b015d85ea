"""The process that takes one sample: a request on standard input, its figures into a file."""

import inspect
import json
import pkgutil
import sys
from functools import partial
from pathlib import Path


def main() -> None:
    request = json.load(sys.stdin)
    function = pkgutil.resolve_name(f"{__package__}.{request['function']}")
    backend = request["arguments"].pop("backend", "asyncio")
    call = partial(function, request["store"], **request["arguments"])
    if inspect.iscoroutinefunction(function):
        import anyio

        figures = anyio.run(call, backend=backend)
    else:
        figures = call()
    Path(request["reply"]).write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
