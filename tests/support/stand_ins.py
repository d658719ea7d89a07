"""Local stand-ins for the public base images, so that the tests need no container registry.

Each is tagged by its recipe and stays in the engine for the next run.
"""

import hashlib
import inspect
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

from .engine import as_root, conda_install, one_at_a_time, run, succeeds

_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def python_image():
    """Debian with Python, pip and Redis. It also stands in for the Redis image."""
    return _made_once("python", _make_python)


def torch_image():
    """The same with a CPU build of torch, which PyPI does not have."""
    return _made_once("torch", _make_torch, python_image())


def _made_once(name, make, *parents):
    recipe = hashlib.sha256("".join([inspect.getsource(make), *parents]).encode()).hexdigest()[:12]
    image = f"localhost/vlmesh-test/stand-in-{name}:{recipe}"
    with one_at_a_time("stand-ins"):
        if not succeeds("docker", "image", "inspect", image):
            folder = Path(tempfile.mkdtemp(prefix="vlmesh-stand-in-"))
            try:
                make(image, folder, *parents)
            finally:
                as_root("rm", "--recursive", "--force", "--one-file-system", folder)
    return image


def _make_python(image, folder):
    if not (shutil.which("debootstrap") or Path("/usr/sbin/debootstrap").exists()):
        as_root("apt-get", "update", "-qq")
        as_root("apt-get", "install", "-qq", "--yes", "debootstrap")
    root = folder / "root"
    packages = "python3,python3-pip,python3-venv,redis-server"
    as_root("debootstrap", "--variant=minbase", f"--include={packages}", "bookworm", root)
    # Builds reach the package index as this machine does, perhaps through a proxy with a CA of its own.
    as_root("cp", ssl.get_default_verify_paths().cafile or _CERTIFICATES, f"{root}{_CERTIFICATES}")
    as_root("tar", "--create", "--file", folder / "root.tar", "--exclude=*.deb", "--directory", root, ".")
    variables = f"PATH=/usr/local/bin:/usr/sbin:/usr/bin SSL_CERT_FILE={_CERTIFICATES} PIP_CERT={_CERTIFICATES}"
    run("docker", "import", "--change", f"ENV {variables}", folder / "root.tar", image)


def _make_torch(image, folder, parent):
    conda_install(folder / "conda", "--relocate-prefix", "/opt/conda", "python=3.11", "pip", "pytorch=*=cpu_generic*")
    for headers in folder.glob("conda/include"):
        shutil.rmtree(headers)
    (folder / "Dockerfile").write_text(f"FROM {parent}\nENV PATH=/opt/conda/bin:$PATH\nCOPY conda /opt/conda\n")
    run("docker", "build", "--tag", image, folder, stdin=subprocess.DEVNULL)
