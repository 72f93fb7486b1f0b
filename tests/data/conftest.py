import pytest

from ude.data.read import read_data


@pytest.fixture
def read(tmp_path):
    def from_text(text, encoding="utf-8", **options):
        (tmp_path / "d.csv").write_bytes(text.encode(encoding))
        return read_data(tmp_path / "d.csv", **options)

    return from_text
