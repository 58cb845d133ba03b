"""PostgreSQL, the BigQuery emulator and Chromium, each started by the tests and reaching only loopback."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import psycopg

from support import eventually, reserve_port

HERE = Path(__file__).parent


class Postgres:
    PASSWORD = "s3cret-word"

    def __enter__(self):
        found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        assert found, "These tests need PostgreSQL's server. On Debian: apt-get install postgresql"
        self.programs = Path(found).resolve().parent
        self.folder = Path(tempfile.mkdtemp(prefix="tensorway-postgres-"))
        self.options = {"cwd": self.folder, "stdout": subprocess.DEVNULL}
        (self.folder / "password").write_text(self.PASSWORD)
        if os.geteuid() == 0:  # It refuses to run as root.
            shutil.chown(self.folder, "nobody")
            self.options["user"] = "nobody"
        flags = ["-D", "data", "-U", "team", "--pwfile=password", "-A", "md5", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run([self.programs / "initdb", *flags], check=True, **self.options)
        self.port, self.names = reserve_port(self), itertools.count()
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        # A zone that is not UTC shows whether times come back right.
        settings = ["listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories=", "fsync=off"]
        flags = [f"--{each}" for each in (*settings, "timezone=Asia/Tokyo", "log_min_messages=panic")]
        self.process = subprocess.Popen([self.programs / "postgres", "-D", "data", *flags], **self.options)
        eventually(lambda: self.execute("SELECT 1"), timeout=90)

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(90)

    def url(self, database):
        return f"postgresql://team:{self.PASSWORD}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            return connection.execute(statement)

    def new_database(self):
        name = f"runs_{next(self.names)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)


class Emulator:
    def __init__(self, folder):
        self.folder = folder

    def __enter__(self):
        environment = HERE.parent.parent / "build" / "bigquery-emulator"
        stamp = environment / "installed"
        ready = stamp.exists() and stamp.read_text() == (HERE / "emulator-requirements.txt").read_text()
        assert ready, "These tests need the BigQuery emulator. Run: tests/runs/install_emulator.sh"
        port = reserve_port(self)
        flags = ["--host", "127.0.0.1", "--port", str(port), "--grpc-port", "0", "--data-dir", self.folder]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [environment / "bin" / "python", "-c", "from local_bigquery.cli import main; main()", *flags],
                env={"HOME": str(environment)},
                stdout=log,
                stderr=log,
            )
        self.endpoint = f"http://127.0.0.1:{port}"
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            eventually(lambda: direct.open(f"{self.endpoint}/bigquery/v2/projects/local/datasets").read(), timeout=120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()


class Browser:
    """Headless Chromium, driven over its DevTools pipe. It can resolve no name."""

    def __init__(self, folder):
        self.folder = folder

    def __enter__(self):
        program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
        assert program, "These tests need Chromium. On Debian: apt-get install chromium"
        flags = [
            *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--no-proxy-server"),
            *("--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
            *("--remote-debugging-pipe", "--window-size=1280,900", f"--user-data-dir={self.folder}"),
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
        ]
        self.process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "HOME": str(self.folder)},
            start_new_session=True,
        )
        self.numbers, self.events, self.unread = itertools.count(1), [], b""
        return self

    def __exit__(self, *exception):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.__exit__(*exception)

    def call(self, method, session=None, **parameters):
        request = {"id": next(self.numbers), "method": method, "params": parameters}
        self.process.stdin.write(json.dumps(request | ({"sessionId": session} if session else {})).encode() + b"\0")
        self.process.stdin.flush()
        while True:
            while b"\0" not in self.unread:
                piece = self.process.stdout.read1()
                assert piece, "Chromium ended"
                self.unread += piece
            text, self.unread = self.unread.split(b"\0", 1)
            if (message := json.loads(text)).get("id") == request["id"]:
                return message["result"]
            self.events.append(message)

    def open(self, path):
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.session = self.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable", self.session)
        self.events.clear()
        self.call("Page.navigate", self.session, url=path.as_uri())
        eventually(lambda: self.js("location.protocol === 'file:' && document.readyState === 'complete'"), timeout=90)

    def resize(self, width, height):
        self.call(
            "Emulation.setDeviceMetricsOverride",
            self.session,
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )

    def press(self, key):
        text = {"text": "\r"} if key == "Enter" else {}
        code = {"Tab": 9, "Enter": 13, "Escape": 27, "End": 35, "Home": 36, "ArrowLeft": 37, "ArrowRight": 39}[key]
        self.call("Input.dispatchKeyEvent", self.session, type="keyDown", key=key, windowsVirtualKeyCode=code, **text)
        self.call("Input.dispatchKeyEvent", self.session, type="keyUp", key=key, windowsVirtualKeyCode=code)

    def type(self, selector, text):
        self.js(f"document.querySelector({json.dumps(selector)}).select()")
        self.call("Input.insertText", self.session, text=text)

    def box(self, selector, *, scroll=False):
        element = f"document.querySelector({json.dumps(selector)})"
        if scroll:
            self.js(f"{element}.scrollIntoView({{block: 'center'}})")
        return self.js(f"{element}.getBoundingClientRect().toJSON()")

    def click(self, selector, *, across=0.5):
        box = self.box(selector, scroll=True)
        at = {"x": box["left"] + across * box["width"], "y": box["top"] + box["height"] / 2}
        self.call("Input.dispatchMouseEvent", self.session, type="mouseMoved", **at)
        for step in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", self.session, type=step, button="left", clickCount=1, **at)

    def js(self, expression):
        answer = self.call("Runtime.evaluate", self.session, expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.js(f"{elements}.filter(each => each.checkVisibility()).map(each => each.textContent)")

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]
