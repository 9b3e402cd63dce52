"""Exports programs with the command, as a user does."""

import numpy as np

from support.commands import dlakit


def saved(folder, contents, name="net.nvdla"):
    """The path of a file with these bytes, or of a program that was saved."""
    if isinstance(contents, bytes):
        (folder / name).write_bytes(contents)
    else:
        contents.save(folder / name)
    return folder / name


def export(program, folder, *flags, kind="baremetal", buffers=()):
    """Returns `folder`."""
    inputs = [("--input", saved(folder.parent, data, f"input{index}.bin")) for index, data in enumerate(buffers)]
    finished = dlakit("export", program, "--format", kind, "-o", folder, *flags, *sum(inputs, ()))
    assert finished.status == 0, finished.err
    return folder


def refusal(program, folder, *flags, kind="baremetal"):
    message = dlakit("export", program, "--format", kind, "-o", folder / "refused", *flags).refusal
    assert not (folder / "refused").exists()
    return message


def random_buffers(program, seed):
    """Of values from the whole range of each integer input."""
    rng, batch = np.random.default_rng(seed), {}
    for tensor in program.inputs:
        stored = rng.uniform(-1, 1, tensor.shape) if tensor.dtype.kind == "f" else rng.integers(-128, 128, tensor.shape)
        batch[tensor.name] = stored * tensor.scale
    return program.pack(batch)
