"""Runs a script in a fresh interpreter."""

import subprocess
import sys
import textwrap

PRELUDE = """
import os, sys
import numpy as np

def attend():
    q, k, v = np.random.default_rng(0).standard_normal((3, 200, 4, 64), np.float32)
    out = ck.attention(q, k, v)
    np.testing.assert_allclose(out, ck.reference.attention(q, k, v), atol=1e-5)
    return out.tobytes()
"""


def output_of(script):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.split()
