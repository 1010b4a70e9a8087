"""Train one setup, then load the run and evaluate it on new levels.

python recipes/train.py [FRAMES]
"""

import sys

import imrl

frames = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
run = imrl.train(env="MiniGrid-MemoryS11-v0", setup="immarl", seed=0, frames=frames)
print(run.folder, imrl.evaluate(imrl.load(run.folder), episodes=500, seed=1))
