"""Compare the paper's four setups on a task where information matters.

python recipes/compare.py [FRAMES [SEEDS]]
"""

import sys

import imrl

if __name__ == "__main__":
    frames = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    seeds = int(sys.argv[2]) if len(sys.argv) > 2 else 2
    imrl.sweep(envs="MiniGrid-MemoryS11-v0", seeds=seeds, frames=frames, out="runs/compare")
    report = imrl.report("runs/compare")
    print(report.markdown, "Figures:", report.save("runs/compare/report"))
