# Copy this file and fill it in. docs/configuration.md lists every key.
executor: slurm
account: your_account
partition: batch
time: "04:00:00"        # of each job; the run is requeued until it is done
gpus_per_node: 8
# Built from the Dockerfile. Without an image, jobs use the Python that runs `alive launch`.
container_image: /shared/images/megatron-alive.sqsh
mounts:                 # the run's folder, the model and the corpus keep their paths inside
  - /shared:/shared
environment: {}
sbatch:
  exclusive: true
  mem: 0                # all of each node's
# job_dir: /shared/you/nemo_run   # if the nodes do not see your home folder
# ssh:                            # to submit from a machine outside the cluster
#   host: login.cluster.example
#   user: you
