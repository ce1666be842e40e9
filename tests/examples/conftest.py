import sys
from pathlib import Path

# The scripts import their neighbours, as they do when Python runs them.
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
