#!/bin/bash
# sbatch slurm.sh train.py, where train.py gives backend="mpi" and a fixed path.
# Two minutes before the time limit the trials save, and the job queues itself again.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# In some versions of Slurm, srun does not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
srun python "$@"
status=$?
if [ "$status" -eq 143 ]; then # The run has saved, and exited as SIGTERM asked.
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
