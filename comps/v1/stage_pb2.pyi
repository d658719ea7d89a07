from . import sequence_pb2 as _sequence_pb2
from . import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Pool(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    POOL_UNSPECIFIED: _ClassVar[Pool]
    POOL_BLOCKS: _ClassVar[Pool]
    POOL_WINDOW_BLOCKS: _ClassVar[Pool]
    POOL_STATES: _ClassVar[Pool]
POOL_UNSPECIFIED: Pool
POOL_BLOCKS: Pool
POOL_WINDOW_BLOCKS: Pool
POOL_STATES: Pool

class Labels(_message.Message):
    __slots__ = ("blocks", "window_blocks", "states")
    class BlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    class WindowBlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    class StatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.ScalarMap[int, bytes]
    window_blocks: _containers.ScalarMap[int, bytes]
    states: _containers.ScalarMap[int, bytes]
    def __init__(self, blocks: _Optional[_Mapping[int, bytes]] = ..., window_blocks: _Optional[_Mapping[int, bytes]] = ..., states: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class MirrorFrame(_message.Message):
    __slots__ = ("source", "copies")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    source: MirrorSource
    copies: _containers.RepeatedCompositeFieldContainer[UnitCopy]
    def __init__(self, source: _Optional[_Union[MirrorSource, _Mapping]] = ..., copies: _Optional[_Iterable[_Union[UnitCopy, _Mapping]]] = ...) -> None: ...

class MirrorSource(_message.Message):
    __slots__ = ("first_layer", "end_layer", "format")
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    END_LAYER_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    first_layer: int
    end_layer: int
    format: str
    def __init__(self, first_layer: _Optional[int] = ..., end_layer: _Optional[int] = ..., format: _Optional[str] = ...) -> None: ...

class UnitCopy(_message.Message):
    __slots__ = ("pool", "id", "label", "first_row", "data", "continues")
    POOL_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CONTINUES_FIELD_NUMBER: _ClassVar[int]
    pool: Pool
    id: int
    label: bytes
    first_row: int
    data: bytes
    continues: bool
    def __init__(self, pool: _Optional[_Union[Pool, str]] = ..., id: _Optional[int] = ..., label: _Optional[bytes] = ..., first_row: _Optional[int] = ..., data: _Optional[bytes] = ..., continues: _Optional[bool] = ...) -> None: ...

class MirrorReceipt(_message.Message):
    __slots__ = ("held",)
    HELD_FIELD_NUMBER: _ClassVar[int]
    held: Labels
    def __init__(self, held: _Optional[_Union[Labels, _Mapping]] = ...) -> None: ...

class CompileGrammarRequest(_message.Message):
    __slots__ = ("grammar",)
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    grammar: str
    def __init__(self, grammar: _Optional[str] = ...) -> None: ...

class CompileGrammarResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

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
    __slots__ = ("epoch", "number", "chunks", "token_ids", "positions", "images", "error", "ended_sequence_ids", "new_images", "held_images", "views", "heights", "widths", "sealed")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    ENDED_SEQUENCE_IDS_FIELD_NUMBER: _ClassVar[int]
    NEW_IMAGES_FIELD_NUMBER: _ClassVar[int]
    HELD_IMAGES_FIELD_NUMBER: _ClassVar[int]
    VIEWS_FIELD_NUMBER: _ClassVar[int]
    HEIGHTS_FIELD_NUMBER: _ClassVar[int]
    WIDTHS_FIELD_NUMBER: _ClassVar[int]
    SEALED_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    number: int
    chunks: _containers.RepeatedCompositeFieldContainer[Chunk]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    images: _containers.RepeatedCompositeFieldContainer[ImageSlice]
    error: str
    ended_sequence_ids: _containers.RepeatedScalarFieldContainer[int]
    new_images: _containers.RepeatedCompositeFieldContainer[NewImage]
    held_images: _containers.RepeatedScalarFieldContainer[str]
    views: _containers.RepeatedCompositeFieldContainer[View]
    heights: _containers.RepeatedScalarFieldContainer[int]
    widths: _containers.RepeatedScalarFieldContainer[int]
    sealed: Labels
    def __init__(self, epoch: _Optional[int] = ..., number: _Optional[int] = ..., chunks: _Optional[_Iterable[_Union[Chunk, _Mapping]]] = ..., token_ids: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ..., images: _Optional[_Iterable[_Union[ImageSlice, _Mapping]]] = ..., error: _Optional[str] = ..., ended_sequence_ids: _Optional[_Iterable[int]] = ..., new_images: _Optional[_Iterable[_Union[NewImage, _Mapping]]] = ..., held_images: _Optional[_Iterable[str]] = ..., views: _Optional[_Iterable[_Union[View, _Mapping]]] = ..., heights: _Optional[_Iterable[int]] = ..., widths: _Optional[_Iterable[int]] = ..., sealed: _Optional[_Union[Labels, _Mapping]] = ...) -> None: ...

class NewImage(_message.Message):
    __slots__ = ("key", "num_rows")
    KEY_FIELD_NUMBER: _ClassVar[int]
    NUM_ROWS_FIELD_NUMBER: _ClassVar[int]
    key: str
    num_rows: int
    def __init__(self, key: _Optional[str] = ..., num_rows: _Optional[int] = ...) -> None: ...

class View(_message.Message):
    __slots__ = ("step_row", "num_rows", "keys")
    STEP_ROW_FIELD_NUMBER: _ClassVar[int]
    NUM_ROWS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    step_row: int
    num_rows: int
    keys: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, step_row: _Optional[int] = ..., num_rows: _Optional[int] = ..., keys: _Optional[_Iterable[str]] = ...) -> None: ...

class History(_message.Message):
    __slots__ = ("rules", "prompt_ids", "output_ids")
    RULES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_IDS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    rules: _sequence_pb2.Rules
    prompt_ids: _containers.RepeatedScalarFieldContainer[int]
    output_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rules: _Optional[_Union[_sequence_pb2.Rules, _Mapping]] = ..., prompt_ids: _Optional[_Iterable[int]] = ..., output_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("sequence_id", "num_past", "num_tokens", "block_ids", "sampling", "num_guesses", "history", "scored_ids", "top_logprobs", "num_pooled", "window_block_ids", "two_way", "state_in", "state_out", "adapter")
    SEQUENCE_ID_FIELD_NUMBER: _ClassVar[int]
    NUM_PAST_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    NUM_GUESSES_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    SCORED_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    NUM_POOLED_FIELD_NUMBER: _ClassVar[int]
    WINDOW_BLOCK_IDS_FIELD_NUMBER: _ClassVar[int]
    TWO_WAY_FIELD_NUMBER: _ClassVar[int]
    STATE_IN_FIELD_NUMBER: _ClassVar[int]
    STATE_OUT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    sequence_id: int
    num_past: int
    num_tokens: int
    block_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling: _sequence_pb2.Sampling
    num_guesses: int
    history: History
    scored_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: int
    num_pooled: int
    window_block_ids: _containers.RepeatedScalarFieldContainer[int]
    two_way: _containers.RepeatedCompositeFieldContainer[_sequence_pb2.TokenRun]
    state_in: int
    state_out: int
    adapter: str
    def __init__(self, sequence_id: _Optional[int] = ..., num_past: _Optional[int] = ..., num_tokens: _Optional[int] = ..., block_ids: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[_sequence_pb2.Sampling, _Mapping]] = ..., num_guesses: _Optional[int] = ..., history: _Optional[_Union[History, _Mapping]] = ..., scored_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[int] = ..., num_pooled: _Optional[int] = ..., window_block_ids: _Optional[_Iterable[int]] = ..., two_way: _Optional[_Iterable[_Union[_sequence_pb2.TokenRun, _Mapping]]] = ..., state_in: _Optional[int] = ..., state_out: _Optional[int] = ..., adapter: _Optional[str] = ...) -> None: ...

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
    __slots__ = ("epoch", "number", "token_ids", "error", "chunks")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    number: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    error: str
    chunks: _containers.RepeatedCompositeFieldContainer[ChunkResult]
    def __init__(self, epoch: _Optional[int] = ..., number: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., error: _Optional[str] = ..., chunks: _Optional[_Iterable[_Union[ChunkResult, _Mapping]]] = ...) -> None: ...

class ChunkResult(_message.Message):
    __slots__ = ("index", "more_token_ids", "logprobs", "scores", "pooled", "error", "failed")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    MORE_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    index: int
    more_token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[_sequence_pb2.Logprobs]
    scores: _containers.RepeatedCompositeFieldContainer[_sequence_pb2.Logprobs]
    pooled: _containers.RepeatedScalarFieldContainer[float]
    error: str
    failed: bool
    def __init__(self, index: _Optional[int] = ..., more_token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[_sequence_pb2.Logprobs, _Mapping]]] = ..., scores: _Optional[_Iterable[_Union[_sequence_pb2.Logprobs, _Mapping]]] = ..., pooled: _Optional[_Iterable[float]] = ..., error: _Optional[str] = ..., failed: _Optional[bool] = ...) -> None: ...
