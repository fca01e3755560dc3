"""`python -m hyperlaunch.run_folder.checkpoint RUN_DIR` lists a run's checkpoints, for a Slurm script."""

import sys

from hyperlaunch.machine.urls import Url, place_of
from hyperlaunch.run_folder.checkpoint.bucket_store import store_at

if __name__ == "__main__":
    if isinstance(run_dir := place_of(sys.argv[1]), Url):
        run_dir.check()
    print(*store_at(run_dir).steps().values(), sep="\n")
