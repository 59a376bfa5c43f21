import pytest
import torch
from demonstrations import record_demo_file
from hypothesis import settings
from toy_envs import POINT, REACH, EpisodeRecorder

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reach_demos(tmp_path_factory):
    return record_demo_file(tmp_path_factory.mktemp("demos") / "reach.pkl", REACH)


@pytest.fixture(scope="session")
def point_demos(tmp_path_factory):
    return record_demo_file(tmp_path_factory.mktemp("demos") / "point.pkl", POINT)


@pytest.fixture
def recorded_episodes():
    """The episodes that RECORDED_POINT runs in this process during the test."""
    EpisodeRecorder.episodes.clear()
    return EpisodeRecorder.episodes
