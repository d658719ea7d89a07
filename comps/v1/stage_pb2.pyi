from . import sequence_pb2 as _sequence_pb2
from . import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StepFrame(_message.Message):
    __slots__ = ("step", "hidden")
    STEP_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    step: Step
    hidden: _tensor_pb2.TensorFrame
    def __init__(self, step: _Optional[_Union[Step, _Mapping]] = ..., hidden: _Optional[_Union[_tensor_pb2.TensorFrame, _Mapping]] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Step(_message.Message):
    __slots__ = ("epoch", "number", "chunks", "token_ids", "positions", "images", "error")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    number: int
    chunks: _containers.RepeatedCompositeFieldContainer[Chunk]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    images: _containers.RepeatedCompositeFieldContainer[ImageSlice]
    error: str
    def __init__(self, epoch: _Optional[int] = ..., number: _Optional[int] = ..., chunks: _Optional[_Iterable[_Union[Chunk, _Mapping]]] = ..., token_ids: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ..., images: _Optional[_Iterable[_Union[ImageSlice, _Mapping]]] = ..., error: _Optional[str] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("sequence_id", "num_past", "num_tokens", "block_ids", "sampling")
    SEQUENCE_ID_FIELD_NUMBER: _ClassVar[int]
    NUM_PAST_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    sequence_id: int
    num_past: int
    num_tokens: int
    block_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling: _sequence_pb2.Sampling
    def __init__(self, sequence_id: _Optional[int] = ..., num_past: _Optional[int] = ..., num_tokens: _Optional[int] = ..., block_ids: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[_sequence_pb2.Sampling, _Mapping]] = ...) -> None: ...

class ImageSlice(_message.Message):
    __slots__ = ("key", "image_row", "step_row", "num_rows")
    KEY_FIELD_NUMBER: _ClassVar[int]
    IMAGE_ROW_FIELD_NUMBER: _ClassVar[int]
    STEP_ROW_FIELD_NUMBER: _ClassVar[int]
    NUM_ROWS_FIELD_NUMBER: _ClassVar[int]
    key: str
    image_row: int
    step_row: int
    num_rows: int
    def __init__(self, key: _Optional[str] = ..., image_row: _Optional[int] = ..., step_row: _Optional[int] = ..., num_rows: _Optional[int] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("epoch", "number", "token_ids", "error")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    number: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    error: str
    def __init__(self, epoch: _Optional[int] = ..., number: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., error: _Optional[str] = ...) -> None: ...
