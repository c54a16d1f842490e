"""Servers on loopback: a file server with fault injection, and real object stores."""

import getpass
import grp
import json
import os
import random
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from base64 import b64encode
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOST = "127.0.0.1"
BUCKET = "bucket"
KEY = "dummy-key"
SECRET = "dummy-secret-value"
FAULTS = ("503", "429", "reset", "truncate", "flip", "stall")


@contextmanager
def serve(directory, ranges=True, status=None, faults=(), fault_rate=0.1):
    """Serve `directory`, and yield the URL and a list of each request's (path, range, fault).

    Args:
        directory: The root of the served files.
        ranges: Whether the Range header is honoured.
        status: An error status with which to answer every request.
        faults: The items of `FAULTS` to inject, each chosen at random.
        fault_rate: The fraction of requests that get a fault.
    """
    requests = []
    rng = random.Random(0)
    is_stopping = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            file = directory / self.path.partition("?")[0].lstrip("/")
            fault = rng.choice(faults) if faults and rng.random() < fault_rate else None
            requests.append((self.path, self.headers["Range"], fault))
            if status or fault in ("503", "429") or not file.is_file():
                self.send_error(status or (int(fault) if fault in ("503", "429") else 404))
                return
            if fault == "reset":
                self.connection.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                return
            data = bytearray(file.read_bytes())
            byte_range = ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            if byte_range:
                data = data[int(byte_range[1]) : int(byte_range[2]) + 1]
            self.send_response(206 if byte_range else 200)
            self.send_header("Content-Length", len(data))
            self.end_headers()
            if self.command == "HEAD":
                return
            if fault == "flip" and file.suffix != ".json":  # a manifest has no hash
                data[len(data) // 2] ^= 1
            if fault in ("truncate", "stall"):
                data = data[: len(data) // 2]
            self.wfile.write(data)
            if fault == "stall":
                is_stopping.wait(60)

        do_HEAD = do_GET

    with run_http_server(Handler) as url:
        try:
            yield url, requests
        finally:
            is_stopping.set()


@contextmanager
def run_http_server(handler):
    class Server(ThreadingHTTPServer):
        request_queue_size = 512

        def handle_error(self, *arguments):
            if not isinstance(sys.exception(), OSError):  # a client has disconnected
                super().handle_error(*arguments)

    handler.log_message = lambda *arguments: None
    with Server((HOST, 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://{HOST}:{server.server_port}"
        finally:
            server.shutdown()


def find_free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


@contextmanager
def _run_server(command, port, directory, make_bucket):
    with (directory / "log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=directory)
    try:
        deadline = time.monotonic() + 90
        while True:
            try:
                socket.create_connection((HOST, port)).close()
                make_bucket()
                break
            except Exception:
                if time.monotonic() > deadline or process.poll() is not None:
                    raise RuntimeError((directory / "log").read_text()[-3000:]) from None
                time.sleep(0.2)
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def _run_s3_server(command, port, directory):
    import s3fs

    options = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://{HOST}:{port}"}

    def make_bucket():
        fs = s3fs.S3FileSystem(**options, skip_instance_cache=True)
        fs.mkdirs(BUCKET, exist_ok=True)
        # SeaweedFS takes some seconds more before it answers a conditional write.
        fs.pipe_file(f"{BUCKET}/ready-{time.monotonic()}", b"ready" * 999, mode="create")

    with _run_server(command, port, directory, make_bucket):
        yield f"s3://{BUCKET}", options


def run_moto(directory, _):
    [port] = find_free_ports(1)
    return _run_s3_server(
        [sys.executable, "-m", "moto.server", "-H", HOST, "-p", port], port, directory
    )


def run_seaweedfs(directory, program):
    names = [
        f"{component}.port{suffix}"
        for component in ("s3", "master", "volume", "filer")
        for suffix in ("", ".grpc")
    ]
    ports = find_free_ports(len(names))
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {
        "name": "test",
        "credentials": credentials,
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [program, "server", f"-dir={directory}", f"-ip={HOST}", f"-ip.bind={HOST}"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
    command += ["-s3", "-s3.config=s3.json", f"-s3.ip.bind={HOST}", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    return _run_s3_server(command, ports[0], directory)


@contextmanager
def run_gcs_emulator(directory, _):
    [port] = find_free_ports(1)
    command = [Path(sys.executable).with_name("gcp-storage-emulator"), "start", "--in-memory"]
    command += ["--host", HOST, "--port", port, "--default-bucket", BUCKET]
    options = {"token": "anon", "project": "dummy", "endpoint_url": f"http://{HOST}:{port}"}
    with _run_server(command, port, directory, lambda: None):
        yield f"gs://{BUCKET}", options


@contextmanager
def run_azurite(directory, program):
    from azure.storage.blob import BlobServiceClient

    [port] = find_free_ports(1)
    key = b64encode(SECRET.encode()).decode()
    command = [
        "env",
        f"AZURITE_ACCOUNTS=dummy:{key}",
        program,
        "--blobHost",
        HOST,
        "--blobPort",
        port,
    ]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    connection = "DefaultEndpointsProtocol=http;AccountName=dummy;"
    connection += f"AccountKey={key};BlobEndpoint=http://{HOST}:{port}/dummy;"
    client = BlobServiceClient.from_connection_string(connection)
    with _run_server(command, port, directory, lambda: client.create_container(BUCKET)):
        yield f"az://{BUCKET}", {"connection_string": connection}


@contextmanager
def run_nginx(directory, program, root):
    [port] = find_free_ports(1)
    temporary_paths = "".join(
        f"{module}_temp_path {directory};"
        for module in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (directory / "nginx.conf").write_text(
        f"user {getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name};"
        f"daemon off; master_process off; pid {directory}/pid; events {{}}"
        f"http {{ access_log off; {temporary_paths} gzip on; gzip_types *; gzip_min_length 1;"
        f"server {{ listen {HOST}:{port}; root {root}; }} }}"
    )
    command = [program, "-c", directory / "nginx.conf", "-e", "stderr"]
    with _run_server(command, port, directory, lambda: None):
        yield f"http://{HOST}:{port}"
