import planted_faults
from planting.faults import BY_FILE
from planting.models import GRAPHS


def test_every_fault_can_be_planted_and_every_model_has_one():
    faults = [(file, fault) for file, each in BY_FILE.items() for fault in each]
    for file, fault in faults:
        compile(planted_faults.planted(file, fault), file, "exec")
    assert len(faults) >= 50 and {fault.model for _, fault in faults} == set(GRAPHS)
