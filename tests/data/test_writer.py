import numpy as np
import pytest

from imwm_agents.data.demonstrations import Episode
from imwm_agents.data.writer import write_episodes


def test_write_episodes_interrupted_keeps_existing_file(tmp_path):
    def generate_batches():
        yield [Episode(np.zeros((2, 4, 4, 3), np.uint8), np.zeros((1, 2), np.float32), 0.0)]
        raise KeyboardInterrupt

    (tmp_path / "data.h5").write_bytes(b"existing")
    with pytest.raises(KeyboardInterrupt):
        write_episodes(tmp_path / "data.h5", generate_batches())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"existing"]
