#!/bin/bash
# sbatch train.sbatch NODES.yaml JOB.yaml RUN
# Submit it again, or with --dependency=singleton, and the next job resumes the run.
#SBATCH --job-name=yeto
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
# yeto also watches the limit by itself. The signal should come at least checkpoint.grace_s before it.
#SBATCH --signal=B:USR1@240

# With exec, the signal reaches yeto, and not this shell.
exec yeto rl launch --node-inventory "$1" --job "$2" --run "$3"
