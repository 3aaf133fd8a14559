"""fsspec's SFTP, which by itself would give the credentials to any host, and wait for ever for one that is silent."""

from __future__ import annotations

import os

import paramiko
from fsspec.implementations.sftp import SFTPFileSystem

from batch_celery.errors import StepError

_KNOWN_HOSTS = ("/etc/ssh/ssh_known_hosts", "~/.ssh/known_hosts")
_TIMEOUT = 60


class CheckedSftp(SFTPFileSystem):  # type: ignore[misc]
    """It takes one more option: `known_hosts`, the file with the hosts' keys."""

    def _connect(self) -> None:
        options = {"timeout": _TIMEOUT} | self.ssh_kwargs
        given = options.pop("known_hosts", None)
        files = [os.path.expanduser(each) for each in ([given] if given else _KNOWN_HOSTS)]
        self.client = client = paramiko.SSHClient()
        client.set_missing_host_key_policy(_Refuse(self.host, options.get("port", 22), files[-1]))
        for file in files if given else filter(os.path.exists, files):
            client.load_system_host_keys(file)
        try:
            client.connect(self.host, **options)
            self.ftp = client.open_sftp()
        except BaseException as error:
            client.close()
            if isinstance(error, paramiko.BadHostKeyException):
                raise StepError(
                    f"The SSH key of {self.host} has changed to {error.key.fingerprint}, so it may be another machine. "
                    f"Ask its owner. If the key is right, replace the old one in {files[-1]} and restart."
                ) from None
            raise
        self.ftp.get_channel().settimeout(options["timeout"])


class _Refuse(paramiko.MissingHostKeyPolicy):  # type: ignore[misc]
    def __init__(self, host: str, port: int, file: str) -> None:
        self._remedy = f"ssh-keyscan -p {port} {host} >> {file}"

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        raise StepError(
            f"The SSH key of {hostname} is unknown. Check with its owner that it is {key.fingerprint}. Then run "
            f"`{self._remedy}` for every worker, or name another file as known_hosts in storage_options, and restart."
        )
