import pytest

from support.stuck_scenes import Scene


@pytest.fixture
def scene(tmp_path):
    yield (scene := Scene(tmp_path / "out"))
    scene.end()
