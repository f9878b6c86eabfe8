import os
import sys

from tests import null_gpu

if not null_gpu.CAN_BUILD:
    sys.exit("The null device needs Linux, gcc, and a CUDA 13 build of torch from pip, with Triton.")
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], null_gpu.environment())
