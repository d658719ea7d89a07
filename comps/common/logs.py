"""Logging for services: one line per event, on standard error."""

import logging
import os

_CHATTY_LIBRARIES = ("httpx", "httpx2", "httpcore", "httpcore2", "PIL", "uvicorn", "asyncio", "filelock", "grpc")


def configure_logging(service: str, level: str) -> None:
    logging.basicConfig(
        level=level.upper(),
        format=f"%(asctime)s %(levelname)s {service}[{os.getpid()}] %(message)s",
        datefmt="%H:%M:%S",
        force=True,
    )
    for name in _CHATTY_LIBRARIES:
        logging.getLogger(name).setLevel(logging.WARNING)
