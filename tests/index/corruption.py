"""Simulates the corruption of an index's files."""


def corrupt_file(path, corruption):
    """Applies `corruption`, which is "delete", "truncate", "empty", "zero" or "zero_tail", to the file `path`."""
    if corruption == "delete":
        path.unlink()
        return
    content = path.read_bytes()
    first_half = content[: len(content) // 2]
    corrupt_contents = {
        "truncate": first_half,
        "empty": b"",
        "zero": bytes(len(content)),
        "zero_tail": first_half.ljust(len(content), b"\0"),
    }
    path.write_bytes(corrupt_contents[corruption])
