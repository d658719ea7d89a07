"""A tokenizer for text models with the ChatML format and a byte-level vocabulary, such as SmolLM2 and Qwen2.5.

It does by hand what `vlmesh.component` would, as a component in another language must, except for TLS. Of vlmesh it
uses only the generated stubs, and `Checkpoint` to find the model's files. See docs/components.md.
"""

import hmac
import os
import queue
import secrets
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import tokenizers
from grpc_health.v1 import health, health_pb2_grpc

from vlmesh.models.checkpoint import Checkpoint
from vlmesh.v1 import membership_pb2, membership_pb2_grpc, tokenizer_pb2_grpc
from vlmesh.v1 import tokenizer_pb2 as pb

TOKEN = os.environ.get("VLMESH_MESH_TOKEN", "")
METADATA = [("vlmesh-token", TOKEN)] if TOKEN else []
SERVER_OPTIONS = [
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.max_receive_message_length", 96 << 20),
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
]


class ChatMl(tokenizer_pb2_grpc.TokenizerServicer):
    """The role: tokenizer.proto."""

    def __init__(self, path):
        self.raw, self.plain = tokenizers.Tokenizer.from_file(path), tokenizers.Tokenizer.from_file(path)
        self.plain.encode_special_tokens = True  # so that what a user types stays text
        self.start, self.end = self.raw.token_to_id("<|im_start|>"), self.raw.token_to_id("<|im_end|>")
        if self.start is None or self.end is None:
            raise SystemExit("this model's tokenizer has no ChatML tokens")

    def text(self, text):
        return self.plain.encode(text, add_special_tokens=False).ids

    def Render(self, request, context):
        if request.tools or any(message.tool_calls for message in request.messages):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "this tokenizer takes no tools")
        ids = []
        for message in request.messages:
            if any(part.HasField("image") for part in message.parts):
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "this tokenizer takes no images")
            content = "\n".join(part.text for part in message.parts)
            ids += [self.start, *self.text(f"{message.role}\n{content}"), self.end, *self.text("\n")]
        if request.add_generation_prompt:
            ids += [self.start, *self.text("assistant\n")]
        return pb.RenderResponse(token_ids=ids)

    def Encode(self, request, context):
        encoding = self.raw.encode(request.text, add_special_tokens=request.add_special_tokens)
        return pb.EncodeResponse(token_ids=encoding.ids)

    def Decode(self, request, context):
        if max(request.token_ids, default=0) >= self.raw.get_vocab_size():
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a token id is outside the vocabulary")
        return pb.DecodeResponse(text=self.raw.decode(list(request.token_ids), skip_special_tokens=False))

    def GetVocabulary(self, request, context):
        # A byte-level vocabulary writes the printable bytes as themselves, and the others as U+0100 and up.
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        byte_of = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
        added = {n: b"" if t.special else t.content.encode() for n, t in self.raw.get_added_tokens_decoder().items()}
        pieces = [
            added[n] if n in added else bytes(map(byte_of.get, self.raw.id_to_token(n)))
            for n in range(self.raw.get_vocab_size())
        ]
        control = {n: self.raw.id_to_token(n) for n, piece in added.items() if not piece}
        return pb.Vocabulary(pieces=pieces, stop_token_ids=[self.end], control_tokens=control)


class TokenCheck(grpc.ServerInterceptor):
    def intercept_service(self, continuation, details):
        given = dict(details.invocation_metadata).get("vlmesh-token", "")
        if (
            not TOKEN
            or details.method.startswith("/grpc.health.")
            or hmac.compare_digest(given.encode(), TOKEN.encode())
        ):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, "the mesh token is missing or wrong")
        )


class Probes(BaseHTTPRequestHandler):
    """It is ready once a scheduler has accepted it, so it never replaces a tokenizer that works. It has no metrics."""

    joined = False

    def do_GET(self):
        self.send_response({"/live": 200, "/metrics": 200, "/health": 200 if self.joined else 503}.get(self.path, 404))
        self.end_headers()

    def log_message(self, *_):
        pass


