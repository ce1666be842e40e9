"""Just enough WebDriver for Firefox and WebKit, which Playwright drives only in its own builds."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from http.client import HTTPConnection

PATIENCE = 60  # seconds


@contextmanager
def running(program, *arguments, **options):
    path = shutil.which(program)
    assert path, f"this test needs {program} on PATH; .ci/run names the packages"
    with subprocess.Popen([path, *arguments], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def eventually(attempt):
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return attempt()
        except (OSError, ValueError):
            assert time.monotonic() < deadline, "the browser did not start"
            time.sleep(0.1)


@contextmanager
def firefox(folder):
    """Gives a function that sends a command. Firefox takes them over its Marionette protocol."""
    settings = {"marionette.port": 0, "network.dns.disabled": True}
    lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in settings.items())
    (folder / "user.js").write_text("".join(lines))
    names = {"url": "Navigate", "execute/sync": "ExecuteScript", "actions": "PerformActions"}
    names |= {"window/rect": "SetWindowRect", "session": "NewSession"}
    home = os.environ | {"HOME": str(folder)}
    with running("firefox-esr", "--headless", "--marionette", "--profile", folder, env=home):
        port = eventually(lambda: int((folder / "MarionetteActivePort").read_text()))
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
            stream = connection.makefile("rb")

            def receive():
                length = b"".join(iter(lambda: stream.read(1) or b":", b":"))
                return json.loads(stream.read(int(length)))

            def send(command, **body):
                message = json.dumps([0, 1, f"WebDriver:{names.get(command, command)}", body])
                connection.sendall(f"{len(message)}:{message}".encode())
                *_, error, result = receive()
                assert error is None, error
                return result.get("value")

            receive()
            send("session")
            yield send


@contextmanager
def webkit(folder):
    """The same for WebKitGTK, which needs a screen."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def request(method, path, body=None):
        connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
        connection.request(method, path, body and json.dumps(body))
        response = connection.getresponse()
        value = json.load(response)["value"]
        assert response.status == 200, value
        return value

    screen = "-displayfd", "1", "-screen", "0", "1400x1000x24"
    with running("Xvfb", *screen, stdout=subprocess.PIPE, text=True) as server:
        settings = {"DISPLAY": f":{server.stdout.readline().strip()}", "HOME": str(folder)}
        with running("WebKitWebDriver", f"--port={port}", env=os.environ | settings):
            eventually(lambda: request("GET", "/status"))
            session = "/session/" + request("POST", "/session", {"capabilities": {}})["sessionId"]
            try:
                yield lambda command, **body: request("POST", f"{session}/{command}", body)
            finally:
                request("DELETE", session)
