"""The gateway's view of the mesh, and its calls to the other services, which outlast the loss of one."""

import asyncio
import contextlib
import copy
import functools
import hashlib
import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc

from ...common.roles import role_name
from ...component import channels
from ...component.member import MeshClient
from ...v1 import membership_pb2 as pb
from ...v1 import membership_pb2_grpc, scheduler_pb2_grpc, tokenizer_pb2, tokenizer_pb2_grpc
from .. import timings
from ..errors import ApiError
from .inboxes import Inboxes
from .other_gateways import all_fail_too

CALL_TIMEOUT_S = 60.0
DESCRIBE_TIMEOUT_S = 5.0
RETRY_PAUSE_S = 1.0

Result = TypeVar("Result")


class OutageError(ApiError):
    """A part of the mesh is missing, and the same call may work once it is replaced."""

    def __init__(self, message: str, suspect: bool = False) -> None:
        super().__init__(503, message)
        self.suspect = suspect
        """Whether the sequence was in a step that failed, and so may be the cause."""


def _from_rpc(error: grpc.aio.AioRpcError, service: str, param: str | None) -> ApiError:
    reason = channels.describe(error)
    match error.code():
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED | grpc.StatusCode.ABORTED:
            return OutageError(f"{service}: {reason}", error.code() == grpc.StatusCode.ABORTED)
        case grpc.StatusCode.INVALID_ARGUMENT:
            return ApiError(400, f"{param}: {reason}" if param else reason, param)
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return ApiError(429, f"the {service} is overloaded: {reason}")
        case grpc.StatusCode.DEADLINE_EXCEEDED | grpc.StatusCode.FAILED_PRECONDITION:
            return ApiError(503, f"the {service} cannot serve now: {reason}")
        case _:
            return ApiError(500, f"the {service} reports: {reason}")


async def await_rpc(call: Awaitable[Result], service: str, param: str | None = None) -> Result:
    """Awaits a call or one of its messages, and turns its failure into ours."""
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        raise _from_rpc(error, service, param) from None
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise OutageError(f"the {service} was lost") from None  # its channel was closed under the call


@dataclass(frozen=True)
class Vocabulary:
    pieces: tuple[bytes, ...] = ()
    strip_leading_space: bool = False
    stop_token_ids: tuple[int, ...] = ()
    longest_piece: int = 0
    stop_strings: tuple[str, ...] = ()
    control_tokens: Mapping[int, str] = field(default_factory=dict)
    tool_format: tokenizer_pb2.ToolFormat | None = None
    reasoning_format: tokenizer_pb2.ReasoningFormat | None = None

    @functools.cached_property
    def pieces_with_control_tokens(self) -> tuple[bytes, ...]:
        spelled = {token_id: name.encode() for token_id, name in self.control_tokens.items()}
        return tuple(spelled.get(token_id, piece) for token_id, piece in enumerate(self.pieces))


