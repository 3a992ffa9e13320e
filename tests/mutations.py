"""Shows that the tests can fail: plants each fault in a copy of the source, and expects them to catch it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

#: For each fault: the file, its right text, and the wrong text.
FAULTS = {
    "a segment is dropped": (
        "cpp/src/plan/sharing.cpp",
        "  return segments;",
        "  if (segments.size() > 2) segments.pop_back();\n  return segments;",
    ),
    "the causal edge is one key early": ("cpp/src/plan/requests.h", "? position + 1 :", "? position :"),
    "the causal edge is one key late": (
        "cpp/src/plan/requests.h",
        "? position + 1 :",
        "? std::min(position + 2, request.length) :",
    ),
    "the window is one key longer": ("cpp/src/plan/requests.h", "position - window + 1", "position - window"),
    "K and V are swapped": (
        "cpp/src/api/attend_arguments.cpp",
        "  return arguments;",
        "  std::swap(arguments.cache.k, arguments.cache.v);\n  return arguments;",
    ),
}


def failed_tests(copy):
    subprocess.run(["cmake", "--build", copy / "build"], check=True, stdout=subprocess.DEVNULL)
    command = [copy / "build/tests/cpp/cascadekv_tests", "--gtest_brief=1", "--gtest_filter=S*Attention*cpu*"]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode not in (0, 1):
        sys.exit(f"the tests crashed with status {finished.returncode}")
    return {
        line.split()[3].rstrip(",")
        for line in finished.stdout.splitlines()
        if line.startswith("[  FAILED  ] S")
    }


def main(copy):
    for part in ("cpp", "examples", "tests", "third_party"):
        shutil.copytree(ROOT / part, copy / part)
    shutil.copy(ROOT / "CMakeLists.txt", copy)
    options = ["-DCASCADEKV_CUDA=OFF", "-DCASCADEKV_VULKAN=OFF", "-DCASCADEKV_TESTS=ON"]
    subprocess.run(
        ["cmake", "-S", copy, "-B", copy / "build", *options], check=True, stdout=subprocess.DEVNULL
    )
    if failed := failed_tests(copy):
        sys.exit(f"these fail without a fault: {sorted(failed)}")
    for fault, (name, right, wrong) in FAULTS.items():
        source = (copy / name).read_text()
        if source.count(right) != 1:
            sys.exit(f"{name} no longer holds {right!r} exactly once")
        (copy / name).write_text(source.replace(right, wrong))
        if not (failed := failed_tests(copy)):
            sys.exit(f"no test notices that {fault}")
        print(f"{len(failed)} tests notice that {fault}", flush=True)
        (copy / name).write_text(source)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
