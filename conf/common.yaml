out: outputs  # the output directory
device: auto  # or cpu, cuda, cuda:N
workers: 1  # concurrent jobs on this machine
threads: null  # per job; null is OMP_NUM_THREADS if set, otherwise the core count divided by workers
dry_run: false  # list the jobs and their progress, and run nothing
aggregate: false  # write the report after a local sweep
