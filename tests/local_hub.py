"""As much of the Hugging Face Hub as a push and a download need, in memory and on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api


def checksum(content):
    return hashlib.sha1(content).hexdigest()


@dataclass
class Repository:
    private: bool = False
    files: dict = field(default_factory=dict)
    card: dict = field(default_factory=dict)

    @property
    def commit(self):
        return checksum(repr(sorted(self.files.items())).encode())


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"])), urlsplit(self.path).path
        self.server.requests.append(path)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in self.server.repositories else 200
            is_private = asked.get("private") or asked.get("visibility") == "private"
            self.server.repositories.setdefault(name, Repository(is_private, {".gitattributes": b""}))
            return self.reply({"url": f"{self.server.url}/{name}"}, status)
        name, action = re.fullmatch("/api/models/(.+)/(preupload|commit)/main", path).groups()
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]})
        repository = self.server.repositories[name]
        for change in map(json.loads, body.splitlines()):
            if change["key"] == "file":
                repository.files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del repository.files[change["value"]["path"]]
        commit = repository.commit
        return self.reply({"commitOid": commit, "commitUrl": f"{self.server.url}/{name}/commit/{commit}"})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        name, action, file = re.fullmatch(r"(?:/api/models)?/([^/]+/?[^/]*)(?:/(\w+)/[^/]+/?(.*))?", path).groups()
        if not (repository := self.server.repositories.get(name)):
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        files, commit = repository.files, {"X-Repo-Commit": repository.commit}
        if file and file not in files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", **commit})
        if action == "resolve":
            return self.reply(files[file], headers={"ETag": f'"{checksum(files[file])}"', **commit})
        if action == "tree":
            return self.reply(
                [{"type": "file", "path": p, "size": len(c), "oid": checksum(c)} for p, c in files.items()]
            )
        about = {"id": name, "sha": repository.commit, "private": repository.private, "cardData": repository.card}
        return self.reply(about | {"siblings": [{"rfilename": path} for path in files]})

    do_HEAD = do_GET

    def reply(self, value, status=200, headers=None):
        content = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": str(len(content)), **(headers or {})}.items():
            self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def local_hub(folder):
    """Point huggingface_hub at a new server, with a cache and a token of its own. `variables` does so for a child."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        server.url, server.repositories, server.requests = f"http://127.0.0.1:{server.server_port}", {}, []
        server.variables = {"HF_ENDPOINT": server.url, "HF_HOME": str(folder), "HF_HUB_CACHE": str(folder / "hub")}
        server.variables |= {"HF_TOKEN": "hf_test", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        server.variables |= {"HF_HUB_DISABLE_XET": "1", "no_proxy": "127.0.0.1"}
        for name, value in server.variables.items():
            patch.setenv(name, value)
        # The library read its variables when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", server.url)
        patch.setattr(hf_api.api, "endpoint", server.url)
        patch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # a client that keeps its endpoint
        patch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
