from itertools import count

import pytest


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a new file with no extension, and returns its path."""
    file_numbers = count()

    def write_content(content):
        path = tmp_path / f"input{next(file_numbers)}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content
