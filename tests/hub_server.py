"""A stand-in for the Hugging Face hub on loopback, which the real client downloads from and uploads to."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants, file_download

NAME, TOKEN = "owner/model", "hf_made_up"
_INFO = re.compile(
    r"/api/(models|datasets)/(?P<name>[^/]+/[^/]+)"
    r"(/(?P<kind>revision|tree|paths-info)/(?P<revision>[^/]+)(/(?P<folder>.+))?)?/?"
)
_FILE = re.compile(r"(/datasets)?/(?P<name>[^/]+/[^/]+)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<file>.+)")


class Hub(ThreadingHTTPServer):
    """It has one repository, NAME, which serves as a model or as a data set.

    The files in `withheld` fail to download, and with `is_down` all does. `is_gated` refuses all files but
    the README, as the hub does to someone who has not accepted the terms. `is_private` is None until
    the repository is created or pushed to. Writing needs TOKEN.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.requests = {}, {}, []
        self.withheld, self.is_down, self.is_gated = set(), False, False
        self.is_private = None

    def log_in(self, monkeypatch):
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)

    def push(self, folder: Path, branch="main") -> str:
        files = {str(f.relative_to(folder)): f.read_bytes() for f in sorted(folder.rglob("*")) if f.is_file()}
        return self.commit(files, branch)

    def commit(self, files: dict[str, bytes], branch="main") -> str:
        self.is_private = bool(self.is_private)
        commit = _digest(repr(files).encode())
        self.commits[commit], self.branches[branch] = files, commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        asked = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if hub.is_down:
            return self.answer(403)
        if self.command == "POST" and not asked:
            return self.write(path, self.rfile.read(int(self.headers["Content-Length"])))
        if not asked or asked["name"] != NAME or hub.is_private is None:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.branches.get(asked["revision"] or "main", asked["revision"])
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if asked["kind"] == "resolve":
            return self.send_file(asked["file"], files, commit)
        if asked["kind"] == "tree":
            is_recursive = "recursive=true" in self.path.lower()
            content = _listing(files, asked["folder"], is_recursive)
            if not content:
                return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        elif asked["kind"] == "paths-info":
            wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            content = [entry for entry in _listing(files, None, True) if entry["path"] in wanted]
        else:
            content = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            content["private"] = hub.is_private
        return self.answer(200, body=json.dumps(content).encode())

    do_HEAD = do_POST = do_GET

    def write(self, path, body):
        hub, content = self.server, {}
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401)
        if path == "/api/repos/create":
            asked, content = json.loads(body), {"url": f"{hub.url}/{NAME}"}
            if hub.is_private is not None:
                return self.answer(409, body=json.dumps(content).encode())
            hub.is_private = bool(asked.get("private")) or asked.get("visibility") == "private"
            hub.commit({"README.md": b""})
        elif path == f"/api/models/{NAME}/preupload/main":
            plainly = {"uploadMode": "regular", "shouldIgnore": False}
            content = {"files": [{"path": file["path"], **plainly} for file in json.loads(body)["files"]]}
        elif path == f"/api/models/{NAME}/commit/main":
            files = dict(hub.commits[hub.branches["main"]])
            for change in map(json.loads, body.splitlines()):
                if change["key"] == "file":
                    files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
                elif change["key"] == "deletedFile":
                    del files[change["value"]["path"]]
            commit = hub.commit(files)
            content = {"commitOid": commit, "commitUrl": f"{hub.url}/{NAME}/commit/{commit}"}
        elif path != "/api/validate-yaml":
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        return self.answer(200, body=json.dumps(content).encode())

    def send_file(self, name, files, commit):
        if self.server.is_gated and name != "README.md":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        elif name not in files:
            self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        elif name in self.server.withheld:
            self.answer(400)  # The client would try again after a 5xx, for many seconds.
        else:
            self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[name])}"'}, files[name])

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _listing(files, folder, is_recursive):
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents} - {"."}
    entries = [{"type": "directory", "path": name, "oid": _digest(name.encode())} for name in sorted(folders)]
    entries += [
        {"type": "file", "path": n, "size": len(body), "oid": _digest(body)} for n, body in files.items()
    ]
    top = PurePosixPath(folder or ".")
    depth = None if is_recursive else 1
    return [entry for entry in entries if top in list(PurePosixPath(entry["path"]).parents)[:depth]]


def _digest(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serving_hub(folder: Path, monkeypatch):
    """This process and those that it starts use the stand-in, with empty caches in `folder`."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": folder,
            "HF_HUB_CACHE": folder / "hub",
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "HF_HUB_DISABLE_XET": 1,  # That protocol has servers of its own.
            "HF_UPDATE_DOWNLOAD_COUNTS": 0,  # `datasets` would report to another host.
            "HYPERLAUNCH_CACHE": folder / "hyperlaunch",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        # The client has read these variables already.
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)  # In 0.x.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True, raising=False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(folder / "token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        try:
            yield hub
        finally:
            hub.shutdown()
