"""Shows that the tests can fail: plants each fault in a copy of the source, and expects them to catch it.

A fault in a kernel is planted only where its kernel can run, so those in CUDA kernels need a GPU.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SOURCE = Path("cpp/src")


class Fault(NamedTuple):
    effect: str
    file: str
    right: str
    """Text that the file holds exactly once."""
    wrong: str


HOST_FAULTS = [
    Fault(
        "a segment is dropped",
        "plan/sharing.cpp",
        "  return segments;",
        "  if (segments.size() > 2) segments.pop_back();\n  return segments;",
    ),
    Fault("the causal edge is one key early", "plan/requests.h", "? position + 1 :", "? position :"),
    Fault(
        "the causal edge is one key late",
        "plan/requests.h",
        "? position + 1 :",
        "? std::min(position + 2, request.length) :",
    ),
    Fault("the window is one key longer", "plan/requests.h", "position - window + 1", "position - window"),
    Fault(
        "K and V are swapped",
        "api/attend_arguments.cpp",
        "  return arguments;",
        "  std::swap(arguments.cache.k, arguments.cache.v);\n  return arguments;",
    ),
]

QUEUED_UPDATE_FAULTS = [
    Fault(
        "a queued update takes a block table's rows to lie back to back",
        "api/queued_update.cpp",
        "request * table.row_stride",
        "request * table.columns",
    ),
]

CPU_FAULTS = [
    Fault(
        "the streaming CPU kernel does not rescale its row sum",
        "backends/cpu/simd/streaming.h",
        "totals_[state] * rescale[0] +",
        "totals_[state] +",
    ),
    Fault(
        "the wide CPU kernel does not rescale its output",
        "backends/cpu/simd/panel_product.h",
        "multiply_add(load(target), rescales[index % kVectors], sum)",
        "load(target) + sum",
    ),
    Fault(
        "the backward pass lets a query see another branch",
        "backends/cpu/simd/backward.h",
        "(key.subtree_end - 1 - query.token)",
        "(key.subtree_end - query.token)",
    ),
]

VULKAN_FAULTS = [
    Fault(
        "the portable shader does not rescale its row sum",
        "backends/vulkan/shaders/attend_portable.comp",
        "totals[row_quad] * rescales + weights",
        "totals[row_quad] + weights",
    ),
    Fault(
        "the merge shader does not weight its states",
        "backends/vulkan/shaders/merge.comp",
        "sums += weight * ",
        "sums += ",
    ),
]

TENSOR_CORE_FAULTS = [
    Fault(
        "the tensor-core softmax does not rescale its row sum",
        "backends/cuda/device/online_softmax.cuh",
        "state.row_sum *= factor;",
        "",
    ),
    Fault(
        "the tensor-core softmax hides each row's last key",
        "backends/cuda/device/online_softmax.cuh",
        "s.indices_before(end)",
        "s.indices_before(end - 1)",
    ),
    Fault(
        "a boolean mask hides the wrong keys of a step",
        "backends/cuda/device/online_softmax.cuh",
        "masked |= batch << first;",
        "masked |= batch;",
    ),
    Fault(
        "the Ampere kernel reads the tile that is still loading",
        "backends/cuda/ampere/attend.cuh",
        "tiles[free_ == kLoading ? 0 : free_ + 1]",
        "tiles[free_]",
    ),
    Fault(
        "both halves of the Ampere kernel for wide heads sum the same channels",
        "backends/cuda/ampere/wide_heads.cu",
        "slice<kOwnChannels>(half)",
        "slice<kOwnChannels>(0)",
    ),
    Fault(
        "the backward pass leaves out the ancestors above a chain",
        "backends/cuda/device/tree_walks.cuh",
        "first_in_window < chain_begin ?",
        "first_in_window > chain_begin ?",
    ),
]

HOPPER_FAULTS = [
    Fault(
        "the Hopper kernel leaves out the last 16 values",
        "backends/cuda/hopper/consumer.cuh",
        "v(), key_end - last_key)",
        "v(), key_end - last_key - kSubtileKeys)",
    ),
    Fault(
        "the second consumer of wide heads does not rescale its half",
        "backends/cuda/device/online_softmax.cuh",
        "move_offset(row, progress.offsets[row], o);",
        "states_[row].offset = progress.offsets[row];",
    ),
    Fault(
        "the packed heads of a task all take the first one's values",
        "backends/cuda/hopper/consumer.cuh",
        "v().from_row(warp() * kWarpKeys)",
        "v()",
    ),
    Fault(
        "a weight that outgrows its row's offset goes unnoticed",
        "backends/cuda/device/online_softmax.cuh",
        "heaviest >> 16 < safe &&",
        "safe > 0 ||",
    ),
    Fault(
        "float8 keys are widened in place of the values",
        "backends/cuda/hopper/shared_storage.cuh",
        "2 * staged_step + (is_k ? 0 : 1)",
        "2 * staged_step",
    ),
    Fault(
        "the last step's part of dQ is never added",
        "backends/cuda/hopper/grad_q.cuh",
        "    end_step(kNoBlock);",
        "",
    ),
    Fault(
        "TMA loads K in place of V",
        "backends/cuda/hopper/tensor_maps.cpp",
        "cache.v, cache.v_dim",
        "cache.k, cache.v_dim",
    ),
]

OTHER_CUDA_FAULTS = [
    Fault(
        "the general CUDA kernel ignores the soft cap",
        "backends/cuda/kernels/general.cu",
        "if (arguments.softcap != 0) logit =",
        "if (arguments.softcap < 0) logit =",
    ),
    Fault(
        "the CUDA merge skips each row's last partial state",
        "backends/cuda/kernels/merge_partials.cu",
        "slots - way, ways",
        "slots - way - 1, ways",
    ),
]

#: For each gtest filter, the faults that its tests must notice.
FAULTS = {
    "S*Attention*cpu*:*BothPasses/cpu*": HOST_FAULTS + CPU_FAULTS,
    "Small/Plans*cpu*": QUEUED_UPDATE_FAULTS,
    "Small/Attention*vulkan_portable": VULKAN_FAULTS,
    "S*Attention*cuda_ampere*:*BothPasses/cuda_ampere*": TENSOR_CORE_FAULTS,
    "S*Attention*cuda_hopper*:*BothPasses/cuda_hopper*": HOPPER_FAULTS,
    "S*Attention*cuda_general*": OTHER_CUDA_FAULTS,
}


def has_nvidia_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return tool is not None and subprocess.run([tool, "-L"], capture_output=True).returncode == 0


def run_tests(copy: Path, gtest_filter: str) -> dict[str, set[str]]:
    """Rebuilds, and returns the names of the tests that passed and of those that failed."""
    subprocess.run(["cmake", "--build", copy / "build"], check=True, stdout=subprocess.DEVNULL)
    command = [copy / "build/tests/cpp/cascadekv_tests", f"--gtest_filter={gtest_filter}"]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode not in (0, 1):
        sys.exit(f"the tests crashed with status {finished.returncode}")
    lines = finished.stdout.splitlines()
    return {
        outcome: {line.split()[3].rstrip(",") for line in lines if line.startswith(f"{mark} S")}
        for outcome, mark in (("passed", "[       OK ]"), ("failed", "[  FAILED  ]"))
    }


def plant(copy: Path, fault: Fault, gtest_filter: str) -> None:
    path = copy / SOURCE / fault.file
    source = path.read_text()
    if source.count(fault.right) != 1:
        sys.exit(f"{fault.file} does not hold {fault.right!r} exactly once")
    path.write_text(source.replace(fault.right, fault.wrong))
    if not (failed := run_tests(copy, gtest_filter)["failed"]):
        sys.exit(f"no test notices that {fault.effect}")
    print(f"{len(failed)} tests notice that {fault.effect}", flush=True)
    path.write_text(source)


def main(copy: Path) -> None:
    for part in ("cpp", "examples", "tests", "third_party"):
        shutil.copytree(ROOT / part, copy / part)
    shutil.copy(ROOT / "CMakeLists.txt", copy)
    options = [
        f"-DCASCADEKV_CUDA={'AUTO' if has_nvidia_gpu() else 'OFF'}",
        "-DCASCADEKV_TESTS=ON",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    subprocess.run(
        ["cmake", "-S", copy, "-B", copy / "build", *options], check=True, stdout=subprocess.DEVNULL
    )
    for gtest_filter, faults in FAULTS.items():
        clean = run_tests(copy, gtest_filter)
        if clean["failed"]:
            sys.exit(f"these fail without a fault: {sorted(clean['failed'])}")
        if not clean["passed"]:
            if "cpu" in gtest_filter:
                sys.exit(f"no test matches {gtest_filter}")
            print(f"{len(faults)} faults are left out, since {gtest_filter} cannot run here", flush=True)
            continue
        for fault in faults:
            plant(copy, fault, gtest_filter)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
