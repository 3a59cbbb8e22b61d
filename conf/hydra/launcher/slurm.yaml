# Submits the serialised jobs and a report job, and returns without waiting. It accepts every key of submitit_slurm.
defaults:
  - submitit_slurm

_target_: backflow.launchers.slurm.submission.submit_jobs
name: backflow
partition: ${oc.env:SBATCH_PARTITION,null}
account: ${oc.env:SBATCH_ACCOUNT,null}
qos: ${oc.env:SBATCH_QOS,null}
gpus_per_node: null  # one if the partition has GPUs and device is not cpu
cpus_per_task: 2
mem_gb: 16
timeout_min: 240
max_num_timeout: 20  # requeues at the time limit
array_parallelism: 64  # concurrent jobs
