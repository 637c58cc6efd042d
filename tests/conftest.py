import pytest

from nemo_rlhf.world import World


@pytest.fixture(scope="session")
def world():
    """This process as a job of one rank, on a GPU if it sees one."""
    world = World()
    yield world
    world.leave()
