"""Servers on loopback that tests can stop and start again."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from processes import free_port, wait_until

RCLONE = shutil.which("rclone", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


class S3Server:
    """Runs rclone to serve each folder in `root` as a bucket. `env` points boto3 at it and at nothing else."""

    def __init__(self, root):
        self.root = root
        self._port = free_port()
        self.env = {
            "S3_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "hunter2",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",  # so that an outage reaches our own retries
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        options = [f"--addr=127.0.0.1:{self._port}", "--auth-key=tester,hunter2", "--dir-cache-time=0s", "--config="]
        self._process = subprocess.Popen([RCLONE, "serve", "s3", "--quiet", *options, self.root])
        wait_until(self._answers)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, "rclone 1.65 or later is needed; .ci/streaming installs it"
        return _is_listening(self._port)


class MlflowServer:
    """Runs MLflow's tracking server, with its store in `root`."""

    def __init__(self, root):
        self._root, self._port = root, free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        # `mlflow server` would add workers, a job queue and a database, which take longer to start.
        command = [sys.executable, "-m", "flask", "--app=mlflow.server", "run", f"--port={self._port}"]
        variables = {
            "_MLFLOW_SERVER_FILE_STORE": str(self._root),
            "MLFLOW_ALLOW_FILE_STORE": "true",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }
        # With one thread, no request sees a file of the store half written.
        command += ["--host=127.0.0.1", "--without-threads"]
        self._process = subprocess.Popen(command, env=os.environ | variables)
        wait_until(self._answers, pause=0.05)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def ask(self, path, body=None):
        """Return the answer of MLflow's REST interface."""
        content = None if body is None else json.dumps(body).encode()
        request = Request(f"{self.url}/api/2.0/mlflow/{path}", content, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    def _answers(self):
        assert self._process.poll() is None, "MLflow's server did not start; .ci/trackers installs what it needs"
        return _is_listening(self._port)


class _LoopbackServer(ThreadingHTTPServer):
    """Serves at `url` on a thread, until its `with` block ends."""

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)


class WandbServer(_LoopbackServer):
    """Stands in for W&B's server, which is not open source. It has any run up to `last_step`, and keeps `requests`."""

    def __init__(self, last_step):
        self.last_step, self.requests = last_step, []
        super().__init__(_WandbHandler)


class _WandbHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        run = {
            "name": request.get("variables", {}).get("name"),
            "project": {"name": "project", "entity": {"name": "team"}},
            "summaryMetrics": json.dumps({"_step": self.server.last_step}),
            "historyLineCount": self.server.last_step,
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": "[]",
            "eventsTail": "[]",
            "config": "{}",
            "wandbConfig": '{"t": {}}',
        }
        # One answer serves every query, since the client takes only the fields that it asked for.
        data = {"viewer": {"entity": "team"}, "model": {"bucket": run}, "upsertBucket": {"bucket": run}}
        data["createRunFiles"] = {"uploadHeaders": [], "files": []}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def log_message(self, *arguments):
        pass


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class WebServer(_LoopbackServer):
    """Serves `root`, and serves it as any data set of the Hugging Face Hub too.

    `faults` maps a file's name to what its next downloads get: an HTTP status, or "cut" for half of the file.
    """

    def __init__(self, root):
        self.downloads, self.faults, self.on_download = [], {}, lambda: None
        super().__init__(partial(_Handler, directory=root))


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/api/datasets/"):
            files = [
                {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "0" * 40}
                for path in Path(self.directory).iterdir()
            ]
            return self._send(json.dumps(files if "/tree/" in self.path else {"id": self.path}).encode())
        path = Path(self.translate_path(self.path))
        if path.is_file():
            self.server.downloads.append(self.path)
            self.server.on_download()
            fault = next(self.server.faults.get(path.name, iter([])), None)
            if fault == "cut":
                return self._send(path.read_bytes(), share=0.5)
            if fault:
                return self.send_error(fault)
        return super().do_GET()

    def translate_path(self, path):
        return super().translate_path(path.rpartition("/resolve/main")[2])

    def _send(self, content, share=1):
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: int(share * len(content))])

    def log_message(self, *arguments):
        pass
