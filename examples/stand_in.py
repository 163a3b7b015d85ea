"""A scripted model behind OpenAI's chat API, on loopback, so that the examples need no key and no network."""

import contextlib
import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Message = dict[str, Any]
Script = Callable[[list[Message]], Message]  # from the conversation so far to the model's next message


def tool_call(name: str, **arguments: Any) -> Message:
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}]}


@contextlib.contextmanager
def serve(script: Script) -> Iterator[dict[str, str]]:
    """Yields the environment variables that lead the `openai` client to it."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = {"role": "assistant", "content": None, **script(request["messages"])}
            reason = "tool_calls" if "tool_calls" in message else "stop"
            completion = {
                "id": uuid.uuid4().hex,
                "object": "chat.completion",
                "created": int(time.time()),
                "model": request["model"],
                "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            }
            with contextlib.suppress(ConnectionError):
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(completion).encode())

        def log_message(self, format: str, *arguments: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none", "no_proxy": "127.0.0.1"}
        finally:
            server.shutdown()


@contextlib.contextmanager
def unless_configured(script: Script) -> Iterator[None]:
    """With OPENAI_BASE_URL set, this does nothing."""
    with contextlib.ExitStack() as stack:
        if not os.environ.get("OPENAI_BASE_URL"):
            os.environ.update(stack.enter_context(serve(script)))
        yield
