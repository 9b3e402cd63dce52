"""What failed downloads and checkouts leave behind, each with the words that its refusal must have."""

STAND_INS = {
    "empty": (b"", "is empty"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"ab" * 32 + b"\nsize 1724\n", "git lfs pull"),
    "html": (b'\n\n<!DOCTYPE html>\n<html lang="en"><head><title>Sign in</title></head></html>\n', "an HTML page"),
}
