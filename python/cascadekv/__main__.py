"""`python -m cascadekv info` and `python -m cascadekv demo`."""

import argparse
import sys
from collections.abc import Sequence

from . import __version__, _core, devices
from ._demo import demo


def info() -> None:
    print(f"cascadekv {__version__}")
    for device in devices():
        print(f"{device.name}: {device.description} (kernels: {', '.join(device.capabilities)})")
    for backend, reason in _core.missing_backends():
        print(f"{backend} is missing: {reason}")


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m cascadekv")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the usable devices, and why any back end is missing")
    demo_parser = commands.add_parser("demo", help="check and time a shared-prefix decode")
    demo_parser.add_argument("--device", help="one that info lists; default: the first GPU, or else the CPU")
    args = parser.parse_args(argv)

    if args.command == "info":
        info()
        return 0
    gpus = [device.name for device in devices() if device.is_gpu]
    try:
        return 0 if demo(args.device or (gpus[0] if gpus else "cpu")) else 1
    except (ValueError, _core.DeviceError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
