import pytest


@pytest.fixture(scope="session")
def policies(tmp_path_factory):
    """A and B."""
    from trainers.policies import embedded_policy, shaken_policy

    return embedded_policy(), shaken_policy(tmp_path_factory.mktemp("shaken"))
