# Lays a small MoE out on one node with eight GPUs, which train and generate in turns.
parallel: {data: 8, expert: 4}
rollout: {colocate: true, servers: 8}
