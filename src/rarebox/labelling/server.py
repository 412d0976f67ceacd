"""The local web server of `rarebox label`: Starlette on uvicorn, on the loopback address only."""

import json
import mimetypes
import secrets
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

import anyio
import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from rarebox.errors import RareboxError
from rarebox.files.staging import locked
from rarebox.labelling.api import Api
from rarebox.labelling.guard import Guard
from rarebox.labelling.project import Project
from rarebox.labelling.store import SaveError
from rarebox.labelling.training_job import TrainingJob
from rarebox.labelling.worker import Worker

HOST = "127.0.0.1"
USUAL_PORT = 8417  # the browser keeps unsent edits by port, so the same one is tried first every time
STATIC = Path(__file__).with_name("static")
PICTURES_AT_ONCE = 2  # bounds the memory that decoding takes


def _json(content: object, status: int = 200) -> Response:
    # ASCII, because a file's name need not be valid UTF-8.
    return Response(json.dumps(msgspec.to_builtins(content)), status, media_type="application/json")


def _route(handler: Callable[[Any], Any], method: str, limiter: anyio.CapacityLimiter | None = None) -> Route:
    """Return a route that checks the query or the JSON body against the type of the handler's argument."""
    request_type = next(iter(get_type_hints(handler).values()))

    async def endpoint(request: Request) -> Response:
        try:
            if method == "GET":
                arguments = msgspec.convert(dict(request.query_params), request_type, strict=False)
            else:
                arguments = msgspec.json.decode(await request.body(), type=request_type)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            return _json({"error": f"The request is malformed: {error}"}, 400)
        try:
            result = await anyio.to_thread.run_sync(handler, arguments, limiter=limiter)
        except RareboxError as error:
            return _json({"error": str(error)}, 507 if isinstance(error, SaveError) else 400)
        return result if isinstance(result, Response) else _json(result)

    return Route(f"/api/{handler.__name__}", endpoint, methods=[method])


def build_app(api: Api, token: str) -> ASGIApp:
    """Return the page and its requests, all under /TOKEN/."""
    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say otherwise, and modules then do not load
    actions = api.state, api.images, api.edit, api.classes, api.undo, api.redo, api.next, api.snap, api.crops
    outputs = api.rescan, api.export, api.train, api.cancel, api.models
    routes = [
        *(_route(handler, "POST") for handler in (*actions, *outputs)),
        _route(api.picture, "GET", anyio.CapacityLimiter(PICTURES_AT_ONCE)),
        _route(api.counts, "GET"),
        Mount("/", StaticFiles(directory=STATIC, html=True)),
    ]
    return Guard(Starlette(routes=[Mount(f"/{token}", routes=routes)]), token)


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((HOST, USUAL_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return socket.create_server((HOST, 0))
        cause = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise RareboxError(f"--port {port}: {cause}. Choose another, or leave --port out.") from error


@dataclass(frozen=True)
class RunningServer:
    """A page that is being served."""

    url: str
    api: Api
    thread: threading.Thread

    def wait(self) -> None:
        """Block until the server ends or Ctrl-C is pressed."""
        while self.thread.is_alive():
            self.thread.join(0.5)  # an endless join cannot be interrupted on Windows


@contextmanager
def serving(project: Project, train_command: Sequence[str], port: int | None = None) -> Iterator[RunningServer]:
    """Serve a project's page, and run its model, in other threads. `train_command` is what `TrainingJob` runs."""
    with locked(project.store.folder), _listen(port) as listener:
        token = secrets.token_urlsafe(18)
        api = Api(project, Worker(project.assistant), TrainingJob(train_command, project.store.folder))
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "log_config": None, "access_log": False}
        config = uvicorn.Config(build_app(api, token), proxy_headers=False, timeout_graceful_shutdown=3, **options)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://{HOST}:{listener.getsockname()[1]}/{token}/"
        thread.start()
        api.worker.start()
        try:
            yield RunningServer(url, api, thread)
        finally:
            server.should_exit = True
            api.training.cancel()
            api.worker.stop()
            thread.join()
