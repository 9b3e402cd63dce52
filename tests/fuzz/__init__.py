"""The fuzz rig: targets, mutations, and a coverage-guided runner."""
