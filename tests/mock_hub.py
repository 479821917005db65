"""The requests that huggingface_hub makes to commit and download files, answered on the loopback interface."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote


class MockHub(HTTPServer):
    """Like the real hub, it takes zip files through Git LFS."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.visibilities = {}  # by repository
        self.commits = {}  # by repository, then by hash: the contents of the files, by path
        self.blobs = {}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_content(self, content, status=200, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (*headers, ("Content-Length", len(content))):
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def read_body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_POST(self):
        hub = self.server
        body = self.read_body()
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repo_id = f"{request['organization']}/{request['name']}"
            status = 409 if repo_id in hub.visibilities else 200
            hub.visibilities.setdefault(repo_id, request["visibility"])
            self.send_content({"url": f"{hub.url}/{repo_id}"}, status)
        elif self.path == "/api/validate-yaml":
            self.send_content({"errors": [], "warnings": []})
        elif "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".zip") else "regular" for path in paths}
            self.send_content(
                {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}
            )
        elif self.path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for item in objects:
                item["actions"] = {"upload": {"href": f"{hub.url}/lfs/{item['oid']}"}}
            self.send_content({"transfer": "basic", "objects": objects})
        else:
            self.commit_files(re.fullmatch(r"/api/models/(.+)/commit/main", self.path)[1], body)

    def commit_files(self, repo_id, body):
        hub = self.server
        files = {}
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] != "header":
                files[value["path"]] = (
                    hub.blobs[value["oid"]] if line["key"] == "lfsFile" else base64.b64decode(value["content"])
                )
        commit_hash = hashlib.sha1(body).hexdigest()
        hub.commits.setdefault(repo_id, {})[commit_hash] = files
        self.send_content({"commitUrl": f"{hub.url}/{repo_id}/commit/{commit_hash}", "commitOid": commit_hash})

    def do_PUT(self):
        self.server.blobs[self.path.removeprefix("/lfs/")] = self.read_body()
        self.send_content({})

    def do_GET(self):
        match = re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", self.path)
        if not match or match[1] not in self.server.commits:
            return self.send_content({}, 404, [("X-Error-Code", "RepoNotFound")])
        repo_id, revision, path = map(unquote, match.groups())
        commits = self.server.commits[repo_id]
        commit_hash = list(commits)[-1] if revision == "main" else revision
        if commit_hash not in commits:
            return self.send_content({}, 404, [("X-Error-Code", "RevisionNotFound")])
        if path not in commits[commit_hash]:
            return self.send_content({}, 404, [("X-Error-Code", "EntryNotFound")])
        content = commits[commit_hash][path]
        return self.send_content(
            content, 200, [("X-Repo-Commit", commit_hash), ("ETag", hashlib.sha256(content).hexdigest())]
        )

    def do_HEAD(self):
        self.do_GET()
