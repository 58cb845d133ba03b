"""Shards, hand-made tars and a web server for the tests."""

import hashlib
import http.server
import io
import os
import re
import tarfile
import threading
import urllib.parse

from tensorway import shards


def sample(number):
    return {"__key__": f"{number:05d}", "cls": number, "bin": b"%07d" % number * 30}


def pack(folder, count, **options):
    with shards.Writer(folder, **options) as out:
        for number in range(count):
            out.write(sample(number))
    return folder


def labels(batches):
    return [label for batch in batches for label in batch["cls"].tolist()]


def tar_bytes(members, format=tarfile.GNU_FORMAT):
    """Members are (name, bytes), or (name, link type, target)."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, content, *target in members:
            info = tarfile.TarInfo(name)
            if target:
                info.type, info.linkname = content, target[0]
            else:
                info.size = len(content)
            archive.addfile(info, None if target else io.BytesIO(content))
    return file.getvalue()


def flip(path, offset, *, keep_time=True):
    before, data = path.stat(), bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if keep_time else 10**9)))


class Server(http.server.ThreadingHTTPServer):
    """Serves a folder on loopback, and logs each GET as (path, bytes sent). `faults` spoil the next requests."""

    request_queue_size = 128

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.log, self.faults = [], []
        self.retry_after = None
        self.has_ranges = self.has_etags = True
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client may hang up on a body that it does not want."""

    def shard_requests(self):
        return [size for path, size in self.log if not path.endswith((".twindex", "/"))]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, urllib.parse.urlsplit(self.path).path
        fault = server.faults.pop(0) if server.faults else None
        path = server.root / name.lstrip("/")
        if isinstance(fault, int) or not path.exists():
            self.send_response(fault if isinstance(fault, int) else 404)
            if server.retry_after:
                self.send_header("Retry-After", server.retry_after)
            self.end_headers()
            return
        if path.is_dir():
            data = "".join(f'<a href="{child.name}">.</a>' for child in path.iterdir()).encode()
        else:
            data = path.read_bytes()
        wanted = server.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if wanted else 200)
        if server.has_etags:
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
        if wanted:
            self.send_header("Content-Range", f"bytes {wanted[1]}-{wanted[2]}/{len(data)}")
            data = data[int(wanted[1]) : int(wanted[2]) + 1]
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            server.log.append((name, len(data)))
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass
