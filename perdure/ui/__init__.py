"""A web page from which people watch and operate runs. It needs the `ui` extra."""

from importlib.util import find_spec

from perdure.graph.errors import PerdureError

if not (find_spec("starlette") and find_spec("uvicorn")):
    raise PerdureError('the web page needs the ui extra: in a clone of Perdure, run pip install ".[ui]"')

from perdure.ui.server import create_app, serve

__all__ = ["create_app", "serve"]
