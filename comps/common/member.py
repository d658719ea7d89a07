"""A service's place in the mesh: its status, and its call to the scheduler."""

import asyncio
import logging
import os
import secrets
from collections.abc import Callable

import grpc

from .. import __version__
from ..v1 import membership_pb2 as pb
from ..v1 import membership_pb2_grpc
from . import rpc
from .errors import VlmeshError

log = logging.getLogger(__name__)

HEARTBEAT_S = 1.0
REJOIN_PAUSE_S = 0.2


def new_member(role: pb.Role) -> pb.Member:
    return pb.Member(
        incarnation=secrets.token_hex(8), role=role, state=pb.STATE_LOADING, pid=os.getpid(), version=__version__
    )


def role_name(role: pb.Role) -> str:
    """The name of the command that runs this role."""
    return pb.Role.Name(role).removeprefix("ROLE_").lower().replace("_", "-")


def state_name(state: pb.State) -> str:
    return pb.State.Name(state).removeprefix("STATE_").lower()


class MeshClient:
    """Keeps a service joined to the scheduler, through restarts of either."""

    def __init__(
        self,
        scheduler: str,
        member: pb.Member,
        on_directive: Callable[[pb.Directive], None] = lambda directive: None,
        on_disconnect: Callable[[], None] = lambda: None,
    ) -> None:
        self.address = scheduler
        self.channel = rpc.open_channel(scheduler)
        self._member = member
        self._on_directive = on_directive
        self._on_disconnect = on_disconnect
        self._reports: asyncio.Queue[pb.Report] | None = None

    def report(self, report: pb.Report) -> None:
        """While no call is open the report is dropped: the epoch that it belongs to is over."""
        if self._reports is not None:
            self._reports.put_nowait(report)

    def announce(self) -> None:
        """Sends the member's status as it is now."""
        self.report(pb.Report(status=self._member))

    async def run(self) -> None:
        while True:
            await self.channel.channel_ready()
            try:
                await self._stay_joined()
            except grpc.aio.AioRpcError as error:
                if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED):
                    raise VlmeshError(f"the scheduler refused this service: {rpc.describe(error)}") from None
                log.warning("lost the scheduler at %s: %s", self.address, rpc.describe(error))
            self._on_disconnect()
            await asyncio.sleep(REJOIN_PAUSE_S)

    async def _stay_joined(self) -> None:
        call = membership_pb2_grpc.MembershipStub(self.channel).Join(metadata=rpc.credentials())
        reports = self._reports = asyncio.Queue[pb.Report]()
        self.announce()
        tasks = [asyncio.create_task(rpc.write_all(call, reports)), asyncio.create_task(self._beat(reports))]
        try:
            async for directive in call:
                self._on_directive(directive)
        finally:
            self._reports = None
            call.cancel()
            for task in tasks:
                task.cancel()

    async def _beat(self, reports: asyncio.Queue[pb.Report]) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            if reports.empty():
                self.announce()
