"""An S3 server on loopback, which the real client talks to. moto keeps the objects in this process."""

import io
import logging
import os
import secrets
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import unquote

from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.exceptions import ClientDisconnected
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from hyperlaunch.machine import urls

ACCESS_KEY, SECRET_KEY = "MADEUPACCESSKEY", "made-up-secret-key"


@dataclass
class Served:
    method: str
    key: str
    num_bytes: int = 0
    """Of the answer."""


class Bucket:
    """`url` names it. `put`, `get`, `keys` and `remove` reach its objects without a request.

    With `is_down`, every request gets a 503. `before` is called with the method and the key of each request,
    and may sleep, or return a status to answer with. Only the made-up access key is let in.
    """

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.name = f"bucket-{secrets.token_hex(4)}"
        self.url = f"s3://{self.name}"
        self.requests, self.is_down, self.delay_s = [], False, 0.0
        self.before = lambda method, key: None
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._objects = self._backend.create_bucket(self.name, "us-east-1").keys
        self._moto, self._lock = create_backend_app("s3"), threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.port = self._server.server_port

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self.remove(*self.keys())

    def environment(self, port=None):
        """With these variables, a client looks for no other server and no other credentials."""
        endpoint = f"http://127.0.0.1:{port or self.port}"
        return {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "FSSPEC_S3_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def put(self, key, content):
        with self._lock:
            self._backend.put_object(self.name, key, content)
        return f"{self.url}/{key}"

    def get(self, key):
        with self._lock:
            return self._objects[key].value

    def keys(self, prefix=""):
        with self._lock:
            return sorted(key for key in list(self._objects) if key.startswith(prefix))

    def remove(self, *keys):
        with self._lock:
            for key in keys:
                self._backend.delete_object(self.name, key)

    def forget_uploads(self):
        """Those in parts that have begun."""
        with self._lock:
            self._backend.get_bucket(self.name).multiparts.clear()

    def _answer(self, environ, start_response):
        request = Request(environ)
        try:
            body = request.get_data()
        except ClientDisconnected as cut_off:
            return cut_off(environ, start_response)
        served = Served(request.method, unquote(request.path).lstrip("/").partition("/")[2])
        self.requests.append(served)
        time.sleep(self.delay_s)
        status = 503 if self.is_down else self.before(served.method, served.key)
        if f"{ACCESS_KEY}/" not in request.headers.get("Authorization", ""):
            status = 403
        if status:
            return Response(status=status)(environ, start_response)
        environ |= {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        with self._lock:  # moto checks the condition of a put, and then writes.
            response = Response.from_app(self._moto, environ, buffered=True)
        served.num_bytes = len(response.get_data())
        return response(environ, start_response)


@contextmanager
def serving_bucket(monkeypatch):
    """This process and those that it starts use the server."""
    with Bucket() as bucket:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        for name, value in bucket.environment().items():
            monkeypatch.setenv(name, value)
        # fsspec reads its variables once, and a connection keeps its endpoint.
        monkeypatch.setattr("fsspec.config.conf", {})
        monkeypatch.setattr(urls, "_filesystems", {})
        yield bucket
