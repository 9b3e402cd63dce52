"""What the targets share of `dlakit export`: the memory map, and the firmware but for its driver."""
