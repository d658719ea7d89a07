from . import sequence_pb2 as _sequence_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Activity(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACTIVITY_UNSPECIFIED: _ClassVar[Activity]
    ACTIVITY_WAITING: _ClassVar[Activity]
    ACTIVITY_ENCODING: _ClassVar[Activity]
    ACTIVITY_PROMPT: _ClassVar[Activity]

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_UNSPECIFIED: _ClassVar[FinishReason]
    FINISH_REASON_STOP: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]
    FINISH_REASON_IMAGE_LOST: _ClassVar[FinishReason]
ACTIVITY_UNSPECIFIED: Activity
ACTIVITY_WAITING: Activity
ACTIVITY_ENCODING: Activity
ACTIVITY_PROMPT: Activity
FINISH_REASON_UNSPECIFIED: FinishReason
FINISH_REASON_STOP: FinishReason
FINISH_REASON_LENGTH: FinishReason
FINISH_REASON_IMAGE_LOST: FinishReason

class GenerateRequest(_message.Message):
    __slots__ = ("request_id", "prompt_ids", "output_ids", "images", "sampling", "max_tokens", "stop_token_ids", "resumed", "isolated", "may_shorten", "rules", "prompt_logprobs", "pooling", "feed", "cache_salt", "adapter", "adapter_digest")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_IDS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    ISOLATED_FIELD_NUMBER: _ClassVar[int]
    MAY_SHORTEN_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    FEED_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    prompt_ids: _containers.RepeatedScalarFieldContainer[int]
    output_ids: _containers.RepeatedScalarFieldContainer[int]
    images: _containers.RepeatedCompositeFieldContainer[_sequence_pb2.ImageSpan]
    sampling: _sequence_pb2.Sampling
    max_tokens: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    resumed: bool
    isolated: bool
    may_shorten: bool
    rules: _sequence_pb2.Rules
    prompt_logprobs: bool
    pooling: _sequence_pb2.Pooling
    feed: FeedAddress
    cache_salt: str
    adapter: str
    adapter_digest: str
    def __init__(self, request_id: _Optional[str] = ..., prompt_ids: _Optional[_Iterable[int]] = ..., output_ids: _Optional[_Iterable[int]] = ..., images: _Optional[_Iterable[_Union[_sequence_pb2.ImageSpan, _Mapping]]] = ..., sampling: _Optional[_Union[_sequence_pb2.Sampling, _Mapping]] = ..., max_tokens: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., resumed: _Optional[bool] = ..., isolated: _Optional[bool] = ..., may_shorten: _Optional[bool] = ..., rules: _Optional[_Union[_sequence_pb2.Rules, _Mapping]] = ..., prompt_logprobs: _Optional[bool] = ..., pooling: _Optional[_Union[_sequence_pb2.Pooling, str]] = ..., feed: _Optional[_Union[FeedAddress, _Mapping]] = ..., cache_salt: _Optional[str] = ..., adapter: _Optional[str] = ..., adapter_digest: _Optional[str] = ...) -> None: ...

class FeedAddress(_message.Message):
    __slots__ = ("incarnation", "tag", "wants_activity")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    WANTS_ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    incarnation: str
    tag: int
    wants_activity: bool
    def __init__(self, incarnation: _Optional[str] = ..., tag: _Optional[int] = ..., wants_activity: _Optional[bool] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("index", "token_ids", "finish_reason", "num_cached_tokens", "detail", "logprobs", "prompt_logprobs", "embedding", "fed", "tag", "version", "limits_tokens", "activity", "adapter_digest")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    NUM_CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    FED_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LIMITS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    index: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    finish_reason: FinishReason
    num_cached_tokens: int
    detail: str
    logprobs: _containers.RepeatedCompositeFieldContainer[_sequence_pb2.Logprobs]
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[_sequence_pb2.Logprobs]
    embedding: _containers.RepeatedScalarFieldContainer[float]
    fed: bool
    tag: int
    version: int
    limits_tokens: bool
    activity: Activity
    adapter_digest: str
    def __init__(self, index: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., num_cached_tokens: _Optional[int] = ..., detail: _Optional[str] = ..., logprobs: _Optional[_Iterable[_Union[_sequence_pb2.Logprobs, _Mapping]]] = ..., prompt_logprobs: _Optional[_Iterable[_Union[_sequence_pb2.Logprobs, _Mapping]]] = ..., embedding: _Optional[_Iterable[float]] = ..., fed: _Optional[bool] = ..., tag: _Optional[int] = ..., version: _Optional[int] = ..., limits_tokens: _Optional[bool] = ..., activity: _Optional[_Union[Activity, str]] = ..., adapter_digest: _Optional[str] = ...) -> None: ...
