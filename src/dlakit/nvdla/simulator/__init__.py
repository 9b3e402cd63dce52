"""A bit-exact, strict model of the accelerator that sees only registers and memory."""
