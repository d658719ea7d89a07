"""A mesh for one program's own use, which starts it, asks it and stops it."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from typing import Self

import httpx2
import yaml

from ...common.errors import ERROR_PREFIX, VlmeshError
from ...common.lora_modules import as_entries
from ...common.rpc.network import free_port
from ..flags import as_typed, flag, read_settings, with_config
from ..settings import ServeSettings

POLL_S = 0.1
PARENT_POLL_S = 0.5
STOP_TIMEOUT_S = 30.0

# A file or a variable that was meant for a server may set these too.
_OF_A_SERVER = ("host", "port", "api_key", "ssl_certfile", "ssl_keyfile", "root_path", "nnodes", "log_format")


class PrivateMesh:
    """`vlmesh serve` on a free port of loopback, with a key that only this object knows. It serves once it is made.

    `options` are serve's flags, by the names of their fields. It is a process of its own, since the caller's signals
    and threads are not ours, and it ends by itself if the caller is killed.
    """

    def __init__(self, options: Mapping[str, object]) -> None:
        given = as_typed(ServeSettings, options, "option")
        if taken := [name for name in _OF_A_SERVER if name in given]:
            raise VlmeshError(f"a private mesh has no {flag(taken[0])}; for a server, run `vlmesh serve`")
        self.api_key = secrets.token_hex(24)
        flags = {name: value for name, value in with_config(ServeSettings, given).items() if name not in _OF_A_SERVER}
        flags.pop("config", None)
        self._flags = flags | {"api_key": self.api_key, "log_format": "json", "parent_pid": os.getpid()}
        left_out = {f"VLMESH_{name.upper()}" for name in _OF_A_SERVER}
        self._environment = {name: value for name, value in os.environ.items() if name.upper() not in left_out}
        self._folder = os.getcwd()
        self._start(self._flags)

    def restart(self, lora_modules: dict[str, str]) -> None:
        """With these adapters, and all else as at first. If that fails it is closed."""
        self.close()
        self._start(self._flags | {"lora_modules": json.dumps(as_entries(lora_modules))})

    def _start(self, flags: dict[str, object]) -> None:
        flags = flags | {"port": free_port()}
        self.settings = read_settings(ServeSettings, flags)
        self.url = f"http://127.0.0.1:{self.settings.port}"
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "vlmesh", "serve", "--config", "/dev/stdin"],  # others can read flags
            env=self._environment,
            cwd=self._folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C ends the caller's wait, as in a notebook's cell, and not the mesh
        )
        self._stop = weakref.finalize(self, _stop, process)
        try:
            output = _Output(process, is_verbose="log_level" in self.settings.model_fields_set)
            assert process.stdin
            with contextlib.suppress(BrokenPipeError), process.stdin:
                yaml.safe_dump(flags, process.stdin)
            self._wait_until_ready(process, output)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Returns once its processes have ended."""
        self._stop()

    @property
    def is_closed(self) -> bool:
        return not self._stop.alive

    def _wait_until_ready(self, process: subprocess.Popen[str], output: "_Output") -> None:
        """As in `serve`, loading has no time limit, since a service that fails ends it."""
        headers = {"Authorization": f"Bearer {self.api_key}"}
        with httpx2.Client(base_url=self.url, headers=headers, trust_env=False, timeout=10) as client:
            while process.poll() is None:
                with contextlib.suppress(httpx2.HTTPError):
                    # Only our own gateway takes the key.
                    if client.get("/health").is_success and client.get("/v1/mesh").is_success:
                        return
                time.sleep(POLL_S)
        raise VlmeshError(output.last_error() or f"the mesh ended with status {process.returncode} as it started")


class _Output:
    """Passes on warnings, and what `serve` itself says of the download and the start."""

    def __init__(self, process: subprocess.Popen[str], is_verbose: bool) -> None:
        self._error = ""
        self._is_verbose = is_verbose
        self._thread = threading.Thread(target=self._relay, args=(process,), daemon=True)
        self._thread.start()

    def last_error(self) -> str:
        self._thread.join(STOP_TIMEOUT_S)
        return self._error

    def _relay(self, process: subprocess.Popen[str]) -> None:
        assert process.stderr
        with process.stderr:
            for line in process.stderr:
                if line.startswith(ERROR_PREFIX):
                    self._error = line.removeprefix(ERROR_PREFIX).strip()
                elif shown := self._shown(line):
                    with contextlib.suppress(OSError, ValueError):  # the caller's stream may be closed
                        print(shown, file=sys.stderr, flush=True)

    def _shown(self, line: str) -> str:
        try:
            entry = json.loads(line)
            service, level, message = entry["service"], entry["level"], entry["message"]
        except (ValueError, LookupError, TypeError):
            return line.rstrip()
        if not self._is_verbose and level == "info" and (service != "serve" or message == "stopped"):
            return ""
        return f"vlmesh {service}: {message}\n{entry.get('exception', '')}".rstrip()


def _stop(process: subprocess.Popen[str]) -> None:
    process.send_signal(signal.SIGINT)  # SIGTERM would drain
    try:
        process.wait(STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def stop_after_parent(pid: int) -> None:
    """For `serve`: as Ctrl-C, once `pid` is no longer its parent.

    The kernel's own signal would come when the thread that started it ends, and a pipe stays open in forked copies.
    """

    def watch() -> None:
        while os.getppid() == pid:
            time.sleep(PARENT_POLL_S)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()
