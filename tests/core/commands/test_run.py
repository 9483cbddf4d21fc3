import subprocess
import sys


def test_the_command_imports_no_torch():
    code = "import sys, keepstep.__main__, keepstep._config; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
