import pytest

from ude.runs.config import read_config


@pytest.fixture
def config(tmp_path):
    """Writes a config, and any tables given by name, and reads it."""

    def write(text, *overrides, **tables):
        for name, table in tables.items():
            (tmp_path / f"{name}.csv").write_text(table)
        (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
        return read_config(tmp_path / "c.yaml", overrides)

    return write
