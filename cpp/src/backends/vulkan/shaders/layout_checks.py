"""Writes C++ assertions that hold a shader's structs and constants to their C++ twins of the same name.

A member's name is the same in both languages, with three exceptions in GLSL: a reserved word ends in "_", a
one-byte member is read as a whole word and ends in "_word", and "padding" has no twin.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence

# Numbers from the SPIR-V specification.
_HEADER_WORDS = 5
_OP_NAME, _OP_MEMBER_NAME = 5, 6
_OP_TYPE_INT, _OP_TYPE_FLOAT, _OP_TYPE_STRUCT, _OP_TYPE_POINTER = 21, 22, 30, 32
_OP_DECORATE, _OP_MEMBER_DECORATE = 71, 72
_BLOCK, _OFFSET = 2, 35
_PHYSICAL_STORAGE_BUFFER = 5349

# The structs that stand for 64-bit integers where a device has none.
_WORD_PAIRS = {"Address": "std::uint64_t", "Long": "std::int64_t"}


def _string(words: Sequence[int]) -> str:
    return struct.pack(f"<{len(words)}I", *words).split(b"\0")[0].decode()


class _Module:
    """What the checks need from SPIR-V. Every table is by result id."""

    def __init__(self, words: Sequence[int]) -> None:
        self.names: dict[int, str] = {}
        self.scalars: dict[int, str] = {}  # As C++ types.
        self.member_types: dict[int, Sequence[int]] = {}
        self.member_names: dict[int, dict[int, str]] = defaultdict(dict)
        self.member_offsets: dict[int, dict[int, int]] = defaultdict(dict)
        self.blocks: set[int] = set()
        self.reached_by_address: set[int] = set()
        position = _HEADER_WORDS
        while position < len(words):
            length, opcode = divmod(words[position], 1 << 16)
            self._read(opcode, words[position + 1 : position + length])
            position += length

    def _read(self, opcode: int, operands: Sequence[int]) -> None:
        if opcode == _OP_NAME:
            self.names[operands[0]] = _string(operands[1:])
        elif opcode == _OP_MEMBER_NAME:
            self.member_names[operands[0]][operands[1]] = _string(operands[2:])
        elif opcode == _OP_TYPE_INT:
            self.scalars[operands[0]] = f"std::{'int' if operands[2] else 'uint'}{operands[1]}_t"
        elif opcode == _OP_TYPE_FLOAT and operands[1] == 32:
            self.scalars[operands[0]] = "float"
        elif opcode == _OP_TYPE_STRUCT:
            self.member_types[operands[0]] = operands[1:]
        elif opcode == _OP_TYPE_POINTER and operands[1] == _PHYSICAL_STORAGE_BUFFER:
            self.reached_by_address.add(operands[2])
        elif opcode == _OP_DECORATE and operands[1] == _BLOCK:
            self.blocks.add(operands[0])
        elif opcode == _OP_MEMBER_DECORATE and operands[2] == _OFFSET:
            self.member_offsets[operands[0]][operands[1]] = operands[3]

    def shared_structs(self) -> list[int]:
        """Those that lie in memory, except the blocks that only give an address its type."""
        structs = self.member_offsets.keys() - (self.blocks & self.reached_by_address)
        return sorted(struct_id for struct_id in structs if self.names[struct_id] not in _WORD_PAIRS)

    def type_name(self, type_id: int) -> str:
        name = self.scalars.get(type_id) or self.names[type_id]
        return _WORD_PAIRS.get(name, name)


def _struct_checks(module: _Module, struct_id: int) -> Iterator[str]:
    name = module.names[struct_id]
    for index, type_id in enumerate(module.member_types[struct_id]):
        glsl_member, glsl_type = module.member_names[struct_id][index], module.type_name(type_id)
        offset = module.member_offsets[struct_id][index]
        end = f"{offset} + sizeof({glsl_type})"
        if glsl_member == "padding":
            continue
        member = glsl_member.removesuffix("_word").removesuffix("_")
        yield f"offsetof({name}, {member}) == {offset}"
        if glsl_member.endswith("_word"):
            yield f"sizeof({name}::{member}) == 1"
        elif glsl_type == "std::uint64_t":
            yield f"std::is_pointer_v<decltype({name}::{member})>"
        else:
            yield f"std::is_same_v<decltype({name}::{member}), {glsl_type}>"
    # GLSL adds no padding at a struct's end. That matters in an array or another struct, but not in a block.
    yield f"sizeof({name}) == " + (f"round_up({end}, alignof({name}))" if struct_id in module.blocks else end)


def _specialization_checks(source: str) -> Iterator[str]:
    """kPaddedDim is Specialization::padded_dim. Ids count its members from 1."""
    for number, name in re.findall(r"constant_id = (\d+)\) const \w+ k(\w+)", source):
        member = re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
        yield f"offsetof(Specialization, {member}) == {int(number) - 1} * sizeof(std::int32_t)"


def _dtype_checks(source: str) -> Iterator[str]:
    """From lines like `const int kBool = 3;  // DType::boolean`."""
    for value, dtype in re.findall(r"= (\d+); +// (DType::\w+)", source):
        yield f"static_cast<int>({dtype}) == {value}"


def layout_checks(source: str, words: Sequence[int]) -> str:
    module = _Module(words)
    if not module.shared_structs():
        raise ValueError("the SPIR-V describes no struct, so its layout cannot be checked")
    conditions = [*_dtype_checks(source), *_specialization_checks(source)]
    for struct_id in module.shared_structs():
        conditions += _struct_checks(module, struct_id)
    return "".join(f'static_assert({condition}, "GLSL and C++ disagree");\n' for condition in conditions)
