"""The Hopper kernels must fit in the 64 KB of code that a launch preloads. This needs no GPU or CUDA tool."""

import re
import struct
from pathlib import Path

import pytest
from cascadekv import _core

BUDGET = 64 * 1024
EM_CUDA = 190
#: The mangled arguments of hopper::KernelTraits. The last is its index in kVariants.
HOPPER_KERNEL = re.compile(r"\.text\..*6hopper13attend_kernel.*Lm(\d+)E")
VARIANTS_WITH_A_BIAS = {4, 5, 7, 9}


def cubin_sections(library):
    """The name and size of each section of each cubin, which nvcc embeds as a 64-bit ELF file."""
    for found in re.finditer(b"\x7fELF", library):
        start = found.start()
        machine, table, entry_size, count, names = struct.unpack_from("<18xH20xQ10xHHH", library, start)
        if machine != EM_CUDA:
            continue
        entries = [start + table + index * entry_size for index in range(count)]
        headers = [struct.unpack_from("<I20xQQ", library, entry) for entry in entries]
        for name_offset, _, size in headers:
            name = start + headers[names][1] + name_offset
            yield library[name : library.index(0, name)].decode(), size


def test_hopper_kernels_without_an_additive_mask_fit_the_code_budget():
    library = Path(_core.__file__).read_bytes()
    if b".nv_fatbin" not in library:
        pytest.skip("this build has no CUDA back end")
    sizes = {
        name: size
        for name, size in cubin_sections(library)
        if (kernel := HOPPER_KERNEL.match(name)) and int(kernel[1]) not in VARIANTS_WITH_A_BIAS
    }
    assert sizes, "found no Hopper kernel; have they been renamed, or the cubins compressed?"
    assert {name: size for name, size in sizes.items() if size > BUDGET} == {}
