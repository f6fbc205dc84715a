"""Where the handler finds things in XLA's FFI structures, and a check against jaxlib's header."""

import re
from pathlib import Path

import jax

_WORD = 8
_CLAIMS: list[tuple[str, str, int]] = []


def _word(struct: str, field: str, index: int) -> int:
    _CLAIMS.append((struct, field, index))
    return index


FRAME_EXTENSION = _word("CallFrame", "extension_start", 1)
FRAME_API = _word("CallFrame", "api", 2)
FRAME_CONTEXT = _word("CallFrame", "ctx", 3)
FRAME_INPUTS = _word("CallFrame", "args.size", 7)
FRAME_OUTPUTS = _word("CallFrame", "rets.size", 12)
FRAME_ATTRIBUTES = _word("CallFrame", "attrs.attrs", 20)
LIST_SIZE, LIST_ITEMS = 0, 2  # From a list's size on.
_word("CallFrame", "args.args", FRAME_INPUTS + LIST_ITEMS)
_word("CallFrame", "rets.rets", FRAME_OUTPUTS + LIST_ITEMS)
BUFFER_DATA = _word("Buffer", "data", 3)
ARRAY_DATA = _word("Array", "data", 2)
EXTENSION_TYPE = _word("Metadata_Extension", "extension_base.type", 1)
EXTENSION_METADATA = _word("Metadata_Extension", "metadata", 3)
METADATA_VERSION = _word("Metadata", "api_version.major_version", 3)
API_CREATE_ERROR = _word("Api", "Error_Create", 6)
API_SCHEDULE = _word("Api", "ThreadPool_Schedule", 17)
API_NUM_THREADS = _word("Api", "ThreadPool_NumThreads", 18)

METADATA_TYPE, NOT_FOUND = 1, 5
_MAJOR, _MINOR = 0, 3
API_VERSION = _MAJOR | _MINOR << 32
_CONSTANTS = {
    "Extension_Metadata": METADATA_TYPE,
    "Error_Code_NOT_FOUND": NOT_FOUND,
    "API_MAJOR": _MAJOR,
}

# The handler fills these in whole, a word for each field.
_ARGUMENTS = {
    "Error_Create_Args": ("message", "errc"),
    "ThreadPool_Schedule_Args": ("ctx", "task", "data"),
    "ThreadPool_NumThreads_Args": ("ctx", "num_threads"),
}
_SIZES = {"size_t": 8, "int64_t": 8, "uint64_t": 8, "int": 4, "int32_t": 4, "uint32_t": 4}


def read_header() -> str:
    return Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")


def difference(header: str) -> str | None:
    """The first thing that the header has elsewhere than the handler expects it."""
    header = re.sub(r"//.*|/\*[\s\S]*?\*/|_?XLA_FFI_", "", header)
    header = re.sub(r"API_STRUCT_FIELD\((\w+)\);", r"void* \1;", header)
    for name, value in _CONSTANTS.items():
        if not re.search(rf"\b{name}[ =]+{value}\b", header):
            return name
    for struct, field, index in _CLAIMS:
        if _offsets(header, struct).get(field) != index * _WORD:
            return f"{struct}.{field}"
    for struct, own in _ARGUMENTS.items():
        fields = ("struct_size", "extension_start", *own)
        if _offsets(header, struct) != {name: at * _WORD for at, name in enumerate(fields)}:
            return struct
    return None


def _offsets(header: str, struct: str) -> dict[str, int]:
    """In bytes on a 64-bit host, nested fields too. Empty if a declaration is not understood."""
    try:
        return _lay_out(header, struct)[0]
    except LookupError:
        return {}


def _lay_out(header: str, kind: str) -> tuple[dict[str, int], int, int]:
    """A type's fields, size and alignment."""
    if "*" in kind:
        return {}, _WORD, _WORD
    if kind in _SIZES:
        return {}, _SIZES[kind], _SIZES[kind]
    bodies = re.findall(rf"struct {re.escape(kind)} {{([^}}]*)}}", header)
    if not bodies:
        if re.search(rf"enum {{[^}}]*}} {re.escape(kind)};", header):
            return _lay_out(header, "int")
        return _lay_out(header, re.findall(rf"typedef (\w+) {re.escape(kind)};", header)[0])
    offsets: dict[str, int] = {}
    size, alignment = 0, 1
    for declaration in bodies[0].split(";")[:-1]:
        member, name = re.findall(r"\A\s*([\w *]+) (\w+)\Z", declaration)[0]
        inner, its_size, its_alignment = _lay_out(header, member)
        size += -size % its_alignment
        offsets |= {name: size} | {f"{name}.{field}": size + at for field, at in inner.items()}
        size, alignment = size + its_size, max(alignment, its_alignment)
    return offsets, size + -size % alignment, alignment
