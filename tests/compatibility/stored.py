from helpers import ROOT

RELEASED = ROOT / "tests" / "compatibility" / "released"
