"""Compiles every Vulkan pipeline with AMD's compiler in Mesa, which needs no card. Fails if one spills.

usage: amd_spills.py COMPILE_PIPELINES [FAMILY ...]
"""

import os
import re
import subprocess
import sys
from itertools import product

#: RDNA 2, and RDNA 3, which has matrices. Before Mesa 23.3, navi31 is called gfx1100 and has none.
FAMILIES = ["navi21", "navi31"]
WAVES = {64: "", 32: "cswave32"}
COUNTS = ["VGPRs", "Spilled VGPRs", "Spilled SGPRs", "Scratch size"]


def statistics(program, family, perftest):
    radv = {"RADV_FORCE_FAMILY": family, "RADV_PERFTEST": perftest, "RADV_DEBUG": "shaderstats,nocache"}
    log = subprocess.run(
        [program], env=os.environ | radv, stderr=subprocess.PIPE, text=True, check=True
    ).stderr
    for part in log.split("pipeline: ")[1:]:
        counts = {name: int(re.search(rf"^{name}: (\d+)", part, re.MULTILINE)[1]) for name in COUNTS}
        yield part.partition("\n")[0], counts


def main(program, *families):
    failed = False
    for family, (lanes, perftest) in product(families or FAMILIES, WAVES.items()):
        pipelines = dict(statistics(program, family, perftest))
        spilling = {name: counts for name, counts in pipelines.items() if any(map(counts.get, COUNTS[1:]))}
        matrices = sum(name.startswith("cooperative") for name in pipelines)
        print(f"{family}, wave{lanes}: {len(spilling)} of {len(pipelines)} spill; {matrices} use matrices")
        for name, counts in spilling.items():
            print(f"  {name}: {counts}")
        failed |= bool(spilling) or not pipelines
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
