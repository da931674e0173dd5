"""torchrun [...] launch/train.py CONFIG.yaml [section.key=value ...]"""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    # The checkout need not be installed; helper processes find it through PYTHONPATH.
    root = Path(__file__).resolve().parents[1]
    sys.path[:0] = folders = [str(root), str(root / "patches")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))

    from megatron_rl.__main__ import main

    main()
