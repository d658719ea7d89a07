from . import sequence_pb2 as _sequence_pb2
from . import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Detail(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DETAIL_AUTO: _ClassVar[Detail]
    DETAIL_LOW: _ClassVar[Detail]
    DETAIL_HIGH: _ClassVar[Detail]
DETAIL_AUTO: Detail
DETAIL_LOW: Detail
DETAIL_HIGH: Detail

class PrepareRequest(_message.Message):
    __slots__ = ("image", "detail", "cache_salt", "request_tag", "index")
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_TAG_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    image: bytes
    detail: Detail
    cache_salt: str
    request_tag: str
    index: int
    def __init__(self, image: _Optional[bytes] = ..., detail: _Optional[_Union[Detail, str]] = ..., cache_salt: _Optional[str] = ..., request_tag: _Optional[str] = ..., index: _Optional[int] = ...) -> None: ...

class PrepareResponse(_message.Message):
    __slots__ = ("key", "layout", "salted")
    KEY_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    SALTED_FIELD_NUMBER: _ClassVar[int]
    key: str
    layout: _sequence_pb2.TileLayout
    salted: bool
    def __init__(self, key: _Optional[str] = ..., layout: _Optional[_Union[_sequence_pb2.TileLayout, _Mapping]] = ..., salted: _Optional[bool] = ...) -> None: ...

class EmbedRequest(_message.Message):
    __slots__ = ("key", "first_row")
    KEY_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    key: str
    first_row: int
    def __init__(self, key: _Optional[str] = ..., first_row: _Optional[int] = ...) -> None: ...

class AwaitIdleRequest(_message.Message):
    __slots__ = ("tower",)
    TOWER_FIELD_NUMBER: _ClassVar[int]
    tower: str
    def __init__(self, tower: _Optional[str] = ...) -> None: ...

class AwaitIdleResponse(_message.Message):
    __slots__ = ("max_tiles",)
    MAX_TILES_FIELD_NUMBER: _ClassVar[int]
    max_tiles: int
    def __init__(self, max_tiles: _Optional[int] = ...) -> None: ...

class EncodeTilesRequest(_message.Message):
    __slots__ = ("tower", "tiles")
    TOWER_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    tower: str
    tiles: _containers.RepeatedCompositeFieldContainer[Tile]
    def __init__(self, tower: _Optional[str] = ..., tiles: _Optional[_Iterable[_Union[Tile, _Mapping]]] = ...) -> None: ...

class Tile(_message.Message):
    __slots__ = ("height", "width", "pixels", "cache_salt", "num_rows")
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    NUM_ROWS_FIELD_NUMBER: _ClassVar[int]
    height: int
    width: int
    pixels: bytes
    cache_salt: str
    num_rows: int
    def __init__(self, height: _Optional[int] = ..., width: _Optional[int] = ..., pixels: _Optional[bytes] = ..., cache_salt: _Optional[str] = ..., num_rows: _Optional[int] = ...) -> None: ...
