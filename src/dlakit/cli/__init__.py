"""The `dlakit` command: one module for each subcommand."""
