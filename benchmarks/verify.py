"""Times `wb.verify` for a config on its usual three meshes: python benchmarks/verify.py [CONFIG]"""

import sys
import time

import workbench as wb

if __name__ == "__main__":
    began = time.perf_counter()
    wb.setup(devices=8, virtual=True)
    print(wb.verify(sys.argv[1] if sys.argv[1:] else "small"), f"That took {time.perf_counter() - began:.0f} s.")
