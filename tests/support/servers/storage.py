"""An S3 server (moto's) and an SFTP server (asyncssh's). As a script, this module is either of them."""

import asyncio
import socket
import sys
import urllib.request
import uuid
from pathlib import Path

from tests.support.processes import ROOT
from tests.support.servers.base import HOST, Server

# With these, boto reads no file of the developer's and asks no metadata service, so nothing leaves loopback.
AWS_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "AWS_DEFAULT_REGION": "us-east-1",
    "NO_PROXY": HOST,
    "no_proxy": HOST,
}
SECRET = "dummy-secret-4711"


class _PythonServer(Server):
    def __init__(self):
        super().__init__()
        # It runs as this user, who can read the virtual environment.
        self._options = {"cwd": self.folder, "env": self._env | AWS_ENVIRONMENT | {"PYTHONPATH": str(ROOT)}}

    def _command(self):
        return [sys.executable, "-m", __name__, type(self).__name__, str(self.port)]

    def _answers(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


class S3(_PythonServer):
    """It keeps its objects in memory, and counts the bytes that are fetched from each bucket."""

    def __init__(self):
        super().__init__()
        self.endpoint = f"http://{HOST}:{self.port}"
        self.options = {"key": "dummy-key", "secret": SECRET, "endpoint_url": self.endpoint}

    @property
    def files(self):
        import fsspec

        return fsspec.filesystem("s3", use_listings_cache=False, **self.options)

    def create_bucket(self):
        self.files.mkdir(name := f"b{uuid.uuid4().hex[:8]}")
        return f"s3://{name}"

    def fetched(self, url):
        """The bytes of this object that have been sent so far."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.endpoint}/fetched/{url.removeprefix('s3://')}") as answer:
            return int(answer.read())


class Sftp(_PythonServer):
    """It serves `self.root` to any user with the password `SECRET`."""

    def __init__(self):
        super().__init__()
        self.root = self.folder / "root"
        self.root.mkdir()
        self.url = f"sftp://partner@{HOST}:{self.port}"
        self.options = {"password": SECRET, "look_for_keys": False, "allow_agent": False}
        self.known_hosts = self.folder / "known_hosts"


def serve_s3(port):
    import logging
    from collections import Counter

    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto, fetched = create_backend_app("s3"), Counter()

    def app(environ, start_response):
        path = environ["PATH_INFO"]
        if path.startswith("/fetched/"):
            start_response("200 OK", [])
            return [str(fetched[path.removeprefix("/fetched")]).encode()]
        body = list(moto(environ, start_response))
        fetched[path] += sum(map(len, body)) if environ["REQUEST_METHOD"] == "GET" else 0
        return body

    make_server(HOST, port, app, threaded=True).serve_forever()


async def serve_sftp(port):
    import asyncssh

    class Login(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return password == SECRET

    key = asyncssh.generate_private_key("ssh-ed25519")
    Path("known_hosts").write_text(f"[{HOST}]:{port} {key.export_public_key().decode()}")
    await asyncssh.listen(
        HOST,
        port,
        server_factory=Login,
        server_host_keys=[key],
        sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(Path("root").absolute())),
    )
    await asyncio.Event().wait()


if __name__ == "__main__":
    if sys.argv[1] == "S3":
        serve_s3(int(sys.argv[2]))
    else:
        asyncio.run(serve_sftp(int(sys.argv[2])))
