import pytest
import soak


@pytest.mark.slow
@pytest.mark.needs_compiler
def test_processes_exit_cleanly_after_a_failure_of_the_device(device):
    assert soak.exit_after_failures(device, 8) is None  # it exits with the status and output of one that did not
