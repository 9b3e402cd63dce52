"""Register traces for NVIDIA's test benches: `.cfg` and `input.txn`."""
