from . import scheduler_pb2 as _scheduler_pb2
from . import sequence_pb2 as _sequence_pb2
from . import stage_pb2 as _stage_pb2
from . import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROLE_UNSPECIFIED: _ClassVar[Role]
    ROLE_GATEWAY: _ClassVar[Role]
    ROLE_TOKENIZER: _ClassVar[Role]
    ROLE_VISION_ENCODER: _ClassVar[Role]
    ROLE_SCHEDULER: _ClassVar[Role]
    ROLE_LLM_STAGE: _ClassVar[Role]

class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATE_UNSPECIFIED: _ClassVar[State]
    STATE_LOADING: _ClassVar[State]
    STATE_SERVING: _ClassVar[State]
    STATE_STANDBY: _ClassVar[State]
    STATE_DRAINING: _ClassVar[State]
ROLE_UNSPECIFIED: Role
ROLE_GATEWAY: Role
ROLE_TOKENIZER: Role
ROLE_VISION_ENCODER: Role
ROLE_SCHEDULER: Role
ROLE_LLM_STAGE: Role
STATE_UNSPECIFIED: State
STATE_LOADING: State
STATE_SERVING: State
STATE_STANDBY: State
STATE_DRAINING: State

class WatchRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Pulse(_message.Message):
    __slots__ = ("term", "incarnation", "failure_timeout_s")
    TERM_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    FAILURE_TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    term: int
    incarnation: str
    failure_timeout_s: float
    def __init__(self, term: _Optional[int] = ..., incarnation: _Optional[str] = ..., failure_timeout_s: _Optional[float] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("incarnation", "role", "state", "address", "metrics_address", "pid", "version", "model_revision", "stage", "checksums", "tower", "encoder", "https")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    METRICS_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_REVISION_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    TOWER_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    HTTPS_FIELD_NUMBER: _ClassVar[int]
    incarnation: str
    role: Role
    state: State
    address: str
    metrics_address: str
    pid: int
    version: str
    model_revision: str
    stage: StageStatus
    checksums: Checksums
    tower: str
    encoder: EncoderLoad
    https: bool
    def __init__(self, incarnation: _Optional[str] = ..., role: _Optional[_Union[Role, str]] = ..., state: _Optional[_Union[State, str]] = ..., address: _Optional[str] = ..., metrics_address: _Optional[str] = ..., pid: _Optional[int] = ..., version: _Optional[str] = ..., model_revision: _Optional[str] = ..., stage: _Optional[_Union[StageStatus, _Mapping]] = ..., checksums: _Optional[_Union[Checksums, _Mapping]] = ..., tower: _Optional[str] = ..., encoder: _Optional[_Union[EncoderLoad, _Mapping]] = ..., https: _Optional[bool] = ...) -> None: ...

class EncoderLoad(_message.Message):
    __slots__ = ("busy_share", "num_queued_images", "num_queued_tiles")
    BUSY_SHARE_FIELD_NUMBER: _ClassVar[int]
    NUM_QUEUED_IMAGES_FIELD_NUMBER: _ClassVar[int]
    NUM_QUEUED_TILES_FIELD_NUMBER: _ClassVar[int]
    busy_share: float
    num_queued_images: int
    num_queued_tiles: int
    def __init__(self, busy_share: _Optional[float] = ..., num_queued_images: _Optional[int] = ..., num_queued_tiles: _Optional[int] = ...) -> None: ...

class Checksums(_message.Message):
    __slots__ = ("parts",)
    class PartsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.ScalarMap[str, int]
    def __init__(self, parts: _Optional[_Mapping[str, int]] = ...) -> None: ...

class LayerRange(_message.Message):
    __slots__ = ("first", "end")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    first: int
    end: int
    def __init__(self, first: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class Capacity(_message.Message):
    __slots__ = ("num_ranks", "on_gpu", "memory_bytes", "runtime_bytes", "bytes_per_weight", "bytes_per_activation", "bytes_per_kv_value", "offload_bytes", "kv_cache_bytes", "bytes_per_embedding_value", "extra_bytes_per_kv_head", "embedding_on_disk", "layer_bytes_per_weight", "head_bytes_per_weight", "adapter_bytes")
    NUM_RANKS_FIELD_NUMBER: _ClassVar[int]
    ON_GPU_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_BYTES_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_KV_VALUE_FIELD_NUMBER: _ClassVar[int]
    OFFLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_EMBEDDING_VALUE_FIELD_NUMBER: _ClassVar[int]
    EXTRA_BYTES_PER_KV_HEAD_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_ON_DISK_FIELD_NUMBER: _ClassVar[int]
    LAYER_BYTES_PER_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    HEAD_BYTES_PER_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_BYTES_FIELD_NUMBER: _ClassVar[int]
    num_ranks: int
    on_gpu: bool
    memory_bytes: int
    runtime_bytes: int
    bytes_per_weight: float
    bytes_per_activation: int
    bytes_per_kv_value: int
    offload_bytes: int
    kv_cache_bytes: int
    bytes_per_embedding_value: int
    extra_bytes_per_kv_head: int
    embedding_on_disk: bool
    layer_bytes_per_weight: _containers.RepeatedScalarFieldContainer[float]
    head_bytes_per_weight: float
    adapter_bytes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, num_ranks: _Optional[int] = ..., on_gpu: _Optional[bool] = ..., memory_bytes: _Optional[int] = ..., runtime_bytes: _Optional[int] = ..., bytes_per_weight: _Optional[float] = ..., bytes_per_activation: _Optional[int] = ..., bytes_per_kv_value: _Optional[int] = ..., offload_bytes: _Optional[int] = ..., kv_cache_bytes: _Optional[int] = ..., bytes_per_embedding_value: _Optional[int] = ..., extra_bytes_per_kv_head: _Optional[int] = ..., embedding_on_disk: _Optional[bool] = ..., layer_bytes_per_weight: _Optional[_Iterable[float]] = ..., head_bytes_per_weight: _Optional[float] = ..., adapter_bytes: _Optional[_Iterable[int]] = ...) -> None: ...

class Workload(_message.Message):
    __slots__ = ("max_step_tokens", "max_num_seqs", "context", "max_cross_rows", "max_run_rows")
    MAX_STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    MAX_CROSS_ROWS_FIELD_NUMBER: _ClassVar[int]
    MAX_RUN_ROWS_FIELD_NUMBER: _ClassVar[int]
    max_step_tokens: int
    max_num_seqs: int
    context: int
    max_cross_rows: int
    max_run_rows: int
    def __init__(self, max_step_tokens: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., context: _Optional[int] = ..., max_cross_rows: _Optional[int] = ..., max_run_rows: _Optional[int] = ...) -> None: ...

class StageStatus(_message.Message):
    __slots__ = ("backend", "capacity", "devices", "host_id", "cpus", "num_threads", "index", "epoch", "layers", "weight_bytes", "kv_cache_bytes", "num_blocks", "last_step_received", "last_step_finished", "busy_seconds", "num_images", "spare", "preloaded", "load_seconds", "step_version", "arithmetic", "fallbacks", "features", "num_window_blocks", "num_states", "last_layers", "mirror", "copies", "adapters")
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    HOST_ID_FIELD_NUMBER: _ClassVar[int]
    CPUS_FIELD_NUMBER: _ClassVar[int]
    NUM_THREADS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FINISHED_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NUM_IMAGES_FIELD_NUMBER: _ClassVar[int]
    SPARE_FIELD_NUMBER: _ClassVar[int]
    PRELOADED_FIELD_NUMBER: _ClassVar[int]
    LOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEP_VERSION_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    NUM_WINDOW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUM_STATES_FIELD_NUMBER: _ClassVar[int]
    LAST_LAYERS_FIELD_NUMBER: _ClassVar[int]
    MIRROR_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    backend: str
    capacity: Capacity
    devices: _containers.RepeatedScalarFieldContainer[str]
    host_id: str
    cpus: _containers.RepeatedScalarFieldContainer[int]
    num_threads: int
    index: int
    epoch: int
    layers: LayerRange
    weight_bytes: int
    kv_cache_bytes: int
    num_blocks: int
    last_step_received: int
    last_step_finished: int
    busy_seconds: float
    num_images: int
    spare: bool
    preloaded: LayerRange
    load_seconds: float
    step_version: int
    arithmetic: _tensor_pb2.DType
    fallbacks: _containers.RepeatedScalarFieldContainer[str]
    features: _containers.RepeatedScalarFieldContainer[str]
    num_window_blocks: int
    num_states: int
    last_layers: LayerRange
    mirror: MirrorProgress
    copies: _containers.RepeatedCompositeFieldContainer[MirrorCopy]
    adapters: _containers.ScalarMap[str, str]
    def __init__(self, backend: _Optional[str] = ..., capacity: _Optional[_Union[Capacity, _Mapping]] = ..., devices: _Optional[_Iterable[str]] = ..., host_id: _Optional[str] = ..., cpus: _Optional[_Iterable[int]] = ..., num_threads: _Optional[int] = ..., index: _Optional[int] = ..., epoch: _Optional[int] = ..., layers: _Optional[_Union[LayerRange, _Mapping]] = ..., weight_bytes: _Optional[int] = ..., kv_cache_bytes: _Optional[int] = ..., num_blocks: _Optional[int] = ..., last_step_received: _Optional[int] = ..., last_step_finished: _Optional[int] = ..., busy_seconds: _Optional[float] = ..., num_images: _Optional[int] = ..., spare: _Optional[bool] = ..., preloaded: _Optional[_Union[LayerRange, _Mapping]] = ..., load_seconds: _Optional[float] = ..., step_version: _Optional[int] = ..., arithmetic: _Optional[_Union[_tensor_pb2.DType, str]] = ..., fallbacks: _Optional[_Iterable[str]] = ..., features: _Optional[_Iterable[str]] = ..., num_window_blocks: _Optional[int] = ..., num_states: _Optional[int] = ..., last_layers: _Optional[_Union[LayerRange, _Mapping]] = ..., mirror: _Optional[_Union[MirrorProgress, _Mapping]] = ..., copies: _Optional[_Iterable[_Union[MirrorCopy, _Mapping]]] = ..., adapters: _Optional[_Mapping[str, str]] = ...) -> None: ...

class MirrorProgress(_message.Message):
    __slots__ = ("address", "lag_bytes", "lag_seconds", "caught_up", "error")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    LAG_BYTES_FIELD_NUMBER: _ClassVar[int]
    LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CAUGHT_UP_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    address: str
    lag_bytes: int
    lag_seconds: float
    caught_up: bool
    error: str
    def __init__(self, address: _Optional[str] = ..., lag_bytes: _Optional[int] = ..., lag_seconds: _Optional[float] = ..., caught_up: _Optional[bool] = ..., error: _Optional[str] = ...) -> None: ...

class MirrorCopy(_message.Message):
    __slots__ = ("layers", "num_bytes")
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    NUM_BYTES_FIELD_NUMBER: _ClassVar[int]
    layers: LayerRange
    num_bytes: int
    def __init__(self, layers: _Optional[_Union[LayerRange, _Mapping]] = ..., num_bytes: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("status", "result", "prefetched", "link_failure", "labels")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    PREFETCHED_FIELD_NUMBER: _ClassVar[int]
    LINK_FAILURE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    status: Member
    result: _stage_pb2.StepResult
    prefetched: PrefetchResult
    link_failure: LinkFailure
    labels: HeldLabels
    def __init__(self, status: _Optional[_Union[Member, _Mapping]] = ..., result: _Optional[_Union[_stage_pb2.StepResult, _Mapping]] = ..., prefetched: _Optional[_Union[PrefetchResult, _Mapping]] = ..., link_failure: _Optional[_Union[LinkFailure, _Mapping]] = ..., labels: _Optional[_Union[HeldLabels, _Mapping]] = ...) -> None: ...

class HeldLabels(_message.Message):
    __slots__ = ("epoch", "labels")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    labels: _stage_pb2.Labels
    def __init__(self, epoch: _Optional[int] = ..., labels: _Optional[_Union[_stage_pb2.Labels, _Mapping]] = ...) -> None: ...

class PrefetchResult(_message.Message):
    __slots__ = ("epoch", "ticket", "error")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    ticket: int
    error: str
    def __init__(self, epoch: _Optional[int] = ..., ticket: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class LinkFailure(_message.Message):
    __slots__ = ("epoch", "error")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    error: str
    def __init__(self, epoch: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class Directive(_message.Message):
    __slots__ = ("mesh", "assignment", "prefetch", "release", "preload", "dismissal", "feed", "checksums", "mirror")
    MESH_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    PREFETCH_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    PRELOAD_FIELD_NUMBER: _ClassVar[int]
    DISMISSAL_FIELD_NUMBER: _ClassVar[int]
    FEED_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    MIRROR_FIELD_NUMBER: _ClassVar[int]
    mesh: Mesh
    assignment: Assignment
    prefetch: Prefetch
    release: Release
    preload: Assignment
    dismissal: Dismissal
    feed: Feed
    checksums: Checksums
    mirror: MirrorOrder
    def __init__(self, mesh: _Optional[_Union[Mesh, _Mapping]] = ..., assignment: _Optional[_Union[Assignment, _Mapping]] = ..., prefetch: _Optional[_Union[Prefetch, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., preload: _Optional[_Union[Assignment, _Mapping]] = ..., dismissal: _Optional[_Union[Dismissal, _Mapping]] = ..., feed: _Optional[_Union[Feed, _Mapping]] = ..., checksums: _Optional[_Union[Checksums, _Mapping]] = ..., mirror: _Optional[_Union[MirrorOrder, _Mapping]] = ...) -> None: ...

class MirrorOrder(_message.Message):
    __slots__ = ("epoch", "address", "sources", "neighbours_bytes")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOURS_BYTES_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    address: str
    sources: _containers.RepeatedCompositeFieldContainer[Assignment]
    neighbours_bytes: int
    def __init__(self, epoch: _Optional[int] = ..., address: _Optional[str] = ..., sources: _Optional[_Iterable[_Union[Assignment, _Mapping]]] = ..., neighbours_bytes: _Optional[int] = ...) -> None: ...

class Feed(_message.Message):
    __slots__ = ("responses",)
    RESPONSES_FIELD_NUMBER: _ClassVar[int]
    responses: _containers.RepeatedCompositeFieldContainer[_scheduler_pb2.GenerateResponse]
    def __init__(self, responses: _Optional[_Iterable[_Union[_scheduler_pb2.GenerateResponse, _Mapping]]] = ...) -> None: ...

class Dismissal(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("epoch", "index", "layers", "next_address", "block_size", "wire_dtype", "max_model_len", "max_num_blocks", "workload")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    NEXT_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    WIRE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    WORKLOAD_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    index: int
    layers: LayerRange
    next_address: str
    block_size: int
    wire_dtype: _tensor_pb2.DType
    max_model_len: int
    max_num_blocks: int
    workload: Workload
    def __init__(self, epoch: _Optional[int] = ..., index: _Optional[int] = ..., layers: _Optional[_Union[LayerRange, _Mapping]] = ..., next_address: _Optional[str] = ..., block_size: _Optional[int] = ..., wire_dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., max_model_len: _Optional[int] = ..., max_num_blocks: _Optional[int] = ..., workload: _Optional[_Union[Workload, _Mapping]] = ...) -> None: ...

class Prefetch(_message.Message):
    __slots__ = ("epoch", "ticket", "key", "encoder", "num_rows", "first_row")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    NUM_ROWS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    ticket: int
    key: str
    encoder: str
    num_rows: int
    first_row: int
    def __init__(self, epoch: _Optional[int] = ..., ticket: _Optional[int] = ..., key: _Optional[str] = ..., encoder: _Optional[str] = ..., num_rows: _Optional[int] = ..., first_row: _Optional[int] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("epoch", "key")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    key: str
    def __init__(self, epoch: _Optional[int] = ..., key: _Optional[str] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Mesh(_message.Message):
    __slots__ = ("epoch", "unavailable", "model", "members", "load", "store", "steps_in_flight", "recovery_timeout_s", "takes_cache_salt", "adapters")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    UNAVAILABLE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    STEPS_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    RECOVERY_TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    TAKES_CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    unavailable: str
    model: Model
    members: _containers.RepeatedCompositeFieldContainer[Member]
    load: Load
    store: str
    steps_in_flight: int
    recovery_timeout_s: float
    takes_cache_salt: bool
    adapters: _containers.RepeatedCompositeFieldContainer[Adapter]
    def __init__(self, epoch: _Optional[int] = ..., unavailable: _Optional[str] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., store: _Optional[str] = ..., steps_in_flight: _Optional[int] = ..., recovery_timeout_s: _Optional[float] = ..., takes_cache_salt: _Optional[bool] = ..., adapters: _Optional[_Iterable[_Union[Adapter, _Mapping]]] = ...) -> None: ...

class Adapter(_message.Message):
    __slots__ = ("name", "digest", "unavailable")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    UNAVAILABLE_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    unavailable: str
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ..., unavailable: _Optional[str] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("name", "revision", "max_model_len", "vocab_size", "stop_token_ids", "takes_images", "takes_text", "sampling_defaults", "logit_bias", "max_new_tokens", "max_length", "pooling", "unnormalised", "max_positions", "embeds_images", "requested_revision")
    class SamplingDefaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TAKES_IMAGES_FIELD_NUMBER: _ClassVar[int]
    TAKES_TEXT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    UNNORMALISED_FIELD_NUMBER: _ClassVar[int]
    MAX_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    EMBEDS_IMAGES_FIELD_NUMBER: _ClassVar[int]
    REQUESTED_REVISION_FIELD_NUMBER: _ClassVar[int]
    name: str
    revision: str
    max_model_len: int
    vocab_size: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    takes_images: bool
    takes_text: bool
    sampling_defaults: _containers.ScalarMap[str, float]
    logit_bias: _containers.ScalarMap[int, float]
    max_new_tokens: int
    max_length: int
    pooling: _sequence_pb2.Pooling
    unnormalised: bool
    max_positions: int
    embeds_images: bool
    requested_revision: str
    def __init__(self, name: _Optional[str] = ..., revision: _Optional[str] = ..., max_model_len: _Optional[int] = ..., vocab_size: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., takes_images: _Optional[bool] = ..., takes_text: _Optional[bool] = ..., sampling_defaults: _Optional[_Mapping[str, float]] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., max_new_tokens: _Optional[int] = ..., max_length: _Optional[int] = ..., pooling: _Optional[_Union[_sequence_pb2.Pooling, str]] = ..., unnormalised: _Optional[bool] = ..., max_positions: _Optional[int] = ..., embeds_images: _Optional[bool] = ..., requested_revision: _Optional[str] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("num_running", "num_waiting", "num_blocks", "num_used_blocks", "num_pinned_images", "prompt_tokens", "cached_tokens", "preemptions", "steps", "guessed_tokens", "accepted_guesses", "num_window_blocks", "num_used_window_blocks", "num_states", "num_used_states", "recovered_sequences", "recovery_reused_tokens", "recovery_recomputed_tokens", "num_mirrored_stages", "mirror_lag_bytes", "mirror_lag_seconds")
    NUM_RUNNING_FIELD_NUMBER: _ClassVar[int]
    NUM_WAITING_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUM_USED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUM_PINNED_IMAGES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    GUESSED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_GUESSES_FIELD_NUMBER: _ClassVar[int]
    NUM_WINDOW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUM_USED_WINDOW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUM_STATES_FIELD_NUMBER: _ClassVar[int]
    NUM_USED_STATES_FIELD_NUMBER: _ClassVar[int]
    RECOVERED_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    RECOVERY_REUSED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RECOVERY_RECOMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_MIRRORED_STAGES_FIELD_NUMBER: _ClassVar[int]
    MIRROR_LAG_BYTES_FIELD_NUMBER: _ClassVar[int]
    MIRROR_LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    num_running: int
    num_waiting: int
    num_blocks: int
    num_used_blocks: int
    num_pinned_images: int
    prompt_tokens: int
    cached_tokens: int
    preemptions: int
    steps: int
    guessed_tokens: int
    accepted_guesses: int
    num_window_blocks: int
    num_used_window_blocks: int
    num_states: int
    num_used_states: int
    recovered_sequences: int
    recovery_reused_tokens: int
    recovery_recomputed_tokens: int
    num_mirrored_stages: int
    mirror_lag_bytes: int
    mirror_lag_seconds: float
    def __init__(self, num_running: _Optional[int] = ..., num_waiting: _Optional[int] = ..., num_blocks: _Optional[int] = ..., num_used_blocks: _Optional[int] = ..., num_pinned_images: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., steps: _Optional[int] = ..., guessed_tokens: _Optional[int] = ..., accepted_guesses: _Optional[int] = ..., num_window_blocks: _Optional[int] = ..., num_used_window_blocks: _Optional[int] = ..., num_states: _Optional[int] = ..., num_used_states: _Optional[int] = ..., recovered_sequences: _Optional[int] = ..., recovery_reused_tokens: _Optional[int] = ..., recovery_recomputed_tokens: _Optional[int] = ..., num_mirrored_stages: _Optional[int] = ..., mirror_lag_bytes: _Optional[int] = ..., mirror_lag_seconds: _Optional[float] = ...) -> None: ...
