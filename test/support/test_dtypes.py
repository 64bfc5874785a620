"""The spellings of element types."""

import subprocess
import sys


def test_a_long_name_needs_no_earlier_import():
    program = "import stridewise as sw; print(sw.Graph().input('x', (2,), 'bfloat16').dtype)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "bfloat16\n"