def join(host, port):
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def find_leader(names):
    """(term, incarnation, address, failure timeout) of the scheduler with the highest term, if any leads."""
    pulses = []
    for host, _, port in (name.rpartition(":") for name in names.split(",")):
        for *_, (ip, *_) in socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM):
            address = join(ip, port)
            with open_channel(address) as channel:
                stub = membership_pb2_grpc.MembershipStub(channel)
                try:
                    pulse = next(stub.Watch(membership_pb2.WatchRequest(), timeout=2, metadata=METADATA))
                except grpc.RpcError as error:
                    exit_if_refused(error)
                    continue
            pulses.append((pulse.term, pulse.incarnation, address, pulse.failure_timeout_s))
    return max((pulse for pulse in pulses if pulse[0]), default=None)


def exit_if_refused(error):
    if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED):
        print(f"the scheduler refused this service: {error.details()}", flush=True)
        os._exit(1)


def stay_joined(names, member, changed):
    """Membership: a status on every beat and change, for as long as the same scheduler leads."""
    while True:
        try:
            if leader := find_leader(names):
                with open_channel(leader[2]) as channel:
                    reports = queue.SimpleQueue()
                    call = membership_pb2_grpc.MembershipStub(channel).Join(iter(reports.get, None), metadata=METADATA)
                    try:
                        while call.is_active() and find_leader(names) == leader:
                            reports.put(membership_pb2.Report(status=member))
                            changed.wait(leader[3] / 4)
                            changed.clear()
                            Probes.joined |= call.is_active()  # a refusal would have ended it by now
                    finally:
                        reports.put(None)
                    if call.done():
                        exit_if_refused(call)
        except socket.gaierror:
            pass  # the schedulers' name has no addresses yet
        time.sleep(0.2)


def main(role=ChatMl):
    setting = os.environ.get
    checkpoint = Checkpoint.open(os.environ["VLMESH_MODEL"], setting("VLMESH_REVISION") or None)
    host = setting("VLMESH_HOST", "127.0.0.1")
    # A pool will do, since a tokenizer's calls never wait. An encoder's do, and each would hold a thread.
    server = grpc.server(ThreadPoolExecutor(8), interceptors=[TokenCheck()], options=SERVER_OPTIONS)
    tokenizer_pb2_grpc.add_TokenizerServicer_to_server(role(str(checkpoint.path("tokenizer.json"))), server)
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    port = server.add_insecure_port(join(host, setting("VLMESH_PORT", "0")))
    server.start()
    ThreadingHTTPServer.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
    probes = ThreadingHTTPServer((host, int(setting("VLMESH_METRICS_PORT", "0"))), Probes)
    own = setting("VLMESH_ADVERTISE_HOST") or (
        socket.gethostbyname(socket.gethostname()) if host == "0.0.0.0" else host
    )
    member = membership_pb2.Member(
        incarnation=secrets.token_hex(8),
        role=membership_pb2.ROLE_TOKENIZER,
        state=membership_pb2.STATE_SERVING,
        address=join(own, port),
        metrics_address=join(own, probes.server_port),
        pid=os.getpid(),
        version="example",
        model_revision=checkpoint.revision,
    )
    changed, ending = threading.Event(), threading.Event()
    schedulers = setting("VLMESH_SCHEDULER", "127.0.0.1:50051")
    threading.Thread(target=probes.serve_forever, daemon=True).start()
    threading.Thread(target=stay_joined, args=(schedulers, member, changed), daemon=True).start()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: ending.set())
    ending.wait()

    # Draining: gateways hear of it and send no more calls, and those under way finish.
    member.state = membership_pb2.STATE_DRAINING
    changed.set()
    time.sleep(0.5)
    server.stop(grace=30).wait()


if __name__ == "__main__":
    main()
