"""The gateway's view of the mesh, and its calls to the other services."""

import asyncio
import hashlib
import random
from dataclasses import dataclass
from typing import Any

import grpc

from ..common import rpc
from ..common.member import MeshClient, role_name
from ..v1 import membership_pb2 as pb
from ..v1 import membership_pb2_grpc, scheduler_pb2_grpc, tokenizer_pb2, tokenizer_pb2_grpc, vision_encoder_pb2_grpc
from .errors import ApiError, from_rpc

CALL_TIMEOUT_S = 60.0
DESCRIBE_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Vocabulary:
    pieces: tuple[bytes, ...] = ()
    strip_leading_space: bool = False
    stop_token_ids: tuple[int, ...] = ()
    longest_piece: int = 0


class Upstream:
    """The scheduler pushes the list of members, so a gateway needs no address but the scheduler's."""

    def __init__(self, scheduler: str, member: pb.Member) -> None:
        self.client = MeshClient(scheduler, member, self._on_directive, self._on_disconnect)
        self.scheduler: Any = scheduler_pb2_grpc.SchedulerStub(self.client.channel)
        self._membership = membership_pb2_grpc.MembershipStub(self.client.channel)
        self._mesh: pb.Mesh | None = None
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._vocabulary: tuple[str, Vocabulary] | None = None
        self._vocabulary_lock = asyncio.Lock()

    @property
    def mesh(self) -> pb.Mesh:
        if self._mesh is None:
            raise ApiError(503, f"the scheduler at {self.client.address} is not connected")
        return self._mesh

    def check_serving(self) -> None:
        if self.mesh.unavailable:
            raise ApiError(503, f"the mesh is not ready: {self.mesh.unavailable}")

    async def describe(self) -> pb.Mesh:
        """Unlike `mesh`, it has the load and the stages' figures of this moment."""
        try:
            mesh: pb.Mesh = await self._membership.Describe(
                pb.DescribeRequest(), timeout=DESCRIBE_TIMEOUT_S, metadata=rpc.credentials()
            )
        except grpc.aio.AioRpcError as error:
            raise from_rpc(error, "scheduler") from None
        return mesh

    async def call_tokenizer(self, method: str, request: object) -> Any:
        if not self.mesh.model.takes_text:
            raise ApiError(400, "the mesh runs with --skip-tokenizer-init; send token ids to /v1/completions")
        stub = tokenizer_pb2_grpc.TokenizerStub(self._channel(random.choice(self._serving(pb.ROLE_TOKENIZER))))
        try:
            return await getattr(stub, method)(request, timeout=CALL_TIMEOUT_S, metadata=rpc.credentials())
        except grpc.aio.AioRpcError as error:
            raise from_rpc(error, "tokenizer") from None

    def encoder_for(self, image: bytes) -> tuple[str, Any]:
        """The address and stub of an encoder. Every gateway picks the same one for an image, so its cache is used."""
        addresses = self._serving(pb.ROLE_VISION_ENCODER)
        if len(addresses) > 1:
            digest = hashlib.sha256(image).digest()
            addresses.sort(key=lambda address: hashlib.sha256(digest + address.encode()).digest())
        return addresses[0], vision_encoder_pb2_grpc.VisionEncoderStub(self._channel(addresses[0]))

    async def vocabulary(self) -> Vocabulary:
        model = self.mesh.model
        if not model.takes_text:
            return Vocabulary()
        async with self._vocabulary_lock:
            if self._vocabulary is None or self._vocabulary[0] != model.revision:
                reply = await self.call_tokenizer("GetVocabulary", tokenizer_pb2.GetVocabularyRequest())
                pieces, stops = tuple(reply.pieces), tuple(reply.stop_token_ids)
                vocabulary = Vocabulary(pieces, reply.strip_leading_space, stops, max(map(len, pieces), default=0))
                self._vocabulary = (model.revision, vocabulary)
            return self._vocabulary[1]

    def _serving(self, role: pb.Role) -> list[str]:
        addresses = [m.address for m in self.mesh.members if (m.role, m.state) == (role, pb.STATE_SERVING)]
        if not addresses:
            raise ApiError(503, f"no {role_name(role)} is serving")
        return addresses

    def _channel(self, address: str) -> grpc.aio.Channel:
        if address not in self._channels:
            self._channels[address] = rpc.open_channel(address)
        return self._channels[address]

    def _on_directive(self, directive: pb.Directive) -> None:
        if directive.HasField("mesh"):
            self._mesh = directive.mesh
            # A dropped channel closes once the calls that still use it have ended.
            present = {member.address for member in directive.mesh.members}
            self._channels = {address: channel for address, channel in self._channels.items() if address in present}

    def _on_disconnect(self) -> None:
        self._mesh = None
