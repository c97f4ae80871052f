from drydock.systems.procrastinate.sample import ProcrastinateFleet
from tests.gate.each_queue import EachQueue


class TestProcrastinate(EachQueue):
    fleet_type = ProcrastinateFleet
