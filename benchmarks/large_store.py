"""Resume, `status` and `report` on a finished sweep of 100,000 records, on an S3 with 30 ms of latency.

The sweep runs into a directory, with fake scores for its trials. A small server then serves that directory
as a bucket, and counts the requests. Filling a real S3 server would take longer than all the rest.
"""

import bisect
import json
import os
import resource
import threading
import time
import uuid
from collections import Counter
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
from sklearn.datasets import load_digits

import orchestration
from benchmarks.stand_ins import build_fake_result
from benchmarks.timing import BenchmarkContext, BenchmarkResults, run_command
from orchestration.stages.base import StageOutput
from orchestration.stages.trials import TrialStage
from orchestration.store.backends.blobs import LocalBlobStore

_LATENCY_SECONDS, _PAGE_SIZE = 0.03, 1000


class _FakeS3Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), _FakeS3Handler)
        self.root, self.requests = root, list[str]()
        self.parts: dict[str, dict[int, bytes]] = {}
        self.names = sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())


class _FakeS3Handler(BaseHTTPRequestHandler):
    """Implements the few S3 operations that these commands use."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: _FakeS3Server

    def _handle_request(self) -> None:
        url, server = urlsplit(self.path), self.server
        name, query = unquote(url.path).removeprefix("/bucket").lstrip("/"), dict(parse_qsl(url.query))
        operation, path, status, body = (
            "LIST" if "list-type" in query else self.command,
            server.root / name,
            200,
            b"",
        )
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append(operation)
        time.sleep(_LATENCY_SECONDS)
        if operation == "LIST":
            body = self._list_objects(query)
        elif url.query == "uploads":
            body = f"<Result><UploadId>{uuid.uuid4().hex}</UploadId></Result>".encode()
        elif "uploadId" in query and operation == "PUT":
            server.parts.setdefault(query["uploadId"], {})[int(query["partNumber"])] = content
        elif "uploadId" in query and operation == "DELETE":
            status = 204
        elif operation == "POST":
            content = b"".join(part for _, part in sorted(server.parts.pop(query["uploadId"]).items()))
            body = b"<CompleteMultipartUploadResult/>"
            if path.exists() and "If-None-Match" in self.headers:
                status, body = 412, b"<Error><Code>PreconditionFailed</Code></Error>"
            else:
                is_new = not path.exists()
                LocalBlobStore(server.root).write(name, content)
                if is_new:
                    bisect.insort(server.names, name)
        elif not path.is_file():
            status, body = (
                (204, b"") if operation == "DELETE" else (404, b"<Error><Code>NoSuchKey</Code></Error>")
            )
        elif operation == "DELETE":
            server.names.remove(name)
            path.unlink()
        else:
            body = path.read_bytes()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"0"')
        self.end_headers()
        self.wfile.write(b"" if operation == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _handle_request

    def _list_objects(self, query: dict[str, str]) -> bytes:
        names, prefix, max_keys = (
            self.server.names,
            query.get("prefix", ""),
            int(query.get("max-keys", _PAGE_SIZE)),
        )
        start = bisect.bisect_left(names, query.get("continuation-token", prefix))
        matches = [name for name in names[start : start + max_keys + 1] if name.startswith(prefix)]
        elements = [f"<IsTruncated>{json.dumps(len(matches) > max_keys)}</IsTruncated>"]
        elements += [f"<NextContinuationToken>{name}</NextContinuationToken>" for name in matches[max_keys:]]
        for name in matches[:max_keys]:
            stat = (self.server.root / name).stat()
            modified_time = f"{datetime.fromtimestamp(stat.st_mtime, UTC):%Y-%m-%dT%H:%M:%S}.000Z"
            elements.append(
                f"<Contents><Key>{name}</Key><LastModified>{modified_time}</LastModified><ETag>0</ETag>"
                f"<Size>{stat.st_size}</Size><StorageClass>STANDARD</StorageClass></Contents>"
            )
        return f"<ListBucketResult>{''.join(elements)}</ListBucketResult>".encode()

    def log_message(self, *_: object) -> None:
        pass


def _populate_store(directory: Path, cell_count: int, tracking: str) -> Path:
    """Runs a sweep of 100 trials on ten requests in each cell, and returns its file."""
    x, y = load_digits(return_X_y=True)
    np.savez(
        data := directory / "digits.npz", train_x=x[:500], train_y=y[:500], test_x=x[-200:], test_y=y[-200:]
    )
    sweep = {
        "name": "large",
        "data": {"features": str(data)},
        "model": {"neck": 32},
        "forget": [{"each_class": "all"}],
        "budgets": {"quick": 3},
        "methods": {
            f"ga-{index}": {"use": "ga", "momentum": {"min": index / 1000, "max": 0.9}}
            for index in range(cell_count)
        },
        "search": {"trials": 100, "requests": 10, "race": False},
        "retrain": False,
        "audits": [],
    }
    (file := directory / "large.yaml").write_text(json.dumps(sweep))
    with (
        patch.object(TrialStage, "run", lambda stage, workspace: StageOutput(build_fake_result(stage))),
        patch.object(LocalBlobStore, "readers", 2),  # so that it keeps copies of its results, as on S3
    ):
        orchestration.run(file, store=directory / "bucket/store", tracking=tracking, executor="in-process")
    return file


def measure_resume(context: BenchmarkContext, cell_count: int = 100) -> BenchmarkResults:
    tracking = f"sqlite:///{context.scratch}/mlflow.db"
    file, server = (
        _populate_store(context.scratch, cell_count, tracking),
        _FakeS3Server(context.scratch / "bucket"),
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "benchmark",
        "AWS_SECRET_ACCESS_KEY": "benchmark",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "UNLEARN_CACHE_DIR": str(context.scratch / "cache"),
    }
    record_count = sum(name.startswith("store/records/") for name in server.names)
    for command in (("status", "large"), ("report", "large"), ("run", file, "--tracking", tracking)):
        server.requests.clear()
        start_cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        with patch.dict(os.environ, environment, clear=True):
            result = run_command(*command, "--store", "s3://bucket/store", "--json")
        yield {
            "command": command[0],
            "records": record_count,
            "seconds": result.seconds,
            "cpu_s": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_seconds,
            "requests": dict(Counter(server.requests)),
            **(result.json["work"] if command[0] == "run" else {}),
        }
    server.shutdown()