class Upstream:
    """The scheduler pushes the list of members, so a gateway needs no address but the scheduler's."""

    def __init__(self, scheduler: str, member: pb.Member) -> None:
        self.client = MeshClient(scheduler, member, self._on_directive, self._on_disconnect)
        self.member = member
        self.inboxes = Inboxes()
        self.was_ready = False
        self.submitting = asyncio.Lock()
        """Held while a request's sequences are queued, if it has several."""

        self._mesh: pb.Mesh | None = None
        self._is_current = False
        self._changed = asyncio.Event()
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._vocabulary: dict[str, asyncio.Task[Vocabulary]] = {}  # of the latest revision

    @property
    def mesh(self) -> pb.Mesh:
        """As it was last seen."""
        if self._mesh is None:
            raise self._no_leader()
        return self._mesh

    def check_serving(self) -> None:
        if self.member.state == pb.STATE_DRAINING:
            raise ApiError(503, "this gateway is draining")
        if not self._is_current:
            raise self._no_leader()
        if self.mesh.unavailable:
            raise ApiError(503, f"the mesh is not ready: {self.mesh.unavailable}")

    async def is_worth_waiting_at(self) -> bool:
        """Whether a request is as well off here as at any other gateway, even if it has to wait for a recovery."""
        if self.member.state == pb.STATE_DRAINING or not self.was_ready:
            return False
        others = [m for m in self.mesh.members if (m.role, m.state) == (pb.ROLE_GATEWAY, pb.STATE_SERVING)]
        return self._is_current or await all_fail_too([m for m in others if m.address != self.member.address])

    async def with_retries(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """Repeats the attempt through an outage, for the recovery timeout. A mesh that is still starting gets none."""
        loop, deadline = asyncio.get_running_loop(), None
        while True:
            changed = self._changed
            try:
                return await attempt()
            except OutageError as outage:
                if not self.was_ready:
                    raise
                timeout = self.mesh.recovery_timeout_s
                deadline = deadline or loop.time() + timeout
                if loop.time() >= deadline:
                    raise ApiError(503, f"nothing took over within {timeout:.0f} s: {outage}") from None
            with contextlib.suppress(TimeoutError), timings.during("waiting"):
                async with asyncio.timeout(RETRY_PAUSE_S):
                    await changed.wait()

    def scheduler(self) -> Any:
        return scheduler_pb2_grpc.SchedulerStub(self._leader_channel())

    def check_takes_cache_salt(self) -> None:
        """Of the scheduler that leads at this moment, which may be another maker's."""
        if not self._is_current:
            raise self._no_leader()
        if not self.mesh.takes_cache_salt:
            raise ApiError(400, "cache_salt: this mesh's scheduler would ignore it", "cache_salt")

    async def describe(self) -> pb.Mesh:
        """Unlike `mesh`, it has the load and the stages' figures of this moment."""
        stub = membership_pb2_grpc.MembershipStub(self._leader_channel())
        call = stub.Describe(pb.DescribeRequest(), timeout=DESCRIBE_TIMEOUT_S, metadata=channels.credentials())
        mesh: pb.Mesh = await await_rpc(call, "scheduler")
        return mesh

    async def call_tokenizer(self, method: str, request: object) -> Any:
        if not self.mesh.model.takes_text:
            raise ApiError(400, "the mesh runs with --skip-tokenizer-init; send token ids to /v1/completions")

        async def attempt() -> Any:
            stub = tokenizer_pb2_grpc.TokenizerStub(self._channel(random.choice(self._serving(pb.ROLE_TOKENIZER))))
            call = getattr(stub, method)(request, timeout=CALL_TIMEOUT_S, metadata=channels.credentials())
            return await await_rpc(call, "tokenizer")

        return await self.with_retries(attempt)

    def encoder_for(self, digest: bytes, method: str) -> tuple[str, Any]:
        """An encoder's address, and its Prepare or PrepareFile, which takes and gives serialised messages.

        Every gateway picks the same one for an image's digest, so its cache is used.
        """
        addresses = self._serving(pb.ROLE_VISION_ENCODER)
        address = min(addresses, key=lambda address: hashlib.sha256(digest + address.encode()).digest())
        return address, self._channel(address).unary_stream(f"/vlmesh.v1.VisionEncoder/{method}")

    async def vocabulary(self) -> Vocabulary:
        model = self.mesh.model
        if not model.takes_text:
            return Vocabulary()
        call = self._vocabulary.get(model.revision)
        if call is None or (call.done() and call.exception()):
            call = asyncio.create_task(self._fetch_vocabulary())
            self._vocabulary = {model.revision: call}
        return await asyncio.shield(call)

    async def _fetch_vocabulary(self) -> Vocabulary:
        reply = await self.call_tokenizer("GetVocabulary", tokenizer_pb2.GetVocabularyRequest())
        return Vocabulary(
            tuple(reply.pieces),
            reply.strip_leading_space,
            tuple(reply.stop_token_ids),
            max(map(len, reply.pieces), default=0),
            tuple(reply.stop_strings),
            dict(reply.control_tokens),
            copy.deepcopy(reply.tool_format) if reply.HasField("tool_format") else None,  # lets go of the reply
            copy.deepcopy(reply.reasoning_format) if reply.HasField("reasoning_format") else None,
        )

    def _no_leader(self) -> OutageError:
        return OutageError(f"no scheduler at {self.client.address} is leading")

    def _leader_channel(self) -> grpc.aio.Channel:
        if self.client.channel is None:
            raise self._no_leader()
        return self.client.channel

    def _serving(self, role: pb.Role) -> list[str]:
        addresses = [m.address for m in self.mesh.members if (m.role, m.state) == (role, pb.STATE_SERVING)]
        if not addresses:
            raise OutageError(f"no {role_name(role)} is serving")
        return addresses

    def _channel(self, address: str) -> grpc.aio.Channel:
        if address in self._channels and channels.is_outdated(self._channels[address]):
            self._close(address)
        if address not in self._channels:
            self._channels[address] = channels.open_channel(address)
        return self._channels[address]

    def _close(self, address: str) -> None:
        task = asyncio.create_task(self._channels.pop(address).close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    def _on_directive(self, directive: pb.Directive) -> None:
        self.inboxes.feed(directive.feed.responses)
        if not directive.HasField("mesh"):
            return
        # Only a running pipeline knows these.
        if self._mesh and self.was_ready and not directive.mesh.load.num_blocks:
            directive.mesh.recovery_timeout_s = self._mesh.recovery_timeout_s
            directive.mesh.model.max_model_len = self._mesh.model.max_model_len
            named = {adapter.name for adapter in directive.mesh.adapters}
            directive.mesh.adapters.extend(adapter for adapter in self._mesh.adapters if adapter.name not in named)
        self._mesh, self._is_current = directive.mesh, True
        self.was_ready |= not directive.mesh.unavailable
        # Closing a channel ends the calls that a frozen service would never answer.
        for address in self._channels.keys() - {member.address for member in directive.mesh.members}:
            self._close(address)
        self._changed.set()
        self._changed = asyncio.Event()

    def _on_disconnect(self) -> None:
        self._is_current = False
        self.inboxes.fail(lambda: OutageError("the scheduler was lost"))
