"""Times cascadekv beside its peers and the hardware floor. Run `python -m benchmarks --help`."""
