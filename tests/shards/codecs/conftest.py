import pytest
from shards.helpers import tar_bytes

from tensorway.shards import Dataset


@pytest.fixture
def decoded(tmp_path):
    def decoded(suffix, data, **options):
        path = tmp_path / f"{len(list(tmp_path.glob('*.tar')))}.tar"
        path.write_bytes(tar_bytes([(f"k.{suffix}", data)]))
        return Dataset(path, **options)[0][suffix]

    return decoded
